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
        return self.arrays["x"].dtype

    def with_arrays(self, arrays: Named) -> "Head":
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
        damping: float,
    ) -> Named:
        """The wanted gradients: this chunk's if per row, else added to `sums`.

        The weight's is summed in its own dtype, times `damping`, and the others in float32.
        """
        a, out = self.arrays, {}
        # A matmul sums the rows in float32, which mx.sum does not on the CPU.
        ones = mx.ones((grad.shape[0],), grad.dtype)
        if "bias" in wanted:
            out["bias"] = ones @ grad
        if "up" in wanted:
            out["up"] = a["down"].T @ grad
        if "gain" in wanted:
            out["gain"] = ones @ (grad * product)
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

        if "weight" in wanted and "weight" in sums:
            out["weight"] = mx.addmm(sums["weight"], grad.T, a["x"], alpha=damping)
        elif "weight" in wanted and damping != 1:
            out["weight"] = mx.addmm(mx.zeros((), grad.dtype), grad.T, a["x"], alpha=damping)
        elif "weight" in wanted:
            out["weight"] = grad.T @ a["x"]
        return out

    def _quantization_gradient(self, name: str, grad: mx.array) -> mx.array:
        def product(value: mx.array) -> mx.array:
            return self.with_arrays({name: value}).product(self.arrays["x"])

        return mx.vjp(product, [self.arrays[name]], [grad])[1][0]
