"""The gradient of a head's weight, `dz.T @ x`, summed over the chunks.

In half precision each sum rounds it again, by 0.17% in bfloat16. So past a few chunks it is summed
in float32. That is twice the weight, as an old and a new sum together are, and the rest of the
work is done in blocks of classes, two of which fit in the room that a chunk's logits have left.
"""

import mlx.core as mx

from .arithmetic import ceildiv
from .heads import Head, sum_over_rows
from .pacing import ALL, HALF, MANY, Pacer

Arrays = list[mx.array]

_MAX_BFLOAT16_SUMS = 4
_MAX_BLOCKS = 12


def blocks(head: Head, chunk_bytes: int) -> list[slice]:
    x = head.arrays["x"]
    in_chunks = head.classes * x.shape[1] * x.itemsize / chunk_bytes
    if in_chunks <= 1.25:
        return [slice(None)]
    size = ceildiv(head.classes, min(int(2 * in_chunks) + 3, _MAX_BLOCKS) * 64) * 64
    return [slice(start, start + size) for start in range(0, head.classes, size)]


class WeightSum:
    """For a quantized head it is that of the scales, and the weight's own is never whole."""

    def __init__(self, head: Head, n_chunks: int, chunk_bytes: int, pacer: Pacer) -> None:
        dtype = head.arrays["x"].dtype
        is_long = dtype == mx.bfloat16 and n_chunks > _MAX_BFLOAT16_SUMS
        self.is_wide = bool(head.quantization) or dtype == mx.float16 or is_long
        self.blocks = blocks(head, chunk_bytes) if self.is_wide else []
        self.pacer, self.is_paced = pacer, n_chunks > 1 or len(self.blocks) > 1
        self.parts: Arrays = []

    def add(self, head: Head, dz: mx.array, step: Arrays) -> Arrays:
        """Add a chunk's, after `step`. Returns the new last step."""
        x = head.arrays["x"]  # (n, H), and dz is (n, V)
        if not self.is_wide:
            self.parts = [mx.addmm(self.parts[0], dz.T, x) if self.parts else dz.T @ x]
            return [*step, *self.parts]
        sums, step = list[mx.array](), [*step, dz]
        for b, classes in enumerate(self.blocks):
            tasks = self.is_paced * (HALF if b else MANY)
            dw = sum_over_rows(self.pacer.after({0: dz}, step, tasks)[0][:, classes], x)
            if head.quantization:
                one = mx.ones_like(head.arrays["scales"][classes])  # (classes, groups)
                packed = head.arrays["weight"][classes]
                levels = mx.dequantize(packed, one, 0 * one, **head.quantization)
                dw = mx.unflatten(dw * levels, 1, (one.shape[1], -1)).sum(-1)
            sums.append(self.parts[b] + dw if self.parts else dw)
            step = sums[-1:]
        self.parts = sums
        return step


def finished(
    parts: Arrays, factor: mx.array, head: Head, n_chunks: int, chunk_bytes: int, pacer: Pacer
) -> mx.array:
    """The sum times `factor`, rounded once. Uncompiled, that takes a float32 copy of a block."""
    dtype, step = head.arrays[head.dense].dtype, parts
    if len(parts) == 1 and parts[0].itemsize == 2:
        parts = [parts[0][classes] for classes in blocks(head, chunk_bytes)]
    done: Arrays = []
    for part in parts:
        # The first waits until the last sum but one has been freed.
        if n_chunks > 1 or len(parts) > 1:
            part = pacer.after({0: part}, done[-1:] or step, HALF if done else ALL)[0]
        done.append((part * factor).astype(dtype))
    return mx.concatenate(done)
