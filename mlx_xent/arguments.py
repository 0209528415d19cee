"""Checks on the arguments of public functions.

Each check is named for what it accepts, and returns the value that the caller should go on with.
Otherwise it raises a ValueError that names the argument, what it got and what it needs:

    label_smoothing is 2; it needs to be in [0, 1).
"""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NoReturn

import mlx.core as mx

# This bounds the magnitude of an option, since the kernels hold it and its inverse in float32.
LARGEST = 2.0**100


def reject(name: str, got: str, needs: str) -> NoReturn:
    """Raise the ValueError for the argument `name`. `got` starts with a verb, as "is 2" does."""
    raise ValueError(f"{name} {got}; it needs to be {needs}.")


def array(name: str, value: Any, shape: tuple[int, ...] | None = None, why: str = "") -> mx.array:
    """Check for a real array, and for `shape` if there is one. `why` explains that shape."""
    if not isinstance(value, mx.array):
        reject(name, f"is a {type(value).__name__}", "an mx.array")
    if value.dtype == mx.complex64:
        reject(name, f"has dtype {value.dtype}", "real")
    if shape is not None and value.shape != shape:
        reject(name, f"has shape {value.shape}", f"{shape}, {why}")
    return value


def float_array(name: str, value: Any) -> mx.array:
    """Check for a floating-point array with at least one axis."""
    array(name, value)
    if not mx.issubdtype(value.dtype, mx.floating):
        reject(name, f"has dtype {value.dtype}", "floating point")
    if value.ndim == 0:
        reject(name, "has shape ()", "an array with at least one axis")
    return value


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Check for an integer in `[low, high]`. A bool does not count as one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        reject(name, f"is {value!r}", "an integer")
    if not low <= int(value) <= high:
        needs = f"at least {low}" if high == math.inf else f"in [{low}, {high}]"
        reject(name, f"is {value}", needs)
    return int(value)


def widths(name: str, value: Any) -> set[int]:
    """Check for a positive integer, or several."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes | mx.array)
    is_several = is_several and getattr(value, "ndim", 1) > 0
    return {integer(name, each, 1) for each in (value if is_several else [value])}


def axis(value: Any, ndim: int) -> int:
    """Check for an axis of an array with `ndim` axes, and return it counted from the front."""
    return integer("axis", value, -ndim, ndim - 1) % ndim


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Check for a finite number in `[low, high)`. A bool does not count as one."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not math.isfinite(value):
        reject(name, f"is {value!r}", "a finite Python number")
    if not low <= float(value) < high:
        reject(name, f"is {value}", f"in [{low:g}, {high:g})")
    return float(value)


def positive(name: str, value: Any, needs: str = "positive") -> float:
    """Check for a positive number that float32 can hold, and whose inverse it can hold."""
    if number(name, value) <= 0:
        reject(name, f"is {value}", needs)
    return number(name, value, 1 / LARGEST, LARGEST)


def softcap(value: Any) -> float | None:
    """Check for a positive cap on the logits, or None."""
    if value is None:
        return None
    return positive("softcap", value, "positive, or None for no cap")


def sparse_gradient(value: Any) -> float | None:
    """Check for a share of the classes in `(0, 1]`, or None."""
    if value is None:
        return None
    share = number("sparse_gradient", value)
    if not 0 < share <= 1:
        reject("sparse_gradient", f"is {value}", "a share of the classes in (0, 1], or None")
    return share


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Check for one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        reject(name, f"is {value!r}", "one of " + ", ".join(map(repr, choices)))
    return value


def group(value: Any) -> mx.distributed.Group | None:
    """Check for a group or None. A group of one rank becomes None, as it needs no collectives."""
    if value is None:
        return None
    if not isinstance(value, mx.distributed.Group):
        reject("group", f"is a {type(value).__name__}", "an mx.distributed.Group")
    return value if value.size() > 1 else None
