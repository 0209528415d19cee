"""The one table of hooks, and putting it in place for as long as any thread needs it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..compat.arithmetic import is_float
from ..compat.objects import TRANSFORMED, handle, pure_function
from ..heads import modules
from ..heads.modules import ORIGINALS
from ..logits import array, ops
from ..logits.array import Logits
from .candidates import Candidate, Seen, Trace, followed, forget

Function = Callable[..., Any]

_FUNCTIONS = [name for name in ops.RULES if name in vars(mx)]


class Call(NamedTuple):
    """One of a model, in which a head is looked for."""

    is_training: bool
    narrowest: int  # a layer with fewer outputs is passed over
    seen: Seen


_watching: ContextVar[Call | None] = ContextVar("watching", default=None)
_lock, _users, _hooked = threading.Lock(), set[int](), list[tuple[Any, str]]()


def watch(run: Callable[[], Any], finish: Function, call: Call) -> Any:
    """`finish(run())`. During `run`, each layer that could be a head gives a `Candidate`."""
    outer = _watching.get()

    def leave() -> None:
        _watching.set(outer)
        _set_hooks(id(call), wanted=False)
        forget(call.seen)

    try:
        try:
            _set_hooks(id(call), wanted=True)
            _watching.set(call)
            result = run()
            _watching.set(None)
            return finish(result)
        finally:
            leave()
    finally:
        leave()  # again, since Ctrl-C may have come in the middle


def _set_hooks(user: int, wanted: bool) -> None:
    """A name that somebody else has replaced in the meantime is left to them."""
    with _lock:
        _users.add(user) if wanted else _users.discard(user)
        for owner, name, make in _table() if wanted else ():
            if (current := vars(owner)[name]) not in ORIGINALS:
                _hooked.append((owner, name))
                setattr(owner, name, _hook(make, name, current))
        for owner, name in () if _users else _hooked:
            if (current := vars(owner)[name]) in ORIGINALS:
                setattr(owner, name, ORIGINALS[current])
        _hooked[:] = _hooked if _users else []


def _table() -> Iterator[tuple[Any, str, Function]]:
    yield from ((cls, name, _layer) for cls, name in modules.methods())
    yield from ((mx, name, _function) for name in _FUNCTIONS)
    yield mx, "matmul", _matmul
    yield mx.array, "__matmul__", _matmul
    yield TRANSFORMED, "__call__", _compiled


@functools.cache
def _hook(make: Function, name: str, original: Function) -> Function:
    hook = functools.wraps(original)(make(name, original))
    ORIGINALS[hook] = original
    return hook


def _layer(name: str, original: Function) -> Function:
    def hook(layer: nn.Module, *args: Any, **options: Any) -> Any:
        if not (call := _watching.get()) or modules.width(layer) < call.narrowest:
            return original(layer, *args, **options)
        is_head = len(args) == 1 and not options and isinstance(args[0], mx.array)
        if not is_head or modules.method_name(layer) != name or not modules.is_supported(layer):
            return original(layer, *args, **options)
        hidden, snapshot = handle(args[0]), modules.snapshot(layer)
        if modules.is_adapter(layer):  # the array and the recipe share one draw
            dropped = None if (x := layer.dropout(hidden)) is hidden else x
            snapshot.dropout = lambda x: x if dropped is None else dropped
        inside = _watching.set(None)
        try:
            y = original(snapshot, hidden)
        finally:
            _watching.reset(inside)
        if not is_float(hidden):
            return y
        return Candidate(y, Trace(Logits.of_call, (layer, snapshot, hidden), {}, call.seen))

    return hook


def _matmul(_: str, original: Function) -> Function:
    def hook(a: Any, b: Any, /, **options: Any) -> Any:
        y, call = original(a, b, **options), _watching.get()
        if not call or not isinstance(b, mx.array) or b.ndim != 2 or b.shape[1] < call.narrowest:
            return y
        if options or not (is_float(a) and is_float(b)):
            return y
        precompute = {"precompute": "hidden" if call.is_training else None}
        return Candidate(y, Trace(_of_matmul, (handle(a), handle(b)), precompute, call.seen))

    return hook


def _of_matmul(hidden: mx.array, matrix: mx.array, **options: Any) -> Logits:
    return Logits(hidden, matrix.T, **options)


def _function(name: str, original: Function) -> Function:
    def hook(*args: Any, **options: Any) -> Any:
        for x in args:
            if isinstance(x, Candidate) and x.trace:
                return followed(hook, original(*args, **options), args, options)
            if isinstance(x, Logits):
                return array.apply(name, original, *args, **options)
        return original(*args, **options)

    return hook


def _compiled(_: str, original: Function) -> Function:
    """It stays compiled. The function inside it is run only if its result is returned."""

    def hook(transformed: Any, /, *args: Any, **options: Any) -> Any:
        y = original(transformed, *args, **options)
        if Candidate in map(type, args) and (fn := pure_function(transformed)):
            return followed(fn, y, args, options)
        return y

    return hook
