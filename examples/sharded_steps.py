"""sharded_head.py with its collectives in the open, so that the GPU never waits for a late rank.

mlx.launch --backend ring -n 2 -- python examples/sharded_steps.py
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlx_xent import sharded

VOCABULARY, SIZE, BATCH, STEPS = 240, 32, 128, 60


def loss_and_grads(
    body: nn.Module,
    head: nn.Module,
    tokens: mx.array,
    targets: mx.array,
    group: mx.distributed.Group,
) -> tuple[mx.array, dict[str, Any]]:
    """The mean loss and its gradients. `head` is this rank's shard, and all are of one width."""
    width = len(head.weight)
    options: Any = {"vocab_size": width * group.size(), "reduction": "mean"}
    shard = options | {"vocab_start": width * group.rank()}

    def through_body() -> tuple[Any, ...]:
        output = body(tokens)
        hidden = mx.stop_gradient(output)
        local = sharded.statistics(hidden, head, targets, **shard)
        statistics = mx.distributed.all_gather(local[None], group=group)
        share, head_grads = sharded.gradients(hidden, head, targets, statistics, **shard)
        hidden_grad = mx.distributed.all_sum(share, group=group)
        # The first result's gradient in `output` is the loss's.
        return (output * mx.stop_gradient(hidden_grad)).sum(), statistics, hidden_grad, head_grads

    (_, statistics, hidden_grad, head_grads), body_grads = nn.value_and_grad(body, through_body)()
    # Nothing has run yet. Each collective ends an evaluation, so only the host waits for it.
    mx.eval(statistics)
    mx.eval(hidden_grad)
    return sharded.loss(statistics, targets, **options), {"body": body_grads, "head": head_grads}


def main() -> None:
    group = mx.distributed.init()
    mx.random.seed(0)  # every rank needs the same body and the same batches
    model, optimizer = nn.Module(), optim.Adam(0.03)
    model.body = nn.Embedding(VOCABULARY, SIZE)
    whole = nn.Linear(SIZE, VOCABULARY)
    model.head = nn.layers.distributed.shard_linear(whole, "all-to-sharded", group=group)

    for step in range(STEPS + 1):
        tokens = mx.random.randint(0, VOCABULARY, (BATCH,))
        targets = (7 * tokens + 1) % VOCABULARY
        loss, grads = loss_and_grads(model.body, model.head, tokens, targets, group)
        optimizer.update(model, grads)
        mx.eval(loss, model.parameters(), optimizer.state)
        if group.rank() == 0 and step % 10 == 0:
            print(f"step {step:3} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
