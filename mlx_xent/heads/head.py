"""Every supported head in one form, with its forward and backward for a chunk of rows.

logits = gain * (x @ weight.T + dropped @ first @ up) + bias

x (n, H)    weight (V, H), or packed with scales and biases    bias (V,)
LoRA has first (H, r) and up (r, V). dropped (n, H) is x after its dropout, if it has any.
DoRA has gain = magnitude / norms (V,), where the norms are constants.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..compat.autodiff import Named
from ..compat.pacing import ALL, Pacer
from . import sparse
from .weight import Weight

PER_ROW = ("x", "dropped")
FLOAT16_ROOM = 2.0**15  # half of its range


@dataclass(frozen=True)
class Head:
    arrays: Named
    quantization: dict[str, Any] | None = None  # group_size, bits and mode
    trained: Collection[str] = ()
    ready: Weight | None = None  # for one pass

    @property
    def classes(self) -> int:
        return len(self.arrays["weight"])

    @cached_property
    def dtype(self) -> mx.Dtype:
        """That of the logits."""
        return mx.result_type(*(self.arrays[n] for n in ("x", "bias") if n in self.arrays))

    @property
    def per_row(self) -> Named:
        return {name: self.arrays[name] for name in PER_ROW if name in self.arrays}

    @property
    def weight(self) -> Weight:
        if self.ready is not None:
            return self.ready
        arrays = {k: self.arrays[k] for k in ("weight", "scales", "biases") if k in self.arrays}
        return Weight(arrays, self.quantization, self.arrays["x"].dtype)

    @property
    def is_dequantized(self) -> bool:
        """For this pass, whole or by blocks."""
        return bool(self.quantization and (self.weight.block or not self.weight.quantization))

    def for_pass(self, chunk_rows: int, chunk_bytes: int, pacer: Pacer) -> "Head":
        ready = self.weight.for_pass(self.arrays["x"], chunk_rows, chunk_bytes, pacer)
        return Head(self.arrays, self.quantization, self.trained, ready)

    def updated(self, arrays: Named) -> "Head":
        return Head(self.arrays | arrays, self.quantization, self.trained, self.ready)

    def rows(self, pick: Callable[[mx.array], mx.array]) -> "Head":
        return self.updated({name: pick(x) for name, x in self.per_row.items()})

    def forward(self) -> tuple[mx.array, mx.array]:
        """The logits (n, V), and the product that the gain multiplies."""
        a, x = self.arrays, self.arrays["x"]
        bias = a.get("bias")
        if bias is not None and bias.dtype == x.dtype and not (self.quantization or "norms" in a):
            product, bias = mx.addmm(bias, x, a["weight"].T), None  # rounds once, as nn.Linear
        else:
            product = self.weight.times(x, transpose=True)
        if "up" in a:
            product = mx.addmm(product, self._down().astype(x.dtype), a["up"].astype(x.dtype))
        logits = product * self._gain().astype(x.dtype) if "norms" in a else product
        return logits if bias is None else logits + bias, product

    def backward(
        self, product: mx.array, dlogits: mx.array, wanted: Collection[str], share: float | None
    ) -> tuple[Named, mx.array]:
        """This chunk's part of the gradients but `dense`'s, and the product's gradient.

        With a `share` of the classes, that of x is sparse.
        """
        a, x, grads, ones = self.arrays, self.arrays["x"], {}, mx.ones((len(dlogits), 1))
        if "bias" in wanted:
            grads["bias"] = sum_over_rows(dlogits, ones)[:, 0]
        dz = dlogits.astype(x.dtype)  # (n, V)
        if "magnitude" in wanted:
            unit = 2 * power_of_two(mx.maximum(largest(product), 1))
            scaled = dz * (product * (1 / unit).astype(x.dtype))
            grads["magnitude"] = sum_over_rows(scaled, ones)[:, 0] * unit / a["norms"]

        dproduct = dz * self._gain().astype(x.dtype) if "norms" in a else dz
        if "x" in wanted:
            grads["x"] = sparse.times(dproduct, self.weight, share or 1)  # (n, H)
        if "up" in wanted:
            grads["up"] = sum_over_rows(dproduct, self._down()).T
        if "up" in a:
            # An adapter starts near 0, below float16's range.
            unit = 2 * power_of_two(largest(a["up"]))
            ddown = (dproduct @ (a["up"] / unit).astype(x.dtype).T) * unit  # (n, r)
            name = "dropped" if "dropped" in a else "x"
            if "first" in wanted:
                grads["first"] = a[name].T @ ddown
            if name in wanted:
                grads[name] = (grads.get(name, 0) + ddown @ a["first"].T).astype(x.dtype)
        if "biases" in wanted:
            groups = mx.unflatten(x.astype(mx.float32), 1, (a["biases"].shape[1], -1))
            grads["biases"] = sum_over_rows(dproduct, groups.sum(-1))  # (V, groups)
        return grads, dproduct

    @property
    def dense(self) -> str:
        """The array whose gradient takes a matmul of the weight's full size."""
        return "scales" if self.quantization else "weight"

    def with_norms(self, max_bytes: int | None) -> "Head":
        """With DoRA's: that of each row of the adapted weight, a block of classes at a time."""
        if "magnitude" not in self.arrays:
            return self
        names = *self.weight.arrays, "first", "up"
        a = {name: mx.stop_gradient(self.arrays[name]) for name in names}
        # A block takes four float32 arrays.
        block = max(max_bytes // (16 * len(a["first"])), 1) if max_bytes else self.classes
        pacer, norms = Pacer(), list[mx.array]()
        for start in range(0, self.classes, block):
            a, classes = pacer.after(a, norms[-1:], ALL), slice(start, start + block)
            weight = self.updated(a).weight.of(classes).dense()
            norms.append(mx.linalg.norm(weight + a["up"][:, classes].T @ a["first"].T, axis=1))
        return self.updated({"norms": mx.concatenate(norms)})

    def amplification(self) -> mx.array:
        """A bound on any element of `backward`'s per-row results, for `sum(abs(dlogits)) = 1`."""
        a, q = self.arrays, self.quantization
        if q is None:
            bound = largest(a["weight"])
        elif "biases" in a:
            bound = largest(a["biases"]) + largest(a["scales"]) * 2 ** q["bits"]
        else:  # ones get a code within a factor of 2 of the largest
            codes = mx.quantize(mx.ones((1, 32)), **q)[0]
            top = mx.broadcast_to(a["scales"].max(), (1, 32 // q["group_size"]))
            bound = 2 * largest(mx.dequantize(codes, top, **q, dtype=mx.float32))
        if "up" in a:
            bound += largest(a["up"]) * largest(a["first"]) * len(a["up"])
        return mx.maximum(bound, 1) * (mx.maximum(largest(self._gain()), 1) if "norms" in a else 1)

    def _down(self) -> mx.array:
        return self.arrays.get("dropped", self.arrays["x"]) @ self.arrays["first"]

    def _gain(self) -> mx.array:
        return self.arrays["magnitude"] / self.arrays["norms"]


def largest(x: mx.array) -> mx.array:
    """`abs(x).max()` in float32, without a copy of `x`."""
    return mx.maximum(x.max(), -x.min()).astype(mx.float32) if x.size else mx.array(0.0)


def power_of_two(x: mx.array) -> mx.array:
    """The largest one up to a float32 `x`, within 2**±60. Scaling by it rounds nothing."""
    return (mx.clip(x, 2.0**-60, 2.0**60).view(mx.int32) & 0x7F800000).view(mx.float32)


def sum_over_rows(dz: mx.array, x: mx.array) -> mx.array:
    """`dz.T @ x`, in at least float32. A matmul sums in float32, unlike mx.sum on the CPU."""
    if dz.dtype != mx.float16:
        return (dz.T @ x.astype(dz.dtype)).astype(mx.result_type(dz.dtype, mx.float32))
    # Scale each column of x so that the result just fits float16.
    bound = mx.maximum(largest(dz), 1) * mx.abs(x).astype(mx.float32).sum(0)  # (columns,)
    scale = power_of_two(FLOAT16_ROOM / bound)
    return (dz.T @ (x * scale).astype(mx.float16)) / scale
