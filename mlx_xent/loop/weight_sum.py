"""The gradient of a head's weight, `dz.T @ x`, summed over the chunks.

In half precision each sum rounds it again, by 0.17% in bfloat16. So past a few chunks it is summed
in float32. That is twice the weight, as an old and a new sum together are, and the rest of the
work is done in blocks of classes, two of which fit in the room that a chunk's logits have left.
"""

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from ..compat.autodiff import Arrays
from ..compat.pacing import ALL, HALF, MANY, Pacer
from ..heads.head import Head, sum_over_rows

_MAX_BFLOAT16_SUMS = 4
_MAX_BLOCKS = 12


class WeightSum:
    """`parts` is the sum: whole in the weight's dtype, or in blocks in float32."""

    def __init__(self, head: Head, n_chunks: int, chunk_bytes: int, pacer: Pacer) -> None:
        dtype = head.arrays["x"].dtype
        is_long = dtype == mx.bfloat16 and n_chunks > _MAX_BFLOAT16_SUMS
        self.is_wide = is_long or dtype == mx.float16
        self.head, self.pacer = head, pacer
        self.blocks = _blocks(head, chunk_bytes)
        if head.quantization and not self.is_wide:  # finishing takes more copies
            self.blocks = _blocks(head, ceildiv(chunk_bytes, 2))
        elif dtype.size > 2:
            self.blocks = [slice(None)]
        self.is_paced = n_chunks > 1 or len(self.blocks) > 1
        self.parts: Arrays = []

    def add(self, x: mx.array, dz: mx.array, step: Arrays) -> Arrays:
        """Add a chunk's, of x (n, H) and dz (n, V), after `step`. Returns the new last step."""
        if not self.is_wide:
            self.parts = [mx.addmm(self.parts[0], dz.T, x) if self.parts else dz.T @ x]
            return [*step, *self.parts]
        sums, step = list[mx.array](), [*step, dz]
        for b, classes in enumerate(self.blocks):
            if self.is_paced:
                dz = self.pacer.after(dz, step, HALF if b else MANY)
            dw = sum_over_rows(dz[:, classes], x)
            sums.append(self.parts[b] + dw if self.parts else dw)
            step = sums[-1:]
        self.parts = sums
        return step

    def finished(self, factor: mx.array) -> mx.array:
        """The gradient of `head.dense`: the sum times `factor`, rounded once.

        Uncompiled, that takes float32 copies. So it too goes by blocks.
        """
        a, quantization = self.head.arrays, self.head.quantization
        parts = self.parts if self.is_wide else [self.parts[0][b] for b in self.blocks]
        # Metal would count a packed weight at the size of the slice that came first.
        pacer = Pacer() if quantization else self.pacer
        done: Arrays = []
        for dw, classes in zip(parts, self.blocks, strict=True):
            if self.is_paced:  # the first waits until the old sum has been freed
                dw = pacer.after(dw, done[-1:] or self.parts, HALF if done else ALL)
            if quantization:  # weight = scales * levels + biases
                one = mx.ones_like(a["scales"][classes])  # (classes, groups)
                levels = mx.dequantize(a["weight"][classes], one, 0 * one, **quantization)
                dw = mx.unflatten(dw.astype(mx.float32) * levels, 1, (one.shape[1], -1)).sum(-1)
            done.append((dw * factor).astype(a[self.head.dense].dtype))
        # And the whole waits until the sum has.
        return mx.concatenate(pacer.after(done, done, ALL) if len(done) > 1 else done)


def _blocks(head: Head, chunk_bytes: int) -> list[slice]:
    x = head.arrays["x"]
    in_chunks = head.classes * x.shape[1] * x.itemsize / chunk_bytes
    if in_chunks <= 1.25:
        return [slice(None)]
    size = ceildiv(head.classes, min(int(2 * in_chunks) + 3, _MAX_BLOCKS) * 64) * 64
    return [slice(start, start + size) for start in range(0, head.classes, size)]
