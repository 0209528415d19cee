"""Finds what a run of a compiled function has changed in Python, beside its `inputs` and `outputs`.

A step may count its calls, split a key that it has captured, or draw from a generator of its own.
Stock MLX runs it once and freezes those values. Our further traces have to freeze the same ones,
and leave no mark. So we note what the function can reach, and put back what its run has changed.
"""

import collections
import functools
import gc
import operator
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..compat.arrays import overwrite, plain_array
from ..compat.functions import TRANSFORMED_TYPE
from ..compat.graph_walk import is_same_node

# The search goes outwards from the function, and so ends before it has gone through a data set.
_MAX_OBJECTS = 20_000
_MAX_ITEMS = 4096

# Their modules and classes are not searched. A user's function may still be in one's closure.
_LIBRARIES = {*sys.stdlib_module_names, "mlx", "mlx_xent", "numpy"} - {"__main__"}
_CONSTANTS = (int, float, complex, str, bytes, type(None), mx.Dtype)
_UNSET = object()


def _are_same_objects(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class _Place(NamedTuple):
    """Something that can change. `write` is None if it cannot be put back, as an iterator."""

    read: Callable[[], Any]
    write: Callable[[Any], None] | None
    is_same: Callable[[Any, Any], bool] = _are_same_objects


class Changes(NamedTuple):
    """Each place that has changed, with its values before and after."""

    places: list[tuple[_Place, Any, Any]]

    def can_be_undone(self) -> bool:
        """If there are other threads, a change may be theirs, and must not be touched."""
        is_alone = threading.active_count() == 1
        return all(is_alone and place.write is not None for place, _, _ in self.places)

    def undo(self) -> None:
        for place, before, _ in self.places:
            assert place.write is not None
            place.write(before)

    def redo(self) -> None:
        for place, _, after in self.places:
            assert place.write is not None
            place.write(after)


def watch(function: Any, state: Any) -> Callable[[], Changes]:
    """Return a function that tells what has changed from now on, among what `function` can reach.

    The containers and arrays of `state` are left out, since `mx.compile` changes those itself.
    """
    watched = [(place, place.read()) for place in _places(function, _ids_in(state))]

    def changes() -> Changes:
        now = [(place, before, place.read()) for place, before in watched]
        return Changes([(p, old, new) for p, old, new in now if not p.is_same(old, new)])

    return changes


def _ids_in(tree: Any) -> set[int]:
    parts = _items(tree) if isinstance(tree, dict | list | tuple) else []
    is_part_of_state = isinstance(tree, dict | list | tuple | mx.array) or tree is mx.random.state
    return {id(tree)}.union(*map(_ids_in, parts)) if is_part_of_state else set()


def _places(function: Any, ignored: set[int]) -> Iterator[_Place]:
    found = {id(function): function}  # It keeps them alive, so that no id is used twice.
    waiting = collections.deque([function])
    while waiting:
        x = waiting.popleft()
        places, neighbours = _look_inside(x)
        if id(x) not in ignored:
            yield from places
        for neighbour in neighbours:
            is_new = not isinstance(neighbour, _CONSTANTS) and id(neighbour) not in found
            if is_new and len(found) < _MAX_OBJECTS:
                found[id(neighbour)] = neighbour
                waiting.append(neighbour)


def _look_inside(x: Any) -> tuple[list[_Place], list[Any]]:
    """Return the places of `x` itself, and the objects that it leads to."""
    kind = type(x)  # `isinstance` would ask a proxy for its `__class__`, which runs its code.
    if kind is FunctionType:
        variables = _global_variables(x)
        values = [value for variable in variables for value in variable.read()]
        return variables, [x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__, *values]
    if kind is CellType:
        return [_Place(functools.partial(gc.get_referents, x), _cell_writer(x))], gc.get_referents(
            x
        )
    if issubclass(kind, type):
        return _inside_class(x)
    if issubclass(kind, ModuleType):
        return [], []
    if issubclass(kind, MethodType | functools.partial | TRANSFORMED_TYPE):
        return [], gc.get_referents(x)
    place = _place_of_value(x)
    places = [] if place is None else [place]
    is_container = issubclass(kind, dict | list | tuple | collections.deque)
    items = _items(x) if is_container and len(x) <= _MAX_ITEMS else []
    attributes = _attributes(x)
    if _package(kind.__module__) == "mlx_xent":  # Our own records are to change in every trace.
        return places, [value for value in attributes.values() if _leads_to_a_user(value)]
    if _package(kind.__module__) in ("logging", "threading", "queue"):
        return [], []
    return places, [*items, attributes or None, kind]


def _place_of_value(x: Any) -> _Place | None:
    kind = type(x)
    if kind is mx.array:
        return _Place(lambda: plain_array(x), lambda saved: overwrite(x, saved), is_same_node)
    if issubclass(kind, np.ndarray) and x.size <= _MAX_ITEMS and x.flags.writeable:
        return _Place(x.copy, functools.partial(np.copyto, x), _have_same_bytes)
    if issubclass(kind, np.random.Generator):
        read = functools.partial(getattr, x.bit_generator, "state")
        return _Place(read, functools.partial(setattr, x.bit_generator, "state"), _have_same_bytes)
    if issubclass(kind, np.random.RandomState):
        return _Place(x.get_state, x.set_state, _have_same_bytes)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Place(x.getstate, x.setstate, operator.eq)
    if issubclass(kind, dict | list | set | collections.deque) and len(x) <= _MAX_ITEMS:
        return _place_of_container(x)
    if issubclass(kind, Iterator) and _package(kind.__module__) in ("builtins", "itertools"):
        return _Place(functools.partial(_progress, x), None, operator.eq)
    return None


def _place_of_container(x: Any) -> _Place:
    """It goes past the methods of a subclass, such as `nn.Module`, which may mean other things."""
    bases = collections.OrderedDict, dict, list, set, collections.deque
    base: Any = next(each for each in bases if isinstance(x, each))
    is_dict = isinstance(x, dict)

    def read() -> list[Any]:
        return [*base.keys(x), *base.values(x)] if is_dict else list(base.__iter__(x))

    def write(saved: list[Any]) -> None:
        base.clear(x)
        if is_dict:
            half = len(saved) // 2
            for key, value in zip(saved[:half], saved[half:], strict=True):
                base.__setitem__(x, key, value)
        else:
            getattr(base, "update" if base is set else "extend")(x, saved)

    return _Place(read, write)


def _inside_class(cls: type) -> tuple[list[_Place], list[Any]]:
    if _package(cls.__module__) in _LIBRARIES:
        return [], []
    members = vars(cls)
    numbers = [name for name, x in members.items() if type(x) in (int, float)]
    places = [_variable(members, name, functools.partial(setattr, cls, name)) for name in numbers]
    return places, [*members.values(), *cls.__bases__]


def _global_variables(function: FunctionType) -> list[_Place]:
    """Return the globals that its code names, and the attributes that it names of any module."""
    if _package(function.__globals__.get("__name__")) in _LIBRARIES:
        return []
    names = _names_in(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    modules = [
        x for x in values if type(x) is ModuleType and _package(x.__name__) not in _LIBRARIES
    ]
    return [
        _variable(namespace, name, functools.partial(namespace.__setitem__, name))
        for namespace in (function.__globals__, *map(vars, modules))
        for name in names & namespace.keys()
    ]


def _variable(namespace: Any, name: str, assign: Callable[[Any], None]) -> _Place:
    return _Place(lambda: [namespace.get(name, _UNSET)], lambda saved: assign(saved[0]))


def _cell_writer(cell: CellType) -> Callable[[list[Any]], None]:
    def write(saved: list[Any]) -> None:
        if saved:
            cell.cell_contents = saved[0]
        else:
            del cell.cell_contents

    return write


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    return set(code.co_names).union(*inner)


def _attributes(x: Any) -> dict[str, Any]:
    """It goes past `__getattr__`, which an object of the user's may have given any meaning."""
    try:
        attributes = object.__getattribute__(x, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _items(x: Any) -> list[Any]:
    return list(dict.values(x) if isinstance(x, dict) else x)


def _leads_to_a_user(x: Any) -> bool:
    """Whether an attribute of one of our objects may be the function that it wraps."""
    return callable(x) and not isinstance(x, type)


def _progress(iterator: Any) -> Any:
    """Return what differs after a step: a count's text, a list's rest, or a generator's locals."""
    # This comes first, since asking for a generator's frame adds one to its referents.
    line = getattr(getattr(iterator, "gi_frame", None), "f_lasti", None)
    referents = [id(x) for x in gc.get_referents(iterator)]
    return repr(iterator), operator.length_hint(iterator), referents, line


def _have_same_bytes(a: Any, b: Any) -> bool:
    return pickle.dumps(a) == pickle.dumps(b)


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]
