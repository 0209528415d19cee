"""The peak memory of a head's loss, beside the bound in docs/logits.md."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from ..compat.pacing import ballast_bytes
from ..losses import linear_cross_entropy
from .measure import peak_bytes

CHUNKS = 16

# Classes, hidden size, rows of a chunk, dtype. MLX's matmuls on the CPU are slow.
_SIZES = {"gpu": (262144, 256, 128, mx.bfloat16), "cpu": (16384, 32, 32, mx.float32)}


def peaks() -> Iterator[tuple[str, int, int]]:
    """For each head, the bytes that its loss and gradients hold beyond the inputs, and may hold."""
    classes, full, rows, dtype = _SIZES["gpu" if mx.default_device() == mx.gpu else "cpu"]
    chunk = rows * classes * dtype.size
    # A small head needs ballast on a GPU, as most 4-bit ones do.
    for kind, size in ("frozen", full), ("small frozen", full // 4), ("trained", full):
        hidden = mx.random.normal((CHUNKS * rows, size), dtype)
        head = nn.Linear(size, classes, bias=False)
        head.set_dtype(dtype)
        bound = 3 * chunk + 3 * hidden.nbytes + ballast_bytes(head.weight)
        if kind == "trained":
            room = 0 if dtype == mx.float32 else max(2 * chunk, head.weight.nbytes // 2)
            bound += 2 * head.weight.nbytes + room
        else:
            head.freeze()
        yield f"{kind} head", _extra_bytes(head, hidden, chunk), bound


def _extra_bytes(head: nn.Module, hidden: mx.array, chunk: int) -> int:
    targets = mx.arange(len(hidden))

    def loss(trained: dict[str, mx.array], hidden: mx.array) -> mx.array:
        head.update(trained)
        return linear_cross_entropy(hidden, head, targets, reduction="mean", max_logit_bytes=chunk)

    trained, step = head.trainable_parameters(), mx.value_and_grad(loss, (0, 1))
    mx.eval(step(trained, hidden))  # the first call compiles, and sets up workspaces
    mx.synchronize()
    before = mx.get_active_memory()
    return peak_bytes(lambda: step(trained, hidden)) - before
