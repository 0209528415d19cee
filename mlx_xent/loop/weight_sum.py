"""The gradient of a head's weight, `dz.T @ x`, summed over the chunks.

In half precision each addition rounds the sum again, by 0.17% in bfloat16. So past a few chunks it
is kept in float32. That is twice the weight, as an old and a new half-precision sum together are.
The rest of the work then goes by blocks of classes, two of which fit in the room of one chunk.
"""

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from ..compat.autodiff import Arrays
from ..compat.pacing import Pacer, Wait
from ..heads.float16 import sum_over_rows
from ..heads.head import Head
from ..heads.tiles import round_up_to_tiles, slices_of

_MAX_BFLOAT16_SUMS = 4
_MAX_BLOCKS = 12
_MAX_UNBLOCKED_CHUNKS = 1.25  # A weight of up to this many chunks is one block.


class WeightSum:
    """The running sum of one pass.

    Attributes:
        is_float32: Whether a half-precision head's sum is kept in float32.
        parts: The sum: in blocks if it is kept in float32, and otherwise whole.
    """

    def __init__(self, head: Head, n_chunks: int, chunk_bytes: int, pacer: Pacer) -> None:
        dtype = head.arrays["x"].dtype
        is_long_bfloat16_sum = dtype == mx.bfloat16 and n_chunks > _MAX_BFLOAT16_SUMS
        self.is_float32 = is_long_bfloat16_sum or dtype == mx.float16
        self.head = head
        self.parts: Arrays = []
        if head.quantization and not self.is_float32:  # `finished` then takes more copies.
            self._blocks = _blocks(head, ceildiv(chunk_bytes, 2))
        elif dtype.size > 2:
            self._blocks = [slice(None)]
        else:
            self._blocks = _blocks(head, chunk_bytes)
        self._pacer = pacer
        self._is_paced = n_chunks > 1 or len(self._blocks) > 1

    def add(self, x: mx.array, dz: mx.array, work: Arrays) -> Arrays:
        """Add the term of x (n, H) and dz (n, V) after `work`, and return the new last work."""
        if not self.is_float32:
            self.parts = [mx.addmm(self.parts[0], dz.T, x) if self.parts else dz.T @ x]
            return [*work, *self.parts]

        sums: Arrays = []
        work = [*work, dz]
        for i, classes in enumerate(self._blocks):
            if self._is_paced:
                wait = Wait.FOR_PREVIOUS_BLOCK if i else Wait.FOR_PREVIOUS_CHUNK
                dz = self._pacer.after(dz, work, wait)
            term = sum_over_rows(dz[:, classes], x)  # (block, H)
            sums.append(self.parts[i] + term if self.parts else term)
            work = sums[-1:]
        self.parts = sums
        return work

    def finished(self, factor: mx.array) -> mx.array:
        """Return the gradient of the head's `main_parameter` times `factor`, rounded once.

        Uncompiled, that takes float32 copies. So it too goes by blocks.
        """
        head = self.head
        dtype = head.arrays[head.main_parameter].dtype
        sums = self.parts if self.is_float32 else [self.parts[0][b] for b in self._blocks]
        # Metal would count a packed weight at the size of the slice that it saw first, so that
        # cannot be the ballast here.
        pacer = Pacer() if head.quantization else self._pacer

        grads: Arrays = []
        for dweight, classes in zip(sums, self._blocks, strict=True):
            if self._is_paced and grads:
                dweight = pacer.after(dweight, grads[-1:], Wait.FOR_PREVIOUS_BLOCK)
            elif self._is_paced:  # The first block waits until the old sum has been freed.
                dweight = pacer.after(dweight, self.parts, Wait.FOR_THIS_WORK)
            grad = _gradient_of_scales(head, dweight, classes) if head.quantization else dweight
            grads.append((grad * factor).astype(dtype))
        if len(grads) > 1:  # The whole waits until the sum has been freed.
            grads = pacer.after(grads, grads, Wait.FOR_THIS_WORK)
        return mx.concatenate(grads)


def _gradient_of_scales(head: Head, dweight: mx.array, classes: slice) -> mx.array:
    """Return dscales (block, groups) from dweight (block, H). A weight is scale * code + bias."""
    assert head.quantization is not None
    ones = mx.ones_like(head.arrays["scales"][classes])  # (block, groups)
    codes = mx.dequantize(head.arrays["weight"][classes], ones, 0 * ones, **head.quantization)
    products = dweight.astype(mx.float32) * codes  # (block, H)
    return mx.unflatten(products, 1, (ones.shape[1], -1)).sum(-1)


def _blocks(head: Head, chunk_bytes: int) -> list[slice]:
    x = head.arrays["x"]
    size_in_chunks = head.classes * x.shape[1] * x.itemsize / chunk_bytes
    if size_in_chunks <= _MAX_UNBLOCKED_CHUNKS:
        return [slice(None)]
    n_blocks = min(int(2 * size_in_chunks) + 3, _MAX_BLOCKS)
    block_classes = round_up_to_tiles(ceildiv(head.classes, n_blocks))
    return slices_of(head.classes, block_classes)
