"""The GPU's `Backend`: which kernels each step launches, and on what arguments.

`rows.metal` computes the rows' statistics, their gradient or both. `loss.metal` turns statistics
into a loss. `divergence.metal` computes a divergence, its gradients or both. The strings that name
inputs and outputs here are variables in those files.

Between kernels, the float statistics travel packed in one array (fields, parts, rows), since
`plan.py` may split a row into parts. That array is "found" as an output and "known" as an input.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ...compat.arithmetic import ceildiv
from ..interface import (
    Backend,
    Divergence,
    Formula,
    Pair,
    Rows,
    SideGradients,
    Statistics,
    Terms,
    WantedSides,
)
from ..merge import merge_statistics
from .launch import Arguments, Inputs, Launcher, Outputs
from .plan import THREADS, Plan, plan

# Metal puts an input of fewer elements in constant memory, and the headers take device pointers.
_MIN_DEVICE_SIZE = 8
_VECTOR_BYTES = 16  # A thread loads this much at once.
# Up to this many rows, one threadgroup sums the losses sooner than a second launch would.
ONE_GROUP_ROWS = 1024
_MAX_LOSS_GROUPS = 1024


class GPU(Backend):
    """The back end for Metal or CUDA.

    `name` is "metal" or "cuda", and `make_kernel` is the function of `mx.fast` for that language.
    """

    def __init__(self, name: str, make_kernel: Callable[..., Any]) -> None:
        self.name = name
        self._launch = Launcher(make_kernel, for_cuda=name == "cuda")

    def statistics(self, rows: Rows) -> Statistics:
        return _unpack_statistics(rows, *self._launch_rows_kernel(rows, {}))

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        packed = _pack_statistics(rows, statistics)
        (dlogits,) = self._launch_rows_kernel(rows, _without_none(coefficients._asdict()), packed)
        return dlogits

    def statistics_and_gradient(
        self, rows: Rows, coefficients: Terms
    ) -> tuple[Statistics, mx.array]:
        factors = _without_none(coefficients._asdict())
        if _plan_rows(rows).parts == 1:
            # One kernel does both, and scans a row again while it is in the cache.
            *statistics_arrays, dlogits = self._launch_rows_kernel(rows, factors)
        else:
            # The gradient of one part needs the statistics of all the parts.
            statistics_arrays = self._launch_rows_kernel(rows, {})
            (dlogits,) = self._launch_rows_kernel(rows, factors, packed=statistics_arrays[0])
        return _unpack_statistics(rows, *statistics_arrays), dlogits

    def divergence(self, pair: Pair) -> Divergence:
        return Divergence(**self._launch_divergence_kernel(pair))

    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: WantedSides
    ) -> SideGradients:
        results = self._launch_divergence_kernel(pair, cotangent, wanted, divergence)
        return results.get("student_grad"), results.get("teacher_grad")

    def divergence_and_gradient(
        self, pair: Pair, cotangent: mx.array, wanted: WantedSides
    ) -> tuple[Divergence, SideGradients]:
        results = self._launch_divergence_kernel(pair, cotangent, wanted)
        student_grad = results.pop("student_grad", None)
        teacher_grad = results.pop("teacher_grad", None)
        return Divergence(**results), (student_grad, teacher_grad)

    def runs_formula(self, logits: mx.array) -> bool:
        return logits.size > 0

    def loss(self, rows: Rows, formula: Formula) -> list[mx.array]:
        """Return the loss, the packed statistics and, for a mean, its denominator."""
        (packed,) = self._launch_rows_kernel(rows, {}, formula=formula)

        row_weights = _without_none({"weights": formula.weights})
        arguments = _row_arguments(rows, row_weights, packed, formula)
        # loss.metal needs only the statistics, and no array with a class axis but the weights.
        del arguments.arrays["logits"]
        arguments.arrays.pop("probabilities", None)
        has_probabilities = rows.probabilities is not None
        flags = {
            "NDIM": _n_row_axes(rows),
            "FORMULA": 1,
            "RAW_TARGETS": not has_probabilities,
            "PROBABILITIES": has_probabilities,
        }
        n_rows = rows.labels.size
        n_groups = min(ceildiv(n_rows, THREADS), _MAX_LOSS_GROUPS)
        grid = n_groups * THREADS, 1, 1

        if formula.reduction == "none":
            outputs: Outputs = {"loss": (rows.labels.shape, mx.float32)}
            (losses,) = self._launch("loss.metal", grid, arguments, outputs, **flags)
            return [losses, packed]

        if n_rows > ONE_GROUP_ROWS:
            # Each threadgroup leaves one sum, and the last launch takes those sums as its rows.
            outputs = _sum_outputs(loss_shape=(n_groups,), n_groups=n_groups)
            losses, counts = self._launch("loss.metal", grid, arguments, outputs, **flags)
            partial_sums = {"partial_loss": losses, "partial_count": counts}
            arguments = Arguments(partial_sums, uints={"n_rows": n_groups}, floats={})
            flags = {}

        is_mean = formula.reduction == "mean"
        one_group = THREADS, 1, 1
        outputs = _sum_outputs(loss_shape=(), n_groups=1)
        loss, count = self._launch(
            "loss.metal", one_group, arguments, outputs, MEAN=is_mean, **flags
        )
        return [loss, packed, count] if is_mean else [loss, packed]

    def loss_gradient(
        self, rows: Rows, formula: Formula, cotangent: mx.array, *saved: mx.array
    ) -> mx.array:
        packed = saved[0]
        count = saved[1] if formula.reduction == "mean" else None
        cotangent = mx.broadcast_to(cotangent, rows.labels.shape)
        factors = _without_none({"cotangent": cotangent, "weights": formula.weights})
        (dlogits,) = self._launch_rows_kernel(rows, factors, packed, formula, count)
        return dlogits

    def _launch_rows_kernel(
        self,
        rows: Rows,
        gradient_factors: Inputs,
        packed: mx.array | None = None,
        formula: Formula | None = None,
        count: mx.array | None = None,
    ) -> list[mx.array]:
        """Launch rows.metal, and return those of these that it computes, in this order.

        1. The packed statistics, and then any argmax (parts, rows), unless `packed` is passed in.
        2. The gradient, if there are `gradient_factors`. They have one value for each row, and are
           the coefficients of the `Terms`, or with a formula the cotangent and any weights.

        `count` is the denominator of a mean, by which the gradient is divided.
        """
        layout = _plan_rows(rows)
        arguments = _row_arguments(rows, gradient_factors, packed, formula)
        if count is not None:
            arguments.arrays["count"] = count

        outputs: Outputs = {}
        if packed is None:
            per_part = layout.parts, rows.labels.size
            outputs["found"] = (len(rows.float_statistics()), *per_part), mx.float32
            if rows.with_argmax:
                outputs["argmax"] = per_part, mx.int32
        if gradient_factors:
            outputs["grad"] = rows.logits.shape, rows.logits.dtype

        return self._launch(
            "rows.metal",
            layout.grid,
            arguments,
            outputs,
            NDIM=_n_row_axes(rows),
            LANES=layout.lanes,
            N_READS=_VECTOR_BYTES // rows.logits.itemsize,
            SCALED=rows.scale != 1,
            CAPPED=rows.softcap is not None,
            STATISTICS=packed is None,
            ENTROPY=rows.with_entropy,
            RAW_TARGETS=formula is not None and rows.probabilities is None,
            FORMULA="cotangent" in gradient_factors,
            MEAN=count is not None,
        )

    def _launch_divergence_kernel(
        self,
        pair: Pair,
        cotangent: mx.array | None = None,
        wanted: WantedSides = (False, False),
        divergence: Divergence | None = None,
    ) -> dict[str, mx.array]:
        """Launch divergence.metal, and return its outputs by name.

        They are the fields of the `Divergence`, unless that is passed in, and "student_grad" and
        "teacher_grad" if they are wanted.
        """
        shape = pair.student.logits.shape
        row_shape, classes = shape[:-1], shape[-1]
        arrays = _without_none({"mask": pair.mask, "cotangent": cotangent})
        outputs: Outputs = {}
        if divergence is None:
            outputs |= dict.fromkeys(Divergence._fields, (row_shape, mx.float32))
        else:
            arrays |= divergence._asdict()
            del arrays["value"]  # No gradient depends on it.

        beta = 0.0 if pair.beta is None else pair.beta
        floats = {"student_weight": 1 - beta, "teacher_weight": beta}
        side_flags = {}
        sides = {"student": pair.student, "teacher": pair.teacher}
        for (name, side), is_wanted in zip(sides.items(), wanted, strict=True):
            arrays[name] = _in_device_memory(side.logits)
            floats[f"{name}_scale"] = side.scale
            floats[f"{name}_softcap"] = side.softcap or 1.0
            side_flags[f"{name.upper()}_SCALED"] = side.scale != 1
            side_flags[f"{name.upper()}_CAPPED"] = side.softcap is not None
            if is_wanted:
                outputs[f"{name}_grad"] = shape, side.logits.dtype
        if not row_shape:
            arrays = _with_row_axis(arrays)

        # Rows are not split, so that the two scans of JS share a launch.
        n_rows = math.prod(row_shape)
        layout = plan(n_rows, classes, strided=False, split=False)
        smallest_itemsize = min(pair.student.logits.itemsize, pair.teacher.logits.itemsize)
        results = self._launch(
            "divergence.metal",
            layout.grid,
            Arguments(arrays, {"n_rows": n_rows, "size": classes}, floats),
            outputs,
            NDIM=max(len(row_shape), 1),
            LANES=layout.lanes,
            N_READS=_VECTOR_BYTES // smallest_itemsize,
            STATISTICS=divergence is None,
            JS=pair.beta is not None,
            **side_flags,
        )
        return dict(zip(outputs, results, strict=True))


def _n_row_axes(rows: Rows) -> int:
    """Return how many axes number the rows in a kernel, where a single row has one too."""
    return max(rows.labels.ndim, 1)


def _with_row_axis(arrays: Inputs) -> Inputs:
    """Give the arrays of a single row a first axis. MLX passes no strides for a scalar."""
    return {name: x[None] for name, x in arrays.items()}


def _inner_size(rows: Rows) -> int:
    """Return the number of elements in the axes that follow the class axis."""
    return math.prod(rows.logits.shape[rows.axis + 1 :])


def _plan_rows(rows: Rows) -> Plan:
    classes = rows.logits.shape[rows.axis]
    is_strided = _inner_size(rows) > 1
    return plan(rows.labels.size, classes, is_strided)


def _row_arguments(
    rows: Rows, per_row: Inputs, packed: mx.array | None, formula: Formula | None
) -> Arguments:
    """Return the arguments of rows.metal or loss.metal. Only tiny arrays are copied."""
    arrays = {"labels": rows.labels} | per_row
    arrays["logits"] = _with_classes_last(rows.logits, rows.axis)
    if rows.probabilities is not None:
        arrays["probabilities"] = _with_classes_last(rows.probabilities, rows.axis)
    if rows.labels.ndim == 0:
        arrays = _with_row_axis(arrays)

    arrays |= _without_none({"mix": rows.mix, "known": packed})
    class_weights = rows.class_weights if formula is None else formula.class_weights
    if class_weights is not None:
        arrays["class_weights"] = _in_device_memory(class_weights)

    layout = _plan_rows(rows)
    uints = {
        "n_rows": rows.labels.size,
        "size": rows.logits.shape[rows.axis],
        "n_parts": layout.parts,
        "span": layout.span,
        "inner_size": _inner_size(rows),
        "known_parts": 0 if packed is None else packed.shape[1],
    }
    floats = {"scale": rows.scale, "softcap": rows.softcap or 1.0}
    if formula is not None:
        # The 64 bits of the index, in two's complement, go as two 32-bit halves.
        ignore_index = 0 if formula.ignore_index is None else formula.ignore_index
        high_bits, low_bits = divmod(ignore_index % 2**64, 2**32)
        uints |= {
            "has_ignore_index": int(formula.ignore_index is not None),
            "ignore_index_high": high_bits,
            "ignore_index_low": low_bits,
            "ignore_invalid": int(formula.ignore_invalid),
        }
        floats |= {"nll_factor": formula.nll_factor, "z_loss": formula.z_loss}
    return Arguments(arrays, uints, floats)


def _with_classes_last(x: mx.array, axis: int) -> mx.array:
    """Return `x` as the kernels take it: in device memory, and with the class axis last."""
    if axis != x.ndim - 1:
        x = mx.moveaxis(x, axis, -1)
    return _in_device_memory(x)


def _in_device_memory(x: mx.array) -> mx.array:
    """Pad the last axis of a tiny array, so that Metal does not put it in constant memory."""
    if x.size >= _MIN_DEVICE_SIZE:
        return x
    padding = [(0, 0)] * (x.ndim - 1) + [(0, _MIN_DEVICE_SIZE)]
    return mx.pad(x, padding)


def _without_none(arrays: dict[str, mx.array | None]) -> Inputs:
    return {name: x for name, x in arrays.items() if x is not None}


def _sum_outputs(loss_shape: tuple[int, ...], n_groups: int) -> Outputs:
    """Return loss.metal's outputs if each threadgroup sums its losses and their denominator."""
    return {"loss": (loss_shape, mx.float32), "summed_count": ((n_groups,), mx.float32)}


def _pack_statistics(rows: Rows, statistics: Statistics) -> mx.array:
    """Return the float statistics of whole rows as one array (fields, 1, rows)."""
    fields = [getattr(statistics, name) for name in rows.float_statistics()]
    return mx.stack([field.reshape(1, -1) for field in fields])


def _unpack_statistics(rows: Rows, packed: mx.array, argmax: mx.array | None = None) -> Statistics:
    """Return the statistics of whole rows from what rows.metal wrote for each of their parts."""
    n_fields, n_parts, _ = packed.shape
    is_split = n_parts > 1
    shape = (n_parts, *rows.labels.shape) if is_split else rows.labels.shape
    fields = dict(zip(rows.float_statistics(), packed.reshape(n_fields, *shape), strict=True))
    if argmax is not None:
        fields["argmax"] = argmax.reshape(shape)
    statistics = Statistics(**fields)
    return merge_statistics(statistics) if is_split else statistics
