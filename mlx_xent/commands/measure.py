"""Timing and peak memory of a function that returns lazy arrays."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx


def median_ms(run: Callable[[], Any], seconds: float, warm_up: int = 1) -> float:
    """The median of at least three runs, and of as many as fit in `seconds`."""
    for _ in range(warm_up):
        run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def peak_bytes(function: Callable[[], Any]) -> int:
    """The most memory in use during one call, the arrays that exist beforehand included."""
    mx.synchronize()
    mx.reset_peak_memory()
    mx.eval(function())
    mx.synchronize()
    return mx.get_peak_memory()
