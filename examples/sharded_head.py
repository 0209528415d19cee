"""Train a model whose head is split over the ranks by vocabulary.

mlx.launch --backend ring -n 2 -- python examples/sharded_head.py
"""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.nn.layers.distributed import shard_linear

import mlx_xent

VOCABULARY, SIZE, BATCH, STEPS = 240, 32, 128, 60


class Model(nn.Module):
    def __init__(self, group: mx.distributed.Group) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, SIZE)
        self.head = shard_linear(nn.Linear(SIZE, VOCABULARY), "all-to-sharded", group=group)

    def loss(self, tokens: mx.array, targets: mx.array) -> mx.array:
        # The head brings its group. No rank ever sees another's logits.
        hidden = self.embedding(tokens)
        return mlx_xent.linear_cross_entropy(hidden, self.head, targets, reduction="mean")


def main() -> None:
    group = mx.distributed.init()
    mx.random.seed(0)  # every rank needs the same embedding and the same batches
    model, optimizer = Model(group), optim.Adam(0.03)
    loss_and_grads = nn.value_and_grad(model, model.loss)

    for step in range(STEPS + 1):
        tokens = mx.random.randint(0, VOCABULARY, (BATCH,))
        loss, grads = loss_and_grads(tokens, (7 * tokens + 1) % VOCABULARY)
        # The embedding's gradient is already whole on every rank, so there is none to average.
        optimizer.update(model, grads)
        mx.eval(loss, model.parameters(), optimizer.state)
        if group.rank() == 0 and step % 10 == 0:
            print(f"step {step:3} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
