"""Listening in on the layers that could be a model's head, for one call and one thread."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import modules
from ..closures import handle

Path = tuple[str | int, ...]
# Is given a layer's path, the layer, its input and its own method. Returns what the model gets.
Listener = Callable[[Path, nn.Module, mx.array, Callable[..., mx.array]], mx.array]

_listening: ContextVar[tuple[dict[int, Path], Listener] | None] = ContextVar("spy", default=None)
_lock, _listeners = threading.Lock(), Counter[int]()


def layers(node: Any, path: Path = ()) -> Iterator[tuple[Path, nn.Module]]:
    """The outermost modules that `Logits` takes as a head."""
    if modules.is_supported(node):
        yield path, node
    elif isinstance(node, (dict, list, tuple)):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if not isinstance(child, mx.array):
                yield from layers(child, (*path, key))


def layer_at(node: Any, path: Path) -> nn.Module | None:
    try:
        layer = functools.reduce(lambda parent, key: parent[key], path, node)
    except (LookupError, TypeError):
        return None
    return layer if modules.is_supported(layer) else None


@contextmanager
def listening(watched: dict[Path, nn.Module], listener: Listener) -> Iterator[None]:
    """Within the block, this thread's calls of these layers go to `listener`.

    A layer has a subclass for as long as any thread listens. Other threads' calls pass through.
    """
    unique = {id(layer): layer for layer in watched.values()}
    with _lock:
        for key, layer in unique.items():
            _listeners[key] += 1
            object.__setattr__(layer, "__class__", _spy(own_class(layer)))
    token = _listening.set(({id(layer): path for path, layer in watched.items()}, listener))
    try:
        yield
    finally:
        _listening.reset(token)
        with _lock:
            for key, layer in unique.items():
                _listeners[key] -= 1
                if not _listeners[key]:
                    del _listeners[key]
                    object.__setattr__(layer, "__class__", own_class(layer))


def own_class(layer: nn.Module) -> Any:
    return vars(type(layer)).get("_own_class", type(layer))


@functools.cache
def _spy(cls: Any) -> type:
    name = modules.method_name(cls.__new__(cls))

    def method(self: nn.Module, x: mx.array) -> Any:
        paths, listener = _listening.get() or ({}, None)
        if listener is None or id(self) not in paths:
            return getattr(cls, name)(self, x)
        return listener(paths[id(self)], self, x, getattr(cls, name))

    method.watched = getattr(cls, name)  # type: ignore[attr-defined]
    return type(cls.__name__, (cls,), {name: method, "_own_class": cls})


def snapshot(layer: nn.Module) -> nn.Module:
    """The layer as it is now, whatever the model assigns to it or to its arrays later."""
    new: Any = dict.__new__(own_class(layer))
    vars(new).update(vars(layer))
    for name, x in layer.items():
        is_inner = name in ("linear", "embedding") and modules.is_adapter(layer)
        new[name] = snapshot(x) if is_inner else handle(x)
    return new
