"""Which kernels each step runs, and on what arguments."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ...compat.arithmetic import ceildiv
from ..interface import (
    Backend,
    Divergence,
    Formula,
    Gradients,
    Pair,
    Rows,
    Statistics,
    Terms,
    Wanted,
)
from ..merge import merge
from .launch import Arguments, Inputs, Launcher, Outputs
from .plan import THREADS, Plan, plan

# Metal hands a smaller input over in constant memory, which the helpers do not read.
_MIN_DEVICE_SIZE = 8
# Up to here one threadgroup sums the rows sooner than a second launch would.
ONE_GROUP_ROWS = 1024
_MAX_LOSS_GROUPS = 1024


class GPU(Backend):
    """`name` is "metal" or "cuda", and `make_kernel` the `mx.fast` function for it."""

    def __init__(self, name: str, make_kernel: Callable[..., Any]) -> None:
        self.name = name
        self._launch = Launcher(make_kernel, for_cuda=name == "cuda")

    def statistics(self, rows: Rows) -> Statistics:
        return _unpack(rows, *self._read(rows, {}))

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        known = mx.stack([getattr(statistics, name).reshape(1, -1) for name in _fields(rows)])
        return self._read(rows, _present(coefficients._asdict()), known)[0]

    def statistics_and_gradient(
        self, rows: Rows, coefficients: Terms
    ) -> tuple[Statistics, mx.array]:
        """Both from one kernel, which rereads a row while it is in the cache."""
        given = _present(coefficients._asdict())
        if _plan(rows).parts == 1:
            *found, grad = self._read(rows, given)
        else:
            found = self._read(rows, {})
            (grad,) = self._read(rows, given, found[0])
        return _unpack(rows, *found), grad

    def divergence(self, pair: Pair) -> Divergence:
        return Divergence(**self._compare(pair))

    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: Wanted
    ) -> Gradients:
        grads = self._compare(pair, cotangent, wanted, divergence)
        return grads.get("student_grad"), grads.get("teacher_grad")

    def divergence_and_gradient(
        self, pair: Pair, cotangent: mx.array, wanted: Wanted
    ) -> tuple[Divergence, Gradients]:
        found = self._compare(pair, cotangent, wanted)
        grads = found.pop("student_grad", None), found.pop("teacher_grad", None)
        return Divergence(**found), grads

    def runs_formula(self, logits: mx.array, axis: int) -> bool:
        return logits.size > 0

    def loss(self, rows: Rows, formula: Formula) -> list[mx.array]:
        (found,) = self._read(rows, {}, formula=formula)
        n_rows, mean = rows.labels.size, formula.reduction == "mean"
        arguments = _arguments(rows, _present({"weights": formula.weights}), found, formula)
        arguments.arrays.pop("logits"), arguments.arrays.pop("probabilities", None)
        soft = rows.probabilities is not None
        flags = {"NDIM": _ndim(rows), "FORMULA": 1, "RAW_TARGETS": not soft, "PROBABILITIES": soft}

        groups = min(ceildiv(n_rows, THREADS), _MAX_LOSS_GROUPS)
        grid = groups * THREADS, 1, 1
        if formula.reduction == "none":
            outputs: Outputs = {"loss": (rows.labels.shape, mx.float32)}
            return [*self._launch("loss.metal", grid, arguments, outputs, **flags), found]
        if n_rows > ONE_GROUP_ROWS:
            loss, count = self._launch("loss.metal", grid, arguments, _sums(groups), **flags)
            partial = {"partial_loss": loss, "partial_count": count}
            arguments, flags = Arguments(partial, {"n_rows": groups}, {}), {}
        outputs = _sums(1) | {"loss": ((), mx.float32)}
        loss, count = self._launch(
            "loss.metal", (THREADS, 1, 1), arguments, outputs, MEAN=mean, **flags
        )
        return [loss, found, count] if mean else [loss, found]

    def loss_gradient(
        self, rows: Rows, formula: Formula, cotangent: mx.array, *saved: mx.array
    ) -> mx.array:
        found, *count = saved
        per_row = {"cotangent": mx.broadcast_to(cotangent, rows.labels.shape)}
        per_row |= _present({"weights": formula.weights})
        return self._read(rows, per_row, found, formula, *count)[0]

    def _read(
        self,
        rows: Rows,
        per_row: Inputs,
        known: mx.array | None = None,
        formula: Formula | None = None,
        count: mx.array | None = None,
    ) -> list[mx.array]:
        """The statistics unless they are known, and the gradient if `per_row` scales one."""
        layout = _plan(rows)
        arguments = _arguments(rows, per_row, known, formula)
        outputs: Outputs = {}
        if known is None:
            outputs["found"] = (len(_fields(rows)), layout.parts, rows.labels.size), mx.float32
            if rows.with_argmax:
                outputs["argmax"] = (layout.parts, rows.labels.size), mx.int32
        if per_row:
            outputs["grad"] = rows.logits.shape, rows.logits.dtype
        if count is not None:
            arguments.arrays["count"] = count
        return self._launch(
            "rows.metal",
            layout.grid,
            arguments,
            outputs,
            NDIM=_ndim(rows),
            LANES=layout.lanes,
            N_READS=16 // rows.logits.itemsize,
            SCALED=rows.scale != 1,
            CAPPED=rows.softcap is not None,
            STATISTICS=known is None,
            ENTROPY=rows.with_entropy,
            RAW_TARGETS=formula is not None and rows.probabilities is None,
            FORMULA="cotangent" in per_row,
            MEAN=count is not None,
        )

    def _compare(
        self,
        pair: Pair,
        cotangent: mx.array | None = None,
        wanted: Wanted = (False, False),
        known: Divergence | None = None,
    ) -> dict[str, mx.array]:
        """The divergence's fields unless they are known, and the wanted gradients, by name."""
        shape, beta = pair.student.logits.shape, pair.beta or 0.0
        arrays = _present({"mask": pair.mask, "cotangent": cotangent})
        outputs: Outputs = {}
        if known is None:
            outputs |= dict.fromkeys(Divergence._fields, (shape[:-1], mx.float32))
        else:
            arrays |= {name: x for name, x in known._asdict().items() if name != "value"}
        floats, flags = {"student_weight": 1 - beta, "teacher_weight": beta}, {}
        sides = {"student": pair.student, "teacher": pair.teacher}
        for (name, side), is_wanted in zip(sides.items(), wanted, strict=True):
            arrays[name] = _in_device_memory(side.logits)
            floats |= {f"{name}_scale": side.scale, f"{name}_softcap": side.softcap or 1.0}
            flags[f"{name.upper()}_SCALED"] = side.scale != 1
            flags[f"{name.upper()}_CAPPED"] = side.softcap is not None
            if is_wanted:
                outputs[f"{name}_grad"] = shape, side.logits.dtype
        if len(shape) == 1:
            arrays = {name: x[None] for name, x in arrays.items()}

        # Rows stay whole, so that JS's passes share a launch.
        n_rows = math.prod(shape[:-1])
        layout = plan(n_rows, shape[-1], strided=False, split=False)
        results = self._launch(
            "divergence.metal",
            layout.grid,
            Arguments(arrays, {"n_rows": n_rows, "size": shape[-1]}, floats),
            outputs,
            NDIM=max(len(shape) - 1, 1),
            LANES=layout.lanes,
            N_READS=16 // min(side.logits.itemsize for side in sides.values()),
            STATISTICS=known is None,
            JS=pair.beta is not None,
            **flags,
        )
        return dict(zip(outputs, results, strict=True))


