"""Every supported head in one form, with its forward and backward for a chunk of rows.

    logits = gain * (x @ weight.T) + down @ up + bias

    x (n, H)    weight (V, H), or packed with scales and biases    gain (V,), DoRA's
    down (n, r) and up (r, V), LoRA's                              bias (V,)

Without a weight, `x` is the stored logits. What an adapter does before this (dropout, its first
factor, DoRA's norm) is done once, outside the chunks, and left to autodiff.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from .autodiff import Named

PER_ROW = ("x", "down")
FLOAT16_ROOM = 2.0**15  # half of its range


@dataclass(frozen=True)
class Head:
    arrays: Named
    quantization: dict[str, Any] | None = None  # group_size, bits and mode
    trained: Collection[str] = ()

    @property
    def classes(self) -> int:
        return len(self.arrays["weight"]) if "weight" in self.arrays else self.arrays["x"].shape[-1]

    @property
    def dtype(self) -> mx.Dtype:
        """That of the logits."""
        return mx.result_type(*(self.arrays[n] for n in ("x", "bias") if n in self.arrays))

    def updated(self, arrays: Named) -> "Head":
        return replace(self, arrays=self.arrays | arrays)

    def forward(self) -> tuple[mx.array, mx.array]:
        """The logits (n, V), and the product that the gain multiplies."""
        a, x = self.arrays, self.arrays["x"]
        if "weight" not in a:
            return x, x
        bias = a.get("bias")
        if bias is not None and bias.dtype == x.dtype and not (self.quantization or "gain" in a):
            product, bias = mx.addmm(bias, x, a["weight"].T), None  # rounds once, as nn.Linear
        else:
            product = self._matmul(x, transpose=True)
        logits = product * a["gain"].astype(x.dtype) if "gain" in a else product
        if "up" in a:
            logits = mx.addmm(logits, a["down"].astype(x.dtype), a["up"].astype(x.dtype))
        return logits if bias is None else logits + bias, product

    def backward(
        self, product: mx.array, dlogits: mx.array, wanted: Collection[str]
    ) -> tuple[Named, mx.array]:
        """This chunk's part of the gradients but `dense`'s, and the product's gradient."""
        a, x, grads = self.arrays, self.arrays["x"], {}
        if "weight" not in a:
            return {"x": dlogits}, dlogits
        ones = mx.ones((len(x), 1))
        if "bias" in wanted:
            grads["bias"] = sum_over_rows(dlogits, ones)[:, 0]
        dz = dlogits.astype(x.dtype)  # (n, V)
        if "up" in wanted:
            grads["up"] = sum_over_rows(dz, a["down"]).T
        if "down" in wanted:
            # An adapter starts near 0, below float16's range.
            unit = power_of_two(largest(a["up"]))
            grads["down"] = (dz @ (a["up"] / (2 * unit)).astype(x.dtype).T) * (2 * unit)
        if "gain" in wanted:
            unit = 2 * power_of_two(mx.maximum(largest(product), 1))
            scaled = product * (1 / unit).astype(x.dtype)
            grads["gain"] = sum_over_rows(dz * scaled, ones)[:, 0] * unit

        dproduct = dz * a["gain"].astype(x.dtype) if "gain" in a else dz
        if "x" in wanted:
            grads["x"] = self._matmul(dproduct, transpose=False)  # (n, H)
        if "biases" in wanted:
            groups = mx.unflatten(x.astype(mx.float32), 1, (a["biases"].shape[1], -1))
            grads["biases"] = sum_over_rows(dproduct, groups.sum(-1))  # (V, groups)
        return grads, dproduct

    @property
    def dense(self) -> str:
        """The array whose gradient takes a matmul of the weight's full size."""
        return "scales" if self.quantization else "weight"

    def dense_weight(self, classes: slice) -> mx.array:
        weight = self.arrays["weight"][classes]
        if self.quantization is None:
            return weight
        factors = {name: x[classes] for name, x in self._factors().items()}
        return mx.dequantize(weight, **factors, **self.quantization)

    def amplification(self) -> mx.array:
        """A bound on any element of `backward`'s per-row results, for `sum(abs(dlogits)) = 1`."""
        a, q = self.arrays, self.quantization
        if "weight" not in a:
            return mx.array(1.0)
        if q is None:
            bound = largest(a["weight"])
        elif "biases" in a:
            bound = largest(a["biases"]) + largest(a["scales"]) * 2 ** q["bits"]
        else:  # ones get a code within a factor of 2 of the largest
            codes = mx.quantize(mx.ones((1, 32)), **q)[0]
            top = mx.broadcast_to(a["scales"].max(), (1, 32 // q["group_size"]))
            bound = 2 * largest(mx.dequantize(codes, top, **q, dtype=mx.float32))
        return mx.maximum(bound, 1) * (mx.maximum(largest(a["gain"]), 1) if "gain" in a else 1)

    def _matmul(self, x: mx.array, transpose: bool) -> mx.array:
        """`x @ weight.T`, or `x @ weight`."""
        weight = self.arrays["weight"]
        if self.quantization is None:
            return x @ (weight.T if transpose else weight)
        options = self._factors() | self.quantization
        return mx.quantized_matmul(x, weight, transpose=transpose, **options)

    def _factors(self) -> dict[str, Any]:
        return {name: self.arrays[name] for name in ("scales", "biases") if name in self.arrays}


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
