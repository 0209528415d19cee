"""Measures the time and the peak memory of a function."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx


def median_ms(run: Callable[[], Any], seconds: float, warm_up: int = 1) -> float:
    """Return the median time of as many calls as fit in `seconds`, and of at least three.

    `run` has to evaluate its arrays. The first `warm_up` calls are not timed.
    """
    for _ in range(warm_up):
        run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def peak_bytes(function: Callable[[], Any]) -> int:
    """Call `function` and evaluate its result, and return the most memory in use meanwhile.

    That includes the arrays that exist beforehand.
    """
    mx.synchronize()
    mx.reset_peak_memory()
    mx.eval(function())
    mx.synchronize()
    return mx.get_peak_memory()
