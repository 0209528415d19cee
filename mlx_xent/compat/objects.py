"""What we know of MLX's Python objects. tests/package/test_objects.py fails if that changes.

Python's variables bind late, and assigning to an array changes what its object means.
"""

import copy
import gc
import math
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx

from .autodiff import with_vjp

T = TypeVar("T")

# The operators that change an array under all its names, each with its pure form.
IN_PLACE = {
    name: f"__{name[3:]}"
    for name in dir(mx.array)
    if name.startswith("__i") and hasattr(mx.array, f"__{name[3:]}")
}
# That of what mx.compile and the other transforms return.
TRANSFORMED: Any = type(mx.compile(lambda: None))

_copy, _set = mx.array.__copy__, mx.array.__setitem__
_UNCHANGING = (int, float, str, type(None), mx.Dtype)


def handle(x: Any) -> Any:
    """For an array, a plain one of our own that later assignments do not reach."""
    return _copy(x) if isinstance(x, mx.array) else x


def overwrite(target: mx.array, x: mx.array) -> None:
    """Make `target` the very array `x`, which has its shape and dtype. That adds no op."""
    _set(target, (), x)


class Subclass(mx.array):
    """An array with more to it in Python. MLX, deepcopy and pickle see the plain array."""

    def __init__(self, x: mx.array) -> None:
        super().__init__(x)  # which is a copy, if it is ever evaluated
        overwrite(self, x)

    def __reduce_ex__(self, _: Any) -> Any:
        return copy.copy, (handle(self),)


def until_evaluated(x: mx.array, value: T) -> tuple[mx.array, "weakref.ref[T]"]:
    """`x`, and a reference to `value` that only its graph keeps alive."""
    return with_vjp(lambda x: x, lambda _, grad, __, kept=value: grad)(x), weakref.ref(value)


def random_key() -> object:
    """An object that every draw on this thread replaces."""
    return mx.random.state[0]  # type: ignore[index]


def pure_function(transformed: Any) -> Callable[..., Any] | None:
    """The function in what `mx.compile` returned, if it knows only its arguments and `mx`.

    Anything else may have changed since it was traced, or may draw.
    """
    # No other transform holds two Nones before its function.
    *_, inputs, outputs, fn = 0, 0, *gc.get_referents(transformed)
    if inputs is not None or outputs is not None or type(fn) is not types.FunctionType:
        return None
    code, defaults = fn.__code__, [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    known = [fn.__globals__.get(name, mx) for name in code.co_names] + [*_cells(fn).values()]
    if "random" in code.co_names or any(isinstance(x, types.CodeType) for x in code.co_consts):
        return None
    is_pure = all(x is mx or x is math for x in known)
    return fn if is_pure and all(isinstance(x, _UNCHANGING) for x in defaults) else None


def frozen(fn: Any, memo: dict[int, Any] | None = None) -> Any:
    """`fn` with the variables that it has captured, as they are now."""
    # Not isinstance: what mx.compile returns passes for the function inside it.
    if type(fn) is not types.FunctionType or not fn.__closure__:
        return fn
    memo = {} if memo is None else memo
    if id(fn) not in memo:
        cells = tuple(types.CellType() for _ in fn.__closure__)
        new = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, cells)
        new.__kwdefaults__, memo[id(fn)] = fn.__kwdefaults__, new
        for i, x in _cells(fn).items():
            cells[i].cell_contents = frozen(copy.copy(x) if isinstance(x, mx.array) else x, memo)
    return memo[id(fn)]


def _cells(fn: types.FunctionType) -> dict[int, Any]:
    """The captured variables that have been assigned."""
    cells = enumerate(fn.__closure__ or ())
    return {i: cell.cell_contents for i, cell in cells if cell != types.CellType()}
