"""Small array helpers, most of them for cases that MLX's own ops get wrong."""

import functools
import math

import mlx.core as mx
import numpy as np

_SUM_BLOCK = 256


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def is_float(x: object) -> bool:
    """Whether `x` is a floating-point array."""
    return isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.floating)


def accurate_sum(x: mx.array) -> mx.array:
    """Sum the last axis. On the CPU a long running sum stalls, so there it sums short runs."""
    if mx.default_device() == mx.cpu:
        while x.shape[-1] > _SUM_BLOCK:
            padding = -x.shape[-1] % _SUM_BLOCK
            if padding:
                x = mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
            x = mx.unflatten(x, -1, (x.shape[-1] // _SUM_BLOCK, _SUM_BLOCK)).sum(-1)
    return x.sum(-1)


def sort_positions(x: mx.array) -> tuple[mx.array, mx.array]:
    """Return each element's position in a sort of the last axis, and that of the first equal one.

    For `[7, 3, 7]` they are `[1, 0, 2]` and `[1, 0, 1]`.
    """
    order = mx.argsort(x, -1)
    ordered = mx.take_along_axis(x, order, -1)
    starts_a_run = ordered != mx.roll(ordered, 1, -1)
    run_starts = mx.cummax(mx.where(starts_a_run, mx.arange(x.shape[-1]), 0), -1)
    positions = mx.argsort(order, -1).astype(mx.int32)
    return positions, mx.take_along_axis(run_starts, positions, -1)


def weighted(weight: mx.array, x: mx.array) -> mx.array:
    """Return `weight * x`, in which `0 * inf` is 0 and NaN stays NaN."""
    # The operator `&` would not broadcast an unmapped operand under vmap.
    is_zero_times_inf = mx.logical_and(weight == 0, mx.isinf(x))
    return weight * mx.where(is_zero_times_inf, 0, x)


def nan_where(condition: mx.array, dtype: mx.Dtype) -> mx.array:
    """Return NaN where the condition holds, and 0 elsewhere.

    The NaN is computed, because `mx.compile` pastes a constant into GPU source as text.
    """
    return 0 / (~condition).astype(dtype)


def exp(x: mx.array) -> mx.array:
    """`mx.exp`, which MLX 0.32.2 would compute in float32 for a float64 array."""
    return mx.power(math.e, x) if x.dtype == mx.float64 else mx.exp(x)


def logaddexp(a: mx.array, b: mx.array | float) -> mx.array:
    """`mx.logaddexp`, with the accurate `exp` and `log1p` of this module where they matter."""
    on_cpu = mx.default_device() == mx.cpu
    if on_cpu and a.dtype != mx.float64:
        return mx.logaddexp(a, b)
    high = mx.where(a > b, a, b)
    low = mx.where(a > b, b, a)
    ratio = exp(mx.where(low == -mx.inf, low, low - high))
    return high + (mx.log1p(ratio) if on_cpu else log1p(ratio))


def log1p(x: mx.array) -> mx.array:
    """`mx.log1p`, refined by one step of Newton's method.

    A kernel that Metal compiles at run time gets the fast logarithm, which loses a small `x`.
    """
    guess = mx.log1p(x)
    return guess + (x - mx.expm1(guess)) / (1 + x)


def to_numpy(x: mx.array) -> np.ndarray:
    """Convert to float64, by way of float32."""
    x = x.astype(mx.float32)
    mx.eval(x)  # MLX 0.32.2 aborts on an error in an evaluation that NumPy starts.
    return np.array(x, np.float64)


@functools.lru_cache(maxsize=1024)
def constant(values: tuple[float, ...], dtype: mx.Dtype) -> mx.array:
    """Return a small array that is not uploaded again on every call. Never assign to it."""
    return mx.array(values, dtype)
