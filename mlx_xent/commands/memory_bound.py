"""Measures the memory that a head's loss takes, and computes the bound in docs/logits.md."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..compat.pacing import ballast_bytes
from ..losses import linear_cross_entropy
from . import machine
from .measure import peak_bytes

N_CHUNKS = 16


class HeadMemory(NamedTuple):
    """The memory of a head's loss and gradients, beyond that of the inputs."""

    name: str
    peak_bytes: int
    bound_bytes: int


class _Size(NamedTuple):
    classes: int
    hidden_size: int
    chunk_rows: int
    dtype: mx.Dtype


_GPU_SIZE = _Size(classes=262144, hidden_size=256, chunk_rows=128, dtype=mx.bfloat16)
# This size is small because MLX's matmuls on the CPU are slow.
_CPU_SIZE = _Size(classes=16384, hidden_size=32, chunk_rows=32, dtype=mx.float32)


def measure_heads() -> Iterator[HeadMemory]:
    size = _GPU_SIZE if machine.on_gpu() else _CPU_SIZE
    yield _measure_head("frozen head", size, is_trained=False)
    # On a GPU, pacing has to allocate ballast for a small head, as it does for most 4-bit heads.
    small = size._replace(hidden_size=size.hidden_size // 4)
    yield _measure_head("small frozen head", small, is_trained=False)
    yield _measure_head("trained head", size, is_trained=True)


def _measure_head(name: str, size: _Size, is_trained: bool) -> HeadMemory:
    hidden = mx.random.normal((N_CHUNKS * size.chunk_rows, size.hidden_size), size.dtype)
    head = nn.Linear(size.hidden_size, size.classes, bias=False)
    head.set_dtype(size.dtype)
    if not is_trained:
        head.freeze()

    chunk_bytes = size.chunk_rows * size.classes * size.dtype.size
    bound = 3 * chunk_bytes  # the logits and their gradient
    bound += 3 * hidden.nbytes  # the gradient of `hidden`
    bound += ballast_bytes(head.weight)
    if is_trained:
        bound += 2 * head.weight.nbytes  # the weight's gradient
        if size.dtype != mx.float32:
            bound += max(2 * chunk_bytes, head.weight.nbytes // 2)  # its sum in float32
    return HeadMemory(name, _peak_beyond_inputs(head, hidden, chunk_bytes), bound)


def _peak_beyond_inputs(head: nn.Module, hidden: mx.array, chunk_bytes: int) -> int:
    targets = mx.arange(len(hidden))

    def loss(parameters: dict[str, mx.array], hidden: mx.array) -> mx.array:
        head.update(parameters)
        return linear_cross_entropy(
            hidden, head, targets, reduction="mean", max_logit_bytes=chunk_bytes
        )

    parameters = head.trainable_parameters()
    step = mx.value_and_grad(loss, (0, 1))
    mx.eval(step(parameters, hidden))  # The first call compiles, and sets up workspaces.
    mx.synchronize()
    bytes_before = mx.get_active_memory()
    return peak_bytes(lambda: step(parameters, hidden)) - bytes_before
