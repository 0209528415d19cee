"""Losses of rows of logits that are in memory, be they stored logits or one chunk.

This layer turns a back end's kernels into differentiable ops. It knows nothing of heads.

| file                     | what it holds                                                  |
| options.py               | the options of a loss that are not arrays                      |
| objective.py             | targets to labels, each term's coefficient, and the reduction  |
| terms.py                 | the terms of a row's loss, from its statistics                 |
| backend_op.py            | the custom op that joins a forward kernel to its gradient      |
| cross_entropy.py         | cross-entropy and its terms as such ops                        |
| divergence.py            | KL and JS as such an op                                        |
| multi_target.py          | the log-probabilities of several classes a row as such an op   |
| soft_target_gradients.py | the gradients of probability targets and of class weights      |
| ranks.py                 | a rank's shard of the classes, and what the ranks exchange     |
"""
