"""Python's variables bind late, and assigning to an array changes what its object means."""

import copy
import types
from collections.abc import Callable
from typing import Any

import mlx.core as mx


def handle(x: Any) -> Any:
    """For an array, an object of our own that later assignments do not reach."""
    return copy.copy(x) if isinstance(x, mx.array) else x


def rebound(fn: Any, convert: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
    """A Python function like `fn`, whose closure holds `convert` of what `fn`'s holds now."""
    # Not isinstance: what mx.compile returns passes for the function inside it.
    if type(fn) is not types.FunctionType or not fn.__closure__:
        return fn
    if id(fn) not in memo:
        cells = tuple(types.CellType() for _ in fn.__closure__)
        new = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, cells)
        new.__kwdefaults__, memo[id(fn)] = fn.__kwdefaults__, new
        for cell, old in zip(cells, fn.__closure__, strict=True):
            if old != types.CellType():  # not yet assigned
                cell.cell_contents = convert(old.cell_contents)
    return memo[id(fn)]


def frozen(fn: Any, memo: dict[int, Any] | None = None) -> Any:
    """`fn` with the variables that it has captured, as they are now."""
    known = {} if memo is None else memo
    return rebound(fn, lambda x: frozen(handle(x), known), known)