def _ndim(rows: Rows) -> int:
    return max(rows.labels.ndim, 1)


def _inner(rows: Rows) -> int:
    return math.prod(rows.logits.shape[rows.axis + 1 :])


def _plan(rows: Rows) -> Plan:
    classes = rows.logits.shape[rows.axis]
    return plan(rows.labels.size, classes, _inner(rows) > 1)


def _arguments(
    rows: Rows, per_row: Inputs, known: mx.array | None, formula: Formula | None
) -> Arguments:
    """Only tiny arrays are copied."""
    inputs = {"labels": rows.labels} | per_row
    for name, x in _present({"logits": rows.logits, "probabilities": rows.probabilities}).items():
        is_last = rows.axis == x.ndim - 1
        inputs[name] = _in_device_memory(x if is_last else mx.moveaxis(x, rows.axis, -1))
    if rows.labels.ndim == 0:
        inputs = {name: x[None] for name, x in inputs.items()}

    inputs |= _present({"mix": rows.mix, "known": known})
    class_weights = rows.class_weights if formula is None else formula.class_weights
    if class_weights is not None:
        inputs["class_weights"] = _in_device_memory(class_weights)

    layout = _plan(rows)
    uints = {
        "n_rows": rows.labels.size,
        "size": rows.logits.shape[rows.axis],
        "n_parts": layout.parts,
        "span": layout.span,
        "inner_size": _inner(rows),
        "known_parts": 0 if known is None else known.shape[1],
    }
    floats = {"scale": rows.scale, "softcap": rows.softcap or 1.0}
    if formula is not None:
        high, low = divmod((formula.ignore_index or 0) % 2**64, 2**32)
        uints |= {
            "has_ignore_index": int(formula.ignore_index is not None),
            "ignore_index_high": high,
            "ignore_index_low": low,
            "ignore_invalid": int(formula.ignore_invalid),
        }
        floats |= {"nll_factor": formula.nll_factor, "z_loss": formula.z_loss}
    return Arguments(inputs, uints, floats)


def _in_device_memory(x: mx.array) -> mx.array:
    if x.size >= _MIN_DEVICE_SIZE:
        return x
    return mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _MIN_DEVICE_SIZE)])


def _present(arrays: dict[str, mx.array | None]) -> Inputs:
    return {name: x for name, x in arrays.items() if x is not None}


def _sums(groups: int) -> Outputs:
    return {"loss": ((groups,), mx.float32), "summed_count": ((groups,), mx.float32)}


def _fields(rows: Rows) -> list[str]:
    """The float statistics, in the order of `store_statistics`."""
    spread = [] if rows.mix is None else ["qz_sum", "q_sum"]
    return ["max", "log_sum", "score", *spread, *(["pz_sum"] if rows.with_entropy else [])]


def _unpack(rows: Rows, found: mx.array, argmax: mx.array | None = None) -> Statistics:
    fields, parts, _ = found.shape
    shape = rows.labels.shape if parts == 1 else (parts, *rows.labels.shape)
    statistics = Statistics(
        **dict(zip(_fields(rows), found.reshape(fields, *shape), strict=True)),
        argmax=None if argmax is None else argmax.reshape(shape),
    )
    return statistics if parts == 1 else merge(statistics)
