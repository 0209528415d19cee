"""Small array helpers, most for cases that MLX's own ops get wrong."""

import functools
import math

import mlx.core as mx
import numpy as np

_BLOCK = 256


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def is_float(x: object) -> bool:
    return isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.floating)


def accurate_sum(x: mx.array) -> mx.array:
    """Sum the last axis. On the CPU a long running sum stalls, so it goes by blocks."""
    if mx.default_device() == mx.cpu:
        while x.shape[-1] > _BLOCK:
            if short := -x.shape[-1] % _BLOCK:
                x = mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, short)])
            x = mx.unflatten(x, -1, (x.shape[-1] // _BLOCK, _BLOCK)).sum(-1)
    return x.sum(-1)


def places(x: mx.array) -> tuple[mx.array, mx.array]:
    """Where each element comes in a sort of the last axis, and where the first equal one does."""
    order, place = mx.argsort(x, -1), mx.arange(x.shape[-1])
    ordered = mx.take_along_axis(x, order, -1)
    first = mx.cummax(mx.where(ordered != mx.roll(ordered, 1, -1), place, 0), -1)
    own = mx.argsort(order, -1).astype(mx.int32)
    return own, mx.take_along_axis(first, own, -1)


def weigh(weight: mx.array, x: mx.array) -> mx.array:
    """`weight * x`, in which `0 * inf` is 0 and NaN stays NaN."""
    # Not `&`, which under vmap does not broadcast an unmapped operand.
    return weight * mx.where(mx.logical_and(weight == 0, mx.isinf(x)), 0, x)


def nan_where(condition: mx.array, dtype: mx.Dtype) -> mx.array:
    """NaN or 0. Computed, because `mx.compile` pastes constants into GPU source."""
    return 0 / (~condition).astype(dtype)


def exp(x: mx.array) -> mx.array:
    # MLX 0.32.2 takes a float64 exp in float32.
    return mx.power(math.e, x) if x.dtype == mx.float64 else mx.exp(x)


def logaddexp(a: mx.array, b: mx.array | float) -> mx.array:
    on_cpu = mx.default_device() == mx.cpu
    if on_cpu and a.dtype != mx.float64:
        return mx.logaddexp(a, b)
    high, low = mx.where(a > b, a, b), mx.where(a > b, b, a)
    ratio = exp(mx.where(low == -mx.inf, low, low - high))
    return high + (mx.log1p(ratio) if on_cpu else log1p(ratio))


def log1p(x: mx.array) -> mx.array:
    """A kernel that Metal compiles at run time gets the fast log, which loses a small `x`."""
    guess = mx.log1p(x)
    return guess + (x - mx.expm1(guess)) / (1 + x)  # one step of Newton's method


def to_numpy(x: mx.array) -> np.ndarray:
    """In float64, by way of float32."""
    x = x.astype(mx.float32)
    mx.eval(x)  # MLX 0.32.2 aborts on an error in an evaluation that NumPy starts
    return np.array(x, np.float64)


@functools.lru_cache(maxsize=1024)
def constant(values: tuple[float, ...], dtype: mx.Dtype) -> mx.array:
    """A small array that is not uploaded again on every call. Never assign to it."""
    return mx.array(values, dtype)
