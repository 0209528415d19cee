"""What we know of the Python object around an MLX array.

An `mx.array` object points to a node of MLX's graph. An in-place operator or an assignment to a
slice points the object to a new node, so every name of that object sees the edit.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import mlx.core as mx

from .autodiff import with_vjp

T = TypeVar("T")

# This maps each in-place operator, such as `__iadd__`, to its pure form.
IN_PLACE_OPERATORS = {
    name: f"__{name[3:]}"
    for name in dir(mx.array)
    if name.startswith("__i") and hasattr(mx.array, f"__{name[3:]}")
}

# Subclasses override these two methods.
_copy = mx.array.__copy__
_set_item = mx.array.__setitem__


def plain_array(x: Any) -> Any:
    """Return a new `mx.array` object for the same node, which later edits of `x` do not reach.

    It costs nothing, and drops any subclass. What is not an array comes back as it is.
    """
    return _copy(x) if isinstance(x, mx.array) else x


def overwrite(target: mx.array, x: mx.array) -> None:
    """Point `target` to the node of `x`, which has its shape and dtype.

    A subclass has to stand for a node that exists already, but MLX's constructor adds a copy to
    the graph. An assignment to the empty index only swaps the pointer.
    See `test_overwriting_an_array_adds_no_op`.
    """
    _set_item(target, (), x)


class ArraySubclass(mx.array):
    """The base of arrays that know more in Python. MLX, deepcopy and pickle see a plain array."""

    def __init__(self, x: mx.array) -> None:
        super().__init__(x)
        overwrite(self, x)

    def __reduce_ex__(self, _: Any) -> Any:
        return copy.copy, (plain_array(self),)


class LiveArrays(threading.local):
    """A set of this thread's array objects that keeps none alive. Arrays have no hash."""

    def __init__(self) -> None:
        self._by_id: dict[int, weakref.ref[Any]] = {}

    def add(self, x: mx.array) -> None:
        # The callback is not Python code, in which a Ctrl-C would be lost.
        self._by_id[id(x)] = weakref.ref(x, functools.partial(self._by_id.pop, id(x)))

    def discard(self, x: mx.array) -> None:
        self._by_id.pop(id(x), None)

    def __contains__(self, x: mx.array) -> bool:
        return id(x) in self._by_id

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def __iter__(self) -> Iterator[Any]:
        arrays = [reference() for reference in self._by_id.copy().values()]
        return (x for x in arrays if x is not None)


def keep_until_evaluated(
    x: mx.array, value: T, on_gradient: Callable[[T], None] = lambda _: None
) -> tuple[mx.array, "weakref.ref[T]"]:
    """Return `x` behind a node that keeps `value` alive, and a weak reference to `value`.

    An array has to let go of its hidden states once it is evaluated, and MLX has no callback for
    that. But it then drops the array's graph, and with it the closure of a custom vjp that holds
    `value`. The same happens when the last array that uses the node is deleted.
    See `test_an_array_keeps_a_value_until_it_is_evaluated_or_unused`.
    """

    def vjp(_: mx.array, cotangent: mx.array, __: mx.array) -> mx.array:
        on_gradient(value)
        return cotangent

    return with_vjp(lambda x: x, vjp)(x), weakref.ref(value)
