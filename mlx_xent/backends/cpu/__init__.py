"""The back end in C++, with vector instructions and threads. Compiled on first use."""

import itertools
import os
from dataclasses import dataclass
from types import ModuleType

import mlx.core as mx

from ..interface import (
    ABSENT,
    IGNORED,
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
from . import cache

Inputs = dict[str, mx.array | None]


@dataclass(eq=False)
class CpuBackend(Backend):
    extension: ModuleType
    threads: int
    name: str = "cpu"

    def statistics(self, rows: Rows) -> Statistics:
        names = _statistics_of(rows)
        found = self._on_rows("statistics", rows, {}, names)
        return Statistics(**dict(zip(names, found, strict=True)))

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        inputs = statistics._asdict() | coefficients._asdict()
        return self._on_rows("gradient", rows, inputs, ["gradient"])[0]

    def divergence(self, pair: Pair) -> Divergence:
        return Divergence(*self._on_pair("divergence", pair, {}, list(Divergence._fields)))

    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: Wanted
    ) -> Gradients:
        inputs = divergence._asdict() | {"cotangent": cotangent}
        names = list(itertools.compress(["gradient", "teacher_gradient"], wanted))
        grads = self._on_pair("divergence_gradient", pair, inputs, names)
        return grads[0] if wanted[0] else None, grads[-1] if wanted[1] else None

    def runs_formula(self, logits: mx.array, axis: int) -> bool:
        return logits.size > 0

    def loss(self, rows: Rows, formula: Formula) -> list[mx.array]:
        result = "loss" if formula.reduction == "none" else "total"
        return self._with_formula("statistics", rows, formula, {}, [result, *_saved(rows, formula)])

    def loss_gradient(
        self, rows: Rows, formula: Formula, cotangent: mx.array, *saved: mx.array
    ) -> mx.array:
        inputs: Inputs = dict(zip(_saved(rows, formula), saved, strict=True), cotangent=cotangent)
        return self._with_formula("gradient", rows, formula, inputs, ["gradient"])[0]

    def _with_formula(
        self, kernel: str, rows: Rows, formula: Formula, inputs: Inputs, outputs: list[str]
    ) -> list[mx.array]:
        # The kernels read int32 and int64, and compare targets by their lowest 64 bits.
        dtype = mx.int32 if rows.labels.dtype == mx.int32 else mx.int64
        return self._on_rows(
            kernel,
            rows._replace(labels=rows.labels.astype(dtype), class_weights=formula.class_weights),
            inputs | {"weights": formula.weights},
            outputs,
            ignore_index=None if formula.ignore_index is None else formula.ignore_index % 2**64,
            ignore_invalid=formula.ignore_invalid,
            nll_factor=formula.nll_factor,
            z_loss=formula.z_loss,
        )

    def _on_rows(
        self, kernel: str, rows: Rows, inputs: Inputs, outputs: list[str], **settings: object
    ) -> list[mx.array]:
        """Inputs and outputs go by their names in `Call`, in kernels.h."""
        names = "labels", "mix", "probabilities", "class_weights"
        inputs = {name: getattr(rows, name) for name in names} | inputs
        inputs = {name: x for name, x in inputs.items() if x is not None}
        settings |= {"axis": rows.axis, "scale": rows.scale, "softcap": rows.softcap}
        return self.extension.apply(
            kernel, rows.logits, inputs, outputs, threads=self.threads, **settings
        )

    def _on_pair(
        self, kernel: str, pair: Pair, inputs: Inputs, outputs: list[str]
    ) -> list[mx.array]:
        student, teacher = pair.student, pair.teacher
        labels = mx.array(ABSENT) if pair.mask is None else mx.where(pair.mask, ABSENT, IGNORED)
        rows = Rows(student.logits, labels, student.logits.ndim - 1, student.scale, student.softcap)
        return self._on_rows(
            kernel,
            rows,
            inputs | {"teacher": teacher.logits},
            outputs,
            teacher_scale=teacher.scale,
            teacher_softcap=teacher.softcap,
            beta=pair.beta,
        )


def _statistics_of(rows: Rows) -> list[str]:
    names = ["max", "log_sum", "score"] + ["qz_sum", "q_sum"] * (rows.mix is not None)
    return names + ["pz_sum"] * rows.with_entropy + ["argmax"] * rows.with_argmax


def _saved(rows: Rows, formula: Formula) -> list[str]:
    """What the loss leaves for its gradient."""
    return _statistics_of(rows) + ["count"] * (formula.reduction == "mean")


def load() -> CpuBackend:
    """The back end, or a `RuntimeError` that says why not and what to do about it."""
    threads = _threads()
    return CpuBackend(cache.extension(), threads)


def _threads() -> int:
    setting = os.environ.get("MLX_XENT_THREADS")
    if not setting:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
    if not setting.isdecimal() or not 0 < int(setting) < 2**31:
        raise RuntimeError(f"MLX_XENT_THREADS must be a positive integer, got {setting!r}")
    return int(setting)
