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
    return nn.losses.cross_entropy(z, targets) * mask


def by_hand(z: mx.array, targets: mx.array, mask: mx.array) -> mx.array:
    z = mx.where(mask[:, None], z, 0).astype(mx.float32)
    z = z - mx.stop_gradient(z.max(-1, keepdims=True))
    chosen = mx.take_along_axis(z, targets[:, None], -1).squeeze(-1)
    return mx.where(mask, mx.log(mx.exp(z).sum(-1)) - chosen, 0)


LOSSES = {"`nn.losses`": cross_entropy, "by hand": by_hand}

# These are the default runs in each `harness.setting`. `loss_steps` parses their names.
_HEADS = [
    f"`nn.losses`, {head}{rows}{compiled}"
    for compiled in ("", ", not compiled")
    for head in ("frozen", "trained")
    for rows in ("", ", 75% masked")
]
RUNS = {
    "default": [*_HEADS[:4], "by hand, frozen"],
    "Metal's limits": ["`nn.losses`, trained", "`nn.losses`, trained, 32768 rows"],
    "Mac-like": [*_HEADS, "by hand, frozen", "by hand, frozen, not compiled"],
}


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    mlx_xent.enable()
    try:
        yield
    finally:
        mlx_xent.disable()


def loss_steps(run: str, shape: tuple[int, ...]) -> dict[str, harness.Rival]:
    """Return the rivals for a head's forward and backward: stock, and under `enable()`."""
    name, *flags = run.split(", ")
    rows, size, classes = shape
    rows = 32768 if "32768 rows" in flags else rows
    dtype = harness.head_dtype()
    model = nn.Module()
    model.hidden = mx.random.normal((rows, size), dtype)
    model.head = nn.Linear(size, classes, bias=False)
    model.set_dtype(dtype)
    if "frozen" in flags:
        model.head.freeze()
    targets = mx.random.randint(0, classes, (rows,))
    mask = mx.arange(rows) % (4 if "75% masked" in flags else 1) == 0
    mx.eval(model.parameters(), targets, mask)

    def loss(targets: mx.array, mask: mx.array) -> mx.array:
        losses = LOSSES[name](model.head(model.hidden), targets, mask)
        return losses.astype(mx.float32).sum() / mask.sum()

    def step() -> harness.Rival:
        gradient: Any = nn.value_and_grad(model, loss)
        if "not compiled" not in flags:
            gradient = mx.compile(gradient, model.state, model.state)
        for _ in range(2):  # These trace, and compile the kernels.
            mx.eval(gradient(targets, mask))
        return partial(harness.measure_turn, partial(gradient, targets, mask))

    with enabled():
        ours = step()

    def measure() -> harness.Figures:
        with enabled():
            return ours()

    return {"stock": step(), "enabled": measure}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shape", type=harness.parse_shape, default=(8192, 2048, 128256))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    harness.use_the_settings_default_chunks()
    results = harness.Results(args)
    for run in RUNS[harness.setting()]:
        results.race(partial(loss_steps, run, args.shape), run, args.rounds)


if __name__ == "__main__":
    main()
