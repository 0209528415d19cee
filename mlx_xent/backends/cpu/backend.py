"""The CPU's `Backend`: which C++ kernel each step calls, and on what arguments.

The extension has one function, `apply`. Its inputs, outputs and settings go by the names of the
fields of `Call` in kernels.h, and a kernel computes only the outputs that are named.
"""

from dataclasses import dataclass
from types import ModuleType

import mlx.core as mx

from ..interface import (
    ABSENT,
    IGNORED,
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

Inputs = dict[str, mx.array | None]  # None stands for an input that is left out.


@dataclass(eq=False)
class CpuBackend(Backend):
    """The back end that runs the compiled `extension` on this many `threads`."""

    extension: ModuleType
    threads: int
    name: str = "cpu"

    def statistics(self, rows: Rows) -> Statistics:
        names = _statistics_names(rows)
        results = self._apply_to_rows("statistics", rows, {}, names)
        return Statistics(**dict(zip(names, results, strict=True)))

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        inputs = statistics._asdict() | coefficients._asdict()
        (dlogits,) = self._apply_to_rows("gradient", rows, inputs, ["gradient"])
        return dlogits

    def divergence(self, pair: Pair) -> Divergence:
        return Divergence(*self._apply_to_pair("divergence", pair, {}, list(Divergence._fields)))

    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: WantedSides
    ) -> SideGradients:
        wants_student, wants_teacher = wanted
        names = []
        if wants_student:
            names.append("gradient")
        if wants_teacher:
            names.append("teacher_gradient")
        inputs = divergence._asdict() | {"cotangent": cotangent}
        results = self._apply_to_pair("divergence_gradient", pair, inputs, names)
        grads = dict(zip(names, results, strict=True))
        return grads.get("gradient"), grads.get("teacher_gradient")

    def runs_formula(self, logits: mx.array) -> bool:
        return logits.size > 0

    def loss(self, rows: Rows, formula: Formula) -> list[mx.array]:
        loss_name = "loss" if formula.reduction == "none" else "total"
        names = [loss_name, *_saved_names(rows, formula)]
        return self._apply_with_formula("statistics", rows, formula, {}, names)

    def loss_gradient(
        self, rows: Rows, formula: Formula, cotangent: mx.array, *saved: mx.array
    ) -> mx.array:
        inputs: Inputs = dict(zip(_saved_names(rows, formula), saved, strict=True))
        inputs["cotangent"] = cotangent
        (dlogits,) = self._apply_with_formula("gradient", rows, formula, inputs, ["gradient"])
        return dlogits

    def _apply_to_rows(
        self, kernel: str, rows: Rows, inputs: Inputs, output_names: list[str], **settings: object
    ) -> list[mx.array]:
        """Run a kernel on the rows and some more inputs, and return the named outputs."""
        all_inputs = {
            "labels": rows.labels,
            "mix": rows.mix,
            "probabilities": rows.probabilities,
            "class_weights": rows.class_weights,
            **inputs,
        }
        arrays = {name: x for name, x in all_inputs.items() if x is not None}
        return self.extension.apply(
            kernel,
            rows.logits,
            arrays,
            output_names,
            threads=self.threads,
            axis=rows.axis,
            scale=rows.scale,
            softcap=rows.softcap,
            **settings,
        )

    def _apply_with_formula(
        self, kernel: str, rows: Rows, formula: Formula, inputs: Inputs, output_names: list[str]
    ) -> list[mx.array]:
        """Run a kernel that also applies the formula, on rows whose labels are raw targets."""
        # The kernels take int32 and int64 targets, and compare them by their lowest 64 bits.
        dtype = mx.int32 if rows.labels.dtype == mx.int32 else mx.int64
        ignore_index = None if formula.ignore_index is None else formula.ignore_index % 2**64
        rows = rows._replace(labels=rows.labels.astype(dtype), class_weights=formula.class_weights)
        return self._apply_to_rows(
            kernel,
            rows,
            inputs | {"weights": formula.weights},
            output_names,
            ignore_index=ignore_index,
            ignore_invalid=formula.ignore_invalid,
            nll_factor=formula.nll_factor,
            z_loss=formula.z_loss,
        )

    def _apply_to_pair(
        self, kernel: str, pair: Pair, inputs: Inputs, output_names: list[str]
    ) -> list[mx.array]:
        """Run a kernel on a pair. The student goes as the rows, and the mask as their labels."""
        student, teacher = pair.student, pair.teacher
        labels = mx.array(ABSENT) if pair.mask is None else mx.where(pair.mask, ABSENT, IGNORED)
        last_axis = student.logits.ndim - 1
        rows = Rows(student.logits, labels, last_axis, student.scale, student.softcap)
        return self._apply_to_rows(
            kernel,
            rows,
            inputs | {"teacher": teacher.logits},
            output_names,
            teacher_scale=teacher.scale,
            teacher_softcap=teacher.softcap,
            beta=pair.beta,
        )


def _statistics_names(rows: Rows) -> list[str]:
    """Return the names of the fields of `Statistics` that these rows have."""
    names = rows.float_statistics()
    if rows.with_argmax:
        names.append("argmax")
    return names


def _saved_names(rows: Rows, formula: Formula) -> list[str]:
    """Return the names of the arrays that `loss` saves for `loss_gradient`."""
    names = _statistics_names(rows)
    if formula.reduction == "mean":
        names.append("count")  # the mean's denominator
    return names
