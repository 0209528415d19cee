"""Every supported head in one form, with its forward and backward for a chunk of rows.

    logits = gain * (x @ weight.T) + down @ up + bias

`x` and `down` have a row per token, and `weight` may be quantized. What wrappers do
before this (dropout, DoRA's norm) is done once, outside the chunks, and left to autodiff.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

Named = dict[str, mx.array]
PER_ROW = ("x", "down")


@dataclass(frozen=True)
class Head:
    arrays: Named  # "x", "weight" and any of "scales", "biases", "gain", "down", "up", "bias"
    quantization: dict[str, Any] | None = None  # group_size, bits and mode
    frozen: Collection[str] = ()

    @property
    def classes(self) -> int:
        return self.arrays["weight"].shape[0]

    @property
    def dtype(self) -> mx.Dtype:
        """That of the logits."""
        return mx.result_type(*(self.arrays[n] for n in ("x", "bias") if n in self.arrays))

    def updated(self, arrays: Named) -> "Head":
        return replace(self, arrays=self.arrays | arrays)

    def dense_weight(self, classes: slice) -> mx.array:
        weight = self.arrays["weight"][classes]
        if self.quantization is None:
            return weight
        factors = {name: x[classes] for name, x in self._factors().items()}
        return mx.dequantize(weight, **factors, **self.quantization)

    def product(self, x: mx.array, transpose: bool = True) -> mx.array:
        """`x @ weight.T`, or `x @ weight`."""
        weight = self.arrays["weight"]
        if self.quantization is None:
            return x @ (weight.T if transpose else weight)
        options = self._factors() | self.quantization
        return mx.quantized_matmul(x, weight, transpose=transpose, **options)

    def _factors(self) -> dict[str, Any]:
        return {name: self.arrays[name] for name in ("scales", "biases") if name in self.arrays}

    def logits(self, product: mx.array) -> mx.array:
        a = self.arrays
        logits = product * a["gain"] if "gain" in a else product
        if "up" in a:
            logits = mx.addmm(logits, a["down"], a["up"])
        return logits + a["bias"] if "bias" in a else logits

    def backward(
        self,
        product: mx.array,
        grad: mx.array,
        wanted: Collection[str],
        sums: Named,
        weight_scale: mx.array | None = None,
    ) -> Named:
        """The wanted gradients: this chunk's if per row, else added to `sums`.

        The weight's is summed in its own dtype, times `weight_scale`, and the others in float32.
        """
        a, out = self.arrays, {}
        ones = mx.ones((len(grad), 1), grad.dtype)
        if "bias" in wanted:
            out["bias"] = _sum_over_rows(ones, grad)[0]
        grad = grad.astype(product.dtype)
        if "up" in wanted:
            out["up"] = _sum_over_rows(a["down"], grad)
        if "gain" in wanted:
            largest = mx.maximum(product.max(1, keepdims=True), -product.min(1, keepdims=True))
            out["gain"] = _sum_over_rows(ones.astype(grad.dtype), grad * product, largest)[0]
        if "down" in wanted:
            out["down"] = grad @ a["up"].T

        if "gain" in a:
            grad = grad * a["gain"]
        if "x" in wanted:
            out["x"] = self.product(grad, transpose=False)
        for name in {"scales", "biases"}.intersection(wanted):
            out[name] = self._quantization_gradient(name, grad)
        for name in out.keys() - PER_ROW:
            out[name] = out[name] + sums.get(name, mx.zeros((), mx.float32))

        if "weight" in wanted:
            x = a["x"] if weight_scale is None else (a["x"] * weight_scale).astype(grad.dtype)
            out["weight"] = mx.addmm(sums["weight"], grad.T, x) if "weight" in sums else grad.T @ x
        return out

    def _quantization_gradient(self, name: str, grad: mx.array) -> mx.array:
        def product(value: mx.array) -> mx.array:
            return self.updated({name: value}).product(self.arrays["x"])

        return mx.vjp(product, [self.arrays[name]], [grad])[1][0]


def float16_scale(x: mx.array) -> mx.array:
    """The factor for `x` that keeps `x.T @ g` well inside float16's range if `|g| <= 1`."""
    bound = mx.abs(x).astype(mx.float32).sum(0).max()
    return 2.0**13 / mx.maximum(bound, 1)


def _sum_over_rows(left: mx.array, right: mx.array, bound: mx.array | None = None) -> mx.array:
    """`left.T @ right`. A matmul accumulates in float32, which mx.sum does not on the CPU."""
    if right.dtype != mx.float16:
        return left.T @ right
    scale = float16_scale(left if bound is None else mx.maximum(bound, 1))
    return (left * scale).astype(mx.float16).T @ right / scale
