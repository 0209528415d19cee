"""A head's weight (V, H), and the quickest way to multiply by it if it is quantized.

For many rows, dequantizing and a dense matmul beat the quantized matmul. A small weight is
dequantized once for the whole pass. A large one would take too much memory, so each matmul
dequantizes it again, a block of classes at a time.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from ..compat.autodiff import Arrays, NamedArrays
from ..compat.pacing import Pacer, Wait, platform
from . import dequantize
from .tiles import round_up_to_tiles, slices_of

# Dequantizing pays from this many rows on. On an H200 the break-even is 512 rows forward and under
# 8 backward. Metal's is unknown: `bench --head` times both ways.
DENSE_ROWS: dict[str, float] = {"cpu": 16, "cuda": 128, "metal": math.inf}

_MAX_KEPT_CHUNKS = 2  # A dense weight of up to this many chunks is kept for the whole pass.
_CPU_COPIES = 5  # Dequantizing on the CPU takes up to this many times the size of its result.
_MAX_BLOCKS = 64


@dataclass(frozen=True)
class Weight:
    """A dense or a quantized matrix."""

    arrays: NamedArrays  # "weight", and if that is packed, "scales" and any "biases"
    quantization: dict[str, Any] | None
    dtype: mx.Dtype  # of the matmuls
    block_classes: int | None = None  # If given, each matmul dequantizes blocks of this size.
    pacer: Pacer | None = None  # for those blocks

    def __len__(self) -> int:
        return len(self.arrays["weight"])

    def of_classes(self, classes: slice | mx.array) -> "Weight":
        return replace(self, arrays={name: x[classes] for name, x in self.arrays.items()})

    def dense(self) -> mx.array:
        """Return the whole matrix, as MLX dequantizes it."""
        if self.quantization is None:
            return self.arrays["weight"]
        return mx.dequantize(self.arrays["weight"], **self._quantized_options(), dtype=self.dtype)

    def prepared_for_pass(
        self, x: mx.array, chunk_rows: int, chunk_bytes: int, pacer: Pacer
    ) -> "Weight":
        """Return the form that is quickest for the rows of x (N, H), a chunk at a time."""
        if self.quantization is None:
            return self
        dense_bytes = len(self) * x.shape[1] * self.dtype.size
        is_kept = dense_bytes <= _MAX_KEPT_CHUNKS * chunk_bytes
        if not self._should_dequantize(len(x) if is_kept else chunk_rows):
            return self

        if platform() == "cpu":
            n_blocks = ceildiv(dense_bytes * _CPU_COPIES, chunk_bytes)
        else:
            n_blocks = 1 if is_kept else ceildiv(dense_bytes, chunk_bytes)
        block_classes = round_up_to_tiles(ceildiv(len(self), min(n_blocks, _MAX_BLOCKS)))
        by_blocks = replace(self, block_classes=block_classes, pacer=pacer)
        if not is_kept:
            return by_blocks
        return Weight({"weight": by_blocks._dequantize_all(after=x)}, None, self.dtype)

    def matmul(self, x: mx.array, transpose: bool) -> mx.array:
        """Return `x @ weight.T` for x (n, H), or without `transpose`, `x @ weight` for x (n, V)."""
        has_blocks = self.block_classes is not None
        if self.quantization is None or (not has_blocks and self._is_quantized_matmul_wrong()):
            return x @ (self._transposed if transpose else self.dense())
        if not has_blocks or not self._should_dequantize(len(x)):
            options = self._quantized_options()
            return mx.quantized_matmul(x, self.arrays["weight"], transpose=transpose, **options)

        products: Arrays = []
        for classes in self._blocks():
            block = self._dequantize_block(classes, products[-1:] or [x], Wait.FOR_PREVIOUS_BLOCK)
            if transpose:
                products.append(x @ block.T)  # (n, block)
            else:
                partial_sum = (x[:, classes] @ block).astype(mx.float32)  # (n, H)
                products = [sum(products, partial_sum)]
        return mx.concatenate(products, axis=1) if transpose else products[0].astype(self.dtype)

    @cached_property
    def _transposed(self) -> mx.array:
        """All chunks share one transpose, since mx.compile merges equal ops in quadratic time."""
        return self.dense().T

    def _quantized_options(self) -> dict[str, Any]:
        """Return the keywords that MLX's quantized ops take beside the packed weight."""
        factors = {name: x for name, x in self.arrays.items() if name != "weight"}
        return factors | (self.quantization or {})

    def _should_dequantize(self, n_rows: int) -> bool:
        return n_rows >= DENSE_ROWS[platform()] or self._is_quantized_matmul_wrong()

    def _is_quantized_matmul_wrong(self) -> bool:
        """On Hopper GPUs, MLX 0.32.5's quantized matmul gives wrong results in float32."""
        return self.dtype == mx.float32 and platform() == "cuda"

    def _blocks(self) -> list[slice]:
        assert self.block_classes is not None
        return slices_of(len(self), self.block_classes)

    def _dequantize_all(self, after: mx.array) -> mx.array:
        """Return the dense weight. It waits for `after`, so that it is not made far ahead."""
        assert self.pacer is not None
        first, *others = self._blocks()
        blocks = [self._dequantize_block(first, [after], Wait.NONE)]
        for classes in others:
            blocks.append(self._dequantize_block(classes, blocks[-1:], Wait.FOR_THIS_WORK))
        if not others:
            return blocks[0]
        whole = mx.concatenate(self.pacer.after(blocks, blocks[-1:], Wait.FOR_THIS_WORK))
        return self.pacer.after(whole, [whole], Wait.FOR_THIS_WORK)  # The blocks are then freed.

    def _dequantize_block(self, classes: slice, work: Arrays, wait: Wait) -> mx.array:
        """Return the dense rows (block, H) of these classes, which are made after `work`."""
        assert self.pacer is not None and self.quantization is not None
        on_cpu = platform() == "cpu"
        constants = dequantize.constants(self.quantization, self.dtype) if on_cpu else {}
        paced = self.pacer.after(self.arrays | constants, work, wait)
        block = {name: paced[name][classes] for name in self.arrays}
        if on_cpu:
            return dequantize.dequantize(paced | block, self.quantization, self.dtype)
        return replace(self, arrays=block).dense()  # CUDA's kernel rounds only once.
