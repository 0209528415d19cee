"""Every supported head in one form, with its forward and backward for a chunk of rows.

logits = gain * (x @ weight.T + x_dropped @ down @ up) + bias

x (n, H)    weight (V, H), or packed with scales and biases    bias (V,)
LoRA has down (H, r) and up (r, V). x_dropped (n, H) is x after its dropout, if it has any.
DoRA has gain = magnitude / norms (V,), where the norms are constants.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..accounting.observer import Observer
from ..compat.autodiff import Arrays, NamedArrays
from ..compat.pacing import Pacer, Wait
from . import float16, sparse
from .float16 import largest, sum_over_rows
from .tiles import slices_of
from .weight import Weight

PER_ROW = ("x", "x_dropped")  # the names of the arrays that have a row for each row of logits
_OF_WEIGHT = ("weight", "scales", "biases")


@dataclass(frozen=True)
class Head:
    """A head's parameters, together with the hidden states that it is to project."""

    arrays: NamedArrays  # by the names in the formula above
    quantization: dict[str, Any] | None = None  # group_size, bits and mode
    trainable: Collection[str] = ()  # the names of the parameters that are not frozen
    prepared_weight: Weight | None = None  # from `prepared_for_pass`
    observer: Observer | None = None  # of this call, under `enable()`
    padded_rows: int | None = None  # If given, every chunk is projected as one of this many rows.

    @property
    def classes(self) -> int:
        return len(self.arrays["weight"])

    @cached_property
    def dtype(self) -> mx.Dtype:
        """The dtype of the logits."""
        return mx.result_type(*(self.arrays[name] for name in ("x", "bias") if name in self.arrays))

    @property
    def per_row(self) -> NamedArrays:
        return {name: self.arrays[name] for name in PER_ROW if name in self.arrays}

    @property
    def weight(self) -> Weight:
        if self.prepared_weight is not None:
            return self.prepared_weight
        arrays = {name: self.arrays[name] for name in _OF_WEIGHT if name in self.arrays}
        return Weight(arrays, self.quantization, self.arrays["x"].dtype)

    @property
    def main_parameter(self) -> str:
        """The name of the array whose gradient takes a matmul of the weight's full size."""
        return "scales" if self.quantization else "weight"

    @property
    def is_dequantized(self) -> bool:
        """Whether this pass uses a dense copy of a quantized weight, whole or by blocks."""
        if self.quantization is None:
            return False
        return self.weight.quantization is None or self.weight.block_classes is not None

    def prepared_for_pass(self, chunk_rows: int, chunk_bytes: int, pacer: Pacer) -> "Head":
        """Return the same head, with a quantized weight dequantized if that pays for its rows."""
        weight = self.weight.prepared_for_pass(self.arrays["x"], chunk_rows, chunk_bytes, pacer)
        return replace(self, prepared_weight=weight)

    def with_fixed_rounding(self, chunk_rows: int, chunk_bytes: int, after: Arrays) -> "Head":
        """Return the same head, which gives a row the same bits in any chunk up to this size.

        A matmul rounds by its shape and by the form of the weight, so this settles both. We rely on
        it to round a row the same wherever that row stands in the chunk.

        A dense copy of the weight waits for the arrays `after`, by when their own copy is freed.
        """
        pacer = Pacer(mx.stop_gradient(self.arrays["weight"]))
        waiting = self.with_arrays(pacer.after(self.per_row, after, Wait.FOR_THIS_WORK))
        prepared = waiting.prepared_for_pass(chunk_rows, chunk_bytes, pacer)
        return replace(prepared, padded_rows=chunk_rows)

    def with_arrays(self, arrays: NamedArrays) -> "Head":
        """Return the same head, with these arrays in place of those of their names."""
        others = self.quantization, self.trainable, self.prepared_weight, self.observer
        return Head(self.arrays | arrays, *others, self.padded_rows)

    def with_rows(self, select: Callable[[mx.array], mx.array]) -> "Head":
        """Return the same head, for the rows that `select` takes from an array."""
        return self.with_arrays({name: select(x) for name, x in self.per_row.items()})

    def metered(self, n_rows: int, is_repeat: bool) -> "Head":
        """Return the head of a pass's first chunk, whose logits book those of all `n_rows`."""
        if self.observer is None:
            return self
        x = self.arrays["x"]
        return self.with_arrays(
            {"x": self.observer.before_projecting(x, n_rows, len(x), is_repeat)}
        )

    def gradients_with_a_matmul(self, names: Collection[str]) -> list[str]:
        """Return those of the named gradients that take a matmul of the weight's full size."""
        return [name for name in ("x", self.main_parameter) if name in names]

    def with_dora_norms(self, max_bytes: int | None) -> "Head":
        """Add the norm of each row of DoRA's adapted weight, a block of classes at a time."""
        if "magnitude" not in self.arrays:
            return self
        names = [*self.weight.arrays, "down", "up"]
        arrays = {name: mx.stop_gradient(self.arrays[name]) for name in names}
        bytes_per_class = 4 * 4 * len(arrays["down"])  # A block takes four float32 arrays.
        block = max(max_bytes // bytes_per_class, 1) if max_bytes else self.classes

        pacer = Pacer()
        norms: list[mx.array] = []
        for classes in slices_of(self.classes, block):
            arrays = pacer.after(arrays, norms[-1:], Wait.FOR_THIS_WORK)
            base = self.with_arrays(arrays).weight.of_classes(classes).dense()  # (block, H)
            adapted = base + arrays["up"][:, classes].T @ arrays["down"].T
            norms.append(mx.linalg.norm(adapted, axis=1))
        return self.with_arrays({"norms": mx.concatenate(norms)})

    def logits(self) -> mx.array:
        """Return the logits (n, V)."""
        return self.forward()[0]

    def forward(self) -> tuple[mx.array, mx.array]:
        """Return the logits (n, V), and the product (n, V) that DoRA's gain multiplies."""
        if self.padded_rows is None:
            return self._project()
        n = len(self.arrays["x"])
        widths = [(0, self.padded_rows - n), (0, 0)]
        logits, product = self.with_rows(lambda x: mx.pad(x, widths))._project()
        return logits[:n], product[:n]

    def _project(self) -> tuple[mx.array, mx.array]:
        arrays = self.arrays
        x = arrays["x"]
        bias = arrays.get("bias")
        is_dora = "norms" in arrays
        if bias is not None and bias.dtype == x.dtype and not self.quantization and not is_dora:
            product = mx.addmm(bias, x, arrays["weight"].T)  # This rounds once, as nn.Linear does.
            bias = None
        else:
            product = self.weight.matmul(x, transpose=True)
        if "up" in arrays:
            low_rank = self._low_rank().astype(x.dtype)  # (n, r)
            product = mx.addmm(product, low_rank, arrays["up"].astype(x.dtype))
        logits = product * self._gain().astype(x.dtype) if is_dora else product
        return logits if bias is None else logits + bias, product

    def backward(
        self,
        product: mx.array,
        dlogits: mx.array,
        wanted: Collection[str],
        sparse_share: float | None,
    ) -> tuple[NamedArrays, mx.array]:
        """Return this chunk's part of the wanted gradients, and the product's gradient (n, V).

        The gradient of `main_parameter` is left to loop/weight_sum.py, which needs the latter.
        With a `sparse_share` of the classes, the gradient of x is approximate.
        """
        arrays = self.arrays
        x = arrays["x"]
        ones = mx.ones((len(dlogits), 1))
        grads = {}
        if "bias" in wanted:
            grads["bias"] = sum_over_rows(dlogits, ones)[:, 0]
        dz = dlogits.astype(x.dtype)  # (n, V)
        if "magnitude" in wanted:
            unit = float16.unit_above(mx.maximum(largest(product), 1))
            dgain = dz * (product * (1 / unit).astype(x.dtype))  # (n, V)
            grads["magnitude"] = sum_over_rows(dgain, ones)[:, 0] * unit / arrays["norms"]

        dproduct = dz * self._gain().astype(x.dtype) if "norms" in arrays else dz
        if "x" in wanted and sparse_share is None:
            grads["x"] = self.weight.matmul(dproduct, transpose=False)  # (n, H)
        elif "x" in wanted and sparse_share is not None:
            grads["x"] = sparse.matmul(dproduct, self.weight, sparse_share)
        if "up" in arrays:
            self._add_adapter_gradients(grads, dproduct, wanted)
        if "biases" in wanted:
            groups = mx.unflatten(x.astype(mx.float32), 1, (arrays["biases"].shape[1], -1))
            grads["biases"] = sum_over_rows(dproduct, groups.sum(-1))  # (V, groups)
        return grads, dproduct

    def _add_adapter_gradients(
        self, grads: NamedArrays, dproduct: mx.array, wanted: Collection[str]
    ) -> None:
        arrays = self.arrays
        dtype = arrays["x"].dtype
        if "up" in wanted:
            grads["up"] = sum_over_rows(dproduct, self._low_rank()).T  # (r, V)
        unit = float16.unit_above(largest(arrays["up"]))  # `up` starts near 0, below its range.
        dlow_rank = (dproduct @ (arrays["up"] / unit).astype(dtype).T) * unit  # (n, r)
        input_name = "x_dropped" if "x_dropped" in arrays else "x"
        if "down" in wanted:
            grads["down"] = arrays[input_name].T @ dlow_rank  # (H, r)
        if input_name in wanted:
            dinput = dlow_rank @ arrays["down"].T  # (n, H)
            grads[input_name] = (grads.get(input_name, 0) + dinput).astype(dtype)

    def _low_rank(self) -> mx.array:
        """Return the adapter's bottleneck (n, r)."""
        return self.arrays.get("x_dropped", self.arrays["x"]) @ self.arrays["down"]

    def _gain(self) -> mx.array:
        return self.arrays["magnitude"] / self.arrays["norms"]
