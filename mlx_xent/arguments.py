"""Checks on arguments. Each names the argument, what it got and what it needs."""

import math
import numbers
from typing import Any, NoReturn

import mlx.core as mx

LARGEST = 2.0**100  # for an option; the kernels hold it and its inverse in float32


def reject(name: str, got: str, needs: str) -> NoReturn:
    raise ValueError(f"{name} {got}; it needs to be {needs}.")


def array(name: str, x: Any, shape: tuple[int, ...] | None = None, why: str = "") -> mx.array:
    if not isinstance(x, mx.array):
        reject(name, f"is a {type(x).__name__}", "an mx.array")
    if x.dtype == mx.complex64:
        reject(name, f"has dtype {x.dtype}", "real")
    if shape is not None and x.shape != shape:
        reject(name, f"has shape {x.shape}", f"{shape}, {why}")
    return x


def float_array(name: str, x: Any) -> mx.array:
    """A floating-point array with at least one axis."""
    if not mx.issubdtype(array(name, x).dtype, mx.floating):
        reject(name, f"has dtype {x.dtype}", "floating point")
    if x.ndim == 0:
        reject(name, "has shape ()", "an array with at least one axis")
    return x


def integer(name: str, x: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """An integer in `[low, high]`."""
    if isinstance(x, bool) or not isinstance(x, numbers.Integral):
        reject(name, f"is {x!r}", "an integer")
    if not low <= int(x) <= high:
        reject(name, f"is {x}", f"at least {low}" if high == math.inf else f"in [{low}, {high}]")
    return int(x)


def axis(value: Any, ndim: int) -> int:
    return integer("axis", value, -ndim, ndim - 1) % ndim


def number(name: str, x: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number in `[low, high)`."""
    if isinstance(x, bool) or not isinstance(x, numbers.Real) or not math.isfinite(x):
        reject(name, f"is {x!r}", "a finite Python number")
    if not low <= float(x) < high:
        reject(name, f"is {x}", f"in [{low:g}, {high:g})")
    return float(x)


def positive(name: str, x: Any, needs: str = "positive") -> float:
    if number(name, x) <= 0:
        reject(name, f"is {x}", needs)
    return number(name, x, 1 / LARGEST, LARGEST)


def softcap(x: Any) -> float | None:
    return None if x is None else positive("softcap", x, "positive, or None for no cap")


def sparse_gradient(x: Any) -> float | None:
    if x is not None and not 0 < number("sparse_gradient", x) <= 1:
        reject("sparse_gradient", f"is {x}", "a share of the classes in (0, 1], or None")
    return None if x is None else float(x)


def choice(name: str, x: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(x, str) or x not in choices:
        reject(name, f"is {x!r}", "one of " + ", ".join(map(repr, choices)))
    return x


def group(value: Any) -> mx.distributed.Group | None:
    """The group, or None if there is nobody to talk to."""
    if value is not None and not isinstance(value, mx.distributed.Group):
        reject("group", f"is a {type(value).__name__}", "an mx.distributed.Group")
    return value if value is not None and value.size() > 1 else None
