"""One of two data-parallel ranks, whose masks differ. Saves its results in a folder.

MLX orders independent collectives by the shape of the whole graph, and two ranks that project
different numbers of rows have different graphs. So each gradient has a sum of its own, and most
sums have the same size as another: if the ranks disagree, they get wrong values and no error.
"""

import pickle
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten

import mlx_xent
from tests.package.support.graphs import matmuls
from tests.temporary import use_own_folder

CLASSES, SIZE, ROWS, CHUNK_ROWS = 4096, 8, 64, 4
# How many rows count in each step. Rank 0 keeps all for so long that it stops counting.
COUNTS = (
    [8, 8, 5, 64, 64, 64, 64, 8],
    [30, 30, 64, 9, 30, 38, 1, 30],
)

use_own_folder()
mx.set_default_device(mx.cpu)
group = mx.distributed.init(strict=True, backend="ring")


class Model(nn.Module):
    def __init__(self, n_branches):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, SIZE)
        self.branches = [nn.Linear(SIZE, SIZE, bias=False) for _ in range(n_branches)]
        self.layers = [nn.Linear(SIZE, SIZE, bias=False) for _ in range(2)]
        self.head = nn.Linear(SIZE, CLASSES, bias=False)

    def __call__(self, tokens):
        x = self.embedding(tokens)
        x = mx.stack([x, *(branch(x) for branch in self.branches)]).sum(0)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def usual_loss(model, tokens, targets, mask):
    logits, n_tokens = model(tokens), mask.sum()
    n_right = ((logits.argmax(-1) == targets) * mask).sum()
    return (nn.losses.cross_entropy(logits, targets) * mask).sum() / n_tokens, n_tokens, n_right


def loss_with_sums(model, tokens, targets, mask):
    """One sum lies behind the head, and one behind a branch about as deep as the head's chunks."""
    n_tokens = mx.distributed.all_sum(mask.sum())
    beside = mx.distributed.all_sum(tokens.mean()).reshape(1, 1)
    for _ in range(200):
        beside = beside @ mx.ones((1, 1))
    losses = nn.losses.cross_entropy(model(tokens), targets)
    return (losses * mask).sum() / n_tokens, n_tokens, beside


# MLX orders a graph breadth first, but goes deeper where it is more than 20 arrays wide.
CASES = {
    "trained head": (usual_loss, True, 22),
    "frozen head": (usual_loss, False, 2),
    "a sum beside the head": (loss_with_sums, True, 0),
}


def batches():
    rng = np.random.default_rng(group.rank())
    for count in COUNTS[group.rank()]:
        tokens, targets = mx.array(rng.integers(CLASSES, size=(2, 2, ROWS // 2)))
        yield tokens, targets, mx.array(rng.permutation(ROWS).reshape(2, -1) < count, mx.float32)


def train(loss, trains_head, n_branches, is_compiled):
    """Each step's sums and matmuls, and the last parameters."""
    mx.random.seed(0)
    model, optimizer = Model(n_branches), optim.SGD(0.01, momentum=0.5)
    if not trains_head:
        model.head.freeze()
        model.embedding.freeze()
    optimizer.init(model.trainable_parameters())
    mx.eval(state := [model.state, optimizer.state, mx.random.state])

    def step(*batch):
        sums, grads = nn.value_and_grad(model, loss)(model, *batch)
        optimizer.update(model, nn.average_gradients(grads, all_reduce_size=0))
        return [mx.distributed.all_sum(x) for x in sums]

    step = mx.compile(step, inputs=state, outputs=state) if is_compiled else step
    sums, work = [], []
    for batch in batches():
        results = step(*batch)
        work.append(matmuls(results, model.parameters()))
        mx.eval(results, state)
        sums.append([x.item() for x in results])
    parameters = {name: np.array(x) for name, x in tree_flatten(model.parameters())}
    return {"sums": sums, "matmuls": work, "parameters": parameters}


results = {}
for name, case in CASES.items():
    results[name] = {"stock": train(*case, is_compiled=False)}
    mlx_xent.enable(max_logit_bytes=CHUNK_ROWS * CLASSES * 4)
    results[name] |= {"compiled": train(*case, True), "eager": train(*case, False)}
    mlx_xent.disable()
Path(sys.argv[1], f"{group.rank()}.pickle").write_bytes(pickle.dumps(results))
