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


def _blocks(head: Head, chunk_bytes: int) -> list[slice]:
    x = head.arrays["x"]
    in_chunks = head.classes * x.shape[1] * x.itemsize / chunk_bytes
    if in_chunks <= 1.25:
        return [slice(None)]
    size = ceildiv(head.classes, min(int(2 * in_chunks) + 3, _MAX_BLOCKS) * 64) * 64
    return [slice(start, start + size) for start in range(0, head.classes, size)]


class WeightSum:
    """`parts` is the sum: whole in the weight's dtype, or in blocks in float32."""

    def __init__(self, head: Head, n_chunks: int, chunk_bytes: int, pacer: Pacer) -> None:
        dtype = head.arrays["x"].dtype
        is_long = dtype == mx.bfloat16 and n_chunks > _MAX_BFLOAT16_SUMS
        self.is_wide = is_long or dtype == mx.float16
        self.blocks = _blocks(head, chunk_bytes)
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
            if self.is_paced:
                dz = self.pacer.after({0: dz}, step, HALF if b else MANY)[0]
            dw = sum_over_rows(dz[:, classes], x)
            sums.append(self.parts[b] + dw if self.parts else dw)
            step = sums[-1:]
        self.parts = sums
        return step


def finished(
    parts: Arrays, factor: mx.array, head: Head, n_chunks: int, chunk_bytes: int, pacer: Pacer
) -> mx.array:
    """The gradient of `head.dense`: the sum times `factor`, rounded once.

    Uncompiled, that takes float32 copies, and more of them for a quantized head. So it too goes
    by blocks.
    """
    blocks, step = _blocks(head, chunk_bytes), parts
    if len(parts) == 1:
        if head.quantization:
            blocks = _blocks(head, ceildiv(chunk_bytes, 2))
        elif head.arrays["x"].itemsize > 2:
            blocks = [slice(None)]
        parts = [parts[0][classes] for classes in blocks]
    if head.quantization:
        pacer = Pacer()  # Metal would count the weight at the size of the slice that came first
    done: Arrays = []
    for dw, classes in zip(parts, blocks, strict=True):
        if n_chunks > 1 or len(parts) > 1:  # the first waits until the old sum has been freed
            dw = pacer.after({0: dw}, done[-1:] or step, HALF if done else ALL)[0]
        if head.quantization:  # weight = scales * levels + biases
            one = mx.ones_like(head.arrays["scales"][classes])  # (classes, groups)
            levels = mx.dequantize(
                head.arrays["weight"][classes], one, 0 * one, **head.quantization
            )
            dw = mx.unflatten(dw.astype(mx.float32) * levels, 1, (one.shape[1], -1)).sum(-1)
        done.append((dw * factor).astype(head.arrays[head.dense].dtype))
    if len(done) > 1:  # and the whole waits until the sum has
        done = list(pacer.after(dict(enumerate(done)), done, ALL).values())
    return mx.concatenate(done)
