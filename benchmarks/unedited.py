"""Losses that were written for stock MLX, with and without `enable()`."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

import mlx_xent

from .support import harness


def cross_entropy(z: mx.array, targets: mx.array, mask: mx.array) -> mx.array:
    return nn.losses.cross_entropy(z.astype(mx.float32), targets) * mask


def by_hand(z: mx.array, targets: mx.array, mask: mx.array) -> mx.array:
    z = mx.where(mask[:, None], z, 0).astype(mx.float32)
    z = z - mx.stop_gradient(z.max(-1, keepdims=True))
    chosen = mx.take_along_axis(z, targets[:, None], -1).squeeze(-1)
    return mx.where(mask, mx.log(mx.exp(z).sum(-1)) - chosen, 0)


LOSSES = {"`nn.losses.cross_entropy`": cross_entropy, "by hand": by_hand}


@contextlib.contextmanager
def enabled(max_logit_bytes: int | None = None) -> Iterator[None]:
    mlx_xent.enable(max_logit_bytes=max_logit_bytes)
    try:
        yield
    finally:
        mlx_xent.disable()


def loss_steps(loss: Any, shape: tuple[int, ...], compiled: bool) -> dict[str, harness.Rival]:
    """Return the rivals for a frozen head's forward and backward: stock, and under `enable()`."""
    rows, size, classes = shape
    head, dtype = nn.Linear(size, classes, bias=False).freeze(), harness.head_dtype()
    head.set_dtype(dtype)
    hidden, targets = mx.random.normal((rows, size), dtype), mx.random.randint(0, classes, (rows,))
    mx.eval(head.parameters(), hidden, targets, mask := mx.ones(rows, mx.bool_))

    def step() -> harness.Rival:
        gradient = mx.value_and_grad(lambda x: loss(head(x), targets, mask).mean())
        run = partial(mx.compile(gradient) if compiled else gradient, hidden)
        return partial(harness.measure_turn, run)

    with enabled():
        ours = step()

    def measure() -> harness.Figures:
        with enabled(harness.chunk_bytes(classes)):
            return ours()

    return {"stock": step(), "enabled": measure}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shape", type=harness.parse_shape, default=(8192, 2048, 128256))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    results = harness.Results(args)
    for name, loss in LOSSES.items():
        for compiled in True, False:
            work = name + ", compiled" * compiled
            results.race(partial(loss_steps, loss, args.shape, compiled), work, args.rounds)


if __name__ == "__main__":
    main()
