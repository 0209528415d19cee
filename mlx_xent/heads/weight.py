"""A head's weight (V, H), and the quickest way to multiply by it if it is quantized."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from ..compat.autodiff import Arrays, Named
from ..compat.pacing import ALL, HALF, Pacer, platform
from . import dequantize

# From this many rows on, dequantizing and a dense matmul beat the quantized one. On an H200 it is
# 512 forward and under 8 backward. Metal's is unknown: `bench --head` times both ways.
DENSE_ROWS: dict[str, float] = {"cpu": 16, "cuda": 128, "metal": math.inf}

_KEPT_CHUNKS = 2  # a dense weight up to this size is kept for the whole pass
_CPU_COPIES = 5  # of its result, which dequantizing takes there
_MAX_BLOCKS = 64


@dataclass(frozen=True)
class Weight:
    arrays: Named  # "weight", and if that is packed, "scales" and any "biases"
    quantization: dict[str, Any] | None
    dtype: mx.Dtype
    block: int | None = None  # if given, each matmul dequantizes this many classes at a time
    pacer: Pacer | None = None

    def __len__(self) -> int:
        return len(self.arrays["weight"])

    def of(self, classes: slice | mx.array) -> "Weight":
        return replace(self, arrays={name: x[classes] for name, x in self.arrays.items()})

    def dense(self) -> mx.array:
        if self.quantization is None:
            return self.arrays["weight"]
        return mx.dequantize(self.arrays["weight"], **self._packing(), dtype=self.dtype)

    def for_pass(self, x: mx.array, chunk_rows: int, chunk_bytes: int, pacer: Pacer) -> "Weight":
        """Ready for the rows of x (N, H), a chunk at a time."""
        if self.quantization is None:
            return self
        size = len(self) * x.shape[1] * self.dtype.size
        is_kept = size <= _KEPT_CHUNKS * chunk_bytes
        if not self._pays(len(x) if is_kept else chunk_rows):
            return self
        n_blocks = ceildiv(size * (_CPU_COPIES if platform() == "cpu" else 1), chunk_bytes)
        n_blocks = 1 if is_kept and platform() != "cpu" else min(n_blocks, _MAX_BLOCKS)
        ready = replace(self, block=64 * ceildiv(len(self), 64 * n_blocks), pacer=pacer)
        if not is_kept:
            return ready
        blocks: Arrays = []
        for classes in ready._blocks():  # the first waits for x, so it is not made far ahead
            blocks.append(ready._dense_after(classes, blocks[-1:] or [x], ALL if blocks else 0))
        if len(blocks) > 1:  # each step waits until the last one's arrays have been freed
            whole = [mx.concatenate(pacer.after(blocks, blocks[-1:], ALL))]
            blocks = pacer.after(whole, whole, ALL)
        return Weight({"weight": blocks[0]}, None, self.dtype)

    def times(self, x: mx.array, transpose: bool) -> mx.array:
        """`x @ weight.T`, or `x @ weight`."""
        if self.quantization is None or (self.block is None and self._is_faulty()):
            return x @ (self._transposed if transpose else self.dense())
        if self.block is None or not self._pays(len(x)):
            packed = self.arrays["weight"]
            return mx.quantized_matmul(x, packed, transpose=transpose, **self._packing())
        parts: Arrays = []
        for classes in self._blocks():
            w = self._dense_after(classes, parts[-1:] or [x], HALF)  # so two are alive
            if transpose:
                parts.append(x @ w.T)  # (n, block)
            else:
                parts = [sum(parts, (x[:, classes] @ w).astype(mx.float32))]  # (n, H)
        return mx.concatenate(parts, axis=1) if transpose else parts[0].astype(self.dtype)

    @cached_property
    def _transposed(self) -> mx.array:
        """One for all chunks: mx.compile takes quadratic time to merge equal ops."""
        return self.dense().T

    def _packing(self) -> dict[str, Any]:
        factors = {name: x for name, x in self.arrays.items() if name != "weight"}
        return factors | (self.quantization or {})

    def _pays(self, rows: int) -> bool:
        return rows >= DENSE_ROWS[platform()] or self._is_faulty()

    def _is_faulty(self) -> bool:
        """On Hopper GPUs, MLX 0.32.5's quantized matmul is wrong in float32."""
        return self.dtype == mx.float32 and platform() == "cuda"

    def _blocks(self) -> list[slice]:
        assert self.block
        return [slice(start, start + self.block) for start in range(0, len(self), self.block)]

    def _dense_after(self, classes: slice, step: Arrays, tasks: int) -> mx.array:
        assert self.pacer
        assert self.quantization
        on_cpu = platform() == "cpu"
        constants = dequantize.constants(self.quantization, self.dtype) if on_cpu else {}
        paced = self.pacer.after(self.arrays | constants, step, tasks)
        block = {name: paced[name][classes] for name in self.arrays}
        if on_cpu:
            return dequantize.dequantize(paced | block, self.quantization, self.dtype)
        return replace(self, arrays=block).dense()
