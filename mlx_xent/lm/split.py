"""Splitting one call of a model into hidden states, head, scale and cap.

Arrays are lazy, so the model is called as usual: its logits are never evaluated.
"""

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import arguments, modules
from ..closures import handle
from ..logits import Logits
from . import spy
from .tail import Output, Unsure
from .twin import Twin, logits_of


class Call(NamedTuple):
    """One call of a layer that could be the head."""

    path: spy.Path
    number: int  # among that layer's calls
    layer: nn.Module
    snapshot: nn.Module  # the layer as it was, with the dropout that it drew
    x: mx.array
    dtype: mx.Dtype  # of its output


class Hints(NamedTuple):
    """What the last call of a model showed. They save time, and never decide a result."""

    paths: list[spy.Path]  # where its head may be
    needs_twin: bool
    failures: int = 0  # in a row; after two, a twin is not worth its time


_NO_HEAD = (
    "they do not come from a linear or embedding layer that it knows, "
    "or that layer's method was overridden or replaced"
)
_hints: dict[tuple[int, bool], Hints | None] = {}  # by model and mode
_warned: set[type] = set()


def logits(model: nn.Module, /, *args: Any, **kwargs: Any) -> Logits:
    """`model(*args, **kwargs)`, or its `.logits`, as a `Logits`.

    The model and its arguments see exactly one call. If its result is not known to be a head's
    output, scaled and capped, the `Logits` holds it stored, and a warning says why, once.

    Example:
        >>> loss = cross_entropy(lm.logits(model, tokens[:, :-1], cache=cache), tokens[:, 1:])
    """
    if not isinstance(model, nn.Module):
        arguments.reject("model", f"is a {type(model).__name__}", "an nn.Module")
    key = id(model), getattr(model, "_training", True)  # some models skip Module.__init__
    hints = _hints.get(key)
    watched: Any = {path: spy.layer_at(model, path) for path in hints.paths} if hints else {}
    if not hints or None in watched.values():
        hints, watched = None, dict(spy.layers(model))
    twin = Twin(model, args, kwargs) if not hints or hints.needs_twin else None

    counts, last_calls = Counter[spy.Path](), dict[tuple[int, ...], Call]()

    def record(
        path: spy.Path, layer: nn.Module, x: mx.array, forward: Callable[..., Any]
    ) -> Output:
        snapshot = spy.snapshot(layer)
        if modules.is_adapter(layer):
            dropped = handle(y) if (y := layer.dropout(x)) is not x else None
            snapshot.dropout = lambda x: x if dropped is None else dropped
        y = forward(snapshot, x)
        counts[path] += 1
        last_calls[y.shape] = Call(path, counts[path], layer, snapshot, handle(x), y.dtype)
        return Output.of(y, last_calls[y.shape])

    with spy.listening(watched, record):
        result = logits_of(model(*args, **kwargs))

    source = result.source if isinstance(result, Output) else None
    call = source or last_calls.get(result.shape)
    if key not in _hints:
        weakref.finalize(model, _hints.pop, key, None)
    paths = [path for path in watched if not counts[path] or (call and path == call.path)]
    try:
        if call is None:
            raise Unsure(_NO_HEAD)
        if isinstance(result, Output) and source:
            tail = result.tail
        elif twin:
            tail = twin.tail(call.path, call.number, call.dtype, result)
        else:
            raise Unsure("it ends differently than in its last call")
    except Unsure as reason:
        failures = (hints.failures if hints else 0) + bool(twin)
        _hints[key] = Hints(paths, failures < 2, failures) if call else None
        if type(model) not in _warned:
            _warned.add(type(model))
            message = f"mlx_xent is storing the full logits of {type(model).__module__}: {reason}."
            message += _where(model, call.path) if call else ""
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Logits(result, None)
    _hints[key] = Hints(paths, needs_twin=source is None)
    found = Logits(call.x, call.snapshot, scale=tail.scale, softcap=tail.softcap)
    return found._with(dtype=result.dtype, _given=found._given | {"head": call.layer})


def _where(model: Any, path: spy.Path) -> str:
    """Names what holds the layer, since that may be a wrapper that we do not know."""
    if not path or spy.layer_at(model, path) is None:
        return ""
    holder = type(functools.reduce(lambda node, key: node[key], path[:-1], model)).__name__
    return f" The layer taken for its head is {'.'.join(map(str, path))}, in a {holder}."
