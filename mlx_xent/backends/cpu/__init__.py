"""The back end in C++, with vector instructions and threads. Compiled on first use."""

import os
from dataclasses import dataclass
from types import ModuleType

import mlx.core as mx

from ..interface import Backend, Rows, Statistics, Terms
from . import cache


@dataclass(eq=False)
class CpuBackend(Backend):
    extension: ModuleType
    threads: int
    name: str = "cpu"

    def statistics(self, rows: Rows) -> Statistics:
        return Statistics(*self.extension.statistics(*self._arguments(rows)))

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        top, log_sum, score, _, q_sum = statistics
        arguments = self._arguments(rows, top, log_sum, score, q_sum, *coefficients)
        return self.extension.gradient(*arguments)[0]

    def _arguments(self, rows: Rows, *per_row: mx.array | None) -> tuple[object, ...]:
        # In the order of `Slot` in primitives.cpp.
        arrays = [rows.logits, rows.labels, rows.mix, rows.probabilities, rows.class_weights]
        return [*arrays, *per_row], rows.axis, rows.scale, rows.softcap, self.threads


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
