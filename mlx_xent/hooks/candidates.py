"""Outputs of layers that may turn out to be a model's logits.

Which layer is the head shows only when the model returns. So each one's output notes what is done
to it, which is cheap, and only those that come back are made again as a `Logits`.
"""

import copy
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .. import arguments
from ..compat.objects import IN_PLACE, Subclass, handle, is_evaluated
from ..heads import modules
from ..logits.array import METHODS, Logits, has_head, is_like
from ..logits.recipe import MAX_STEPS

Seen = list["weakref.ref[Candidate]"]  # those of one call of a model


@dataclass(eq=False, slots=True)
class Trace:
    """`fn(*args, **options)`, where an argument may be another trace."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]
    seen: Seen
    root: mx.array  # the layer's output
    depth: int = 0

    def replay(self, known: dict["Trace", Any]) -> Any:
        if self not in known:
            args = [x.replay(known) if isinstance(x, Trace) else x for x in self.args]
            known[self] = self.fn(*args, **self.options)
        return known[self]


class Candidate(Subclass):
    trace: Trace | None = None

    def __init__(self, x: mx.array, trace: Trace) -> None:
        super().__init__(x)
        self.trace = trace
        trace.seen.append(weakref.ref(self))

    def made_again(self, known: dict[Trace, Any]) -> mx.array:
        """As a `Logits`, unless the model has evaluated it and so may have written to it."""
        if self.trace is None or is_evaluated(self.trace.root):
            return handle(self)
        again = self.trace.replay(known)
        return again if has_head(again) and is_like(again, self) else handle(self)


class Call:
    """One of a model, in which every layer with at least `narrowest` outputs gives a candidate."""

    def __init__(self, is_training: bool, narrowest: int, options: dict[str, Any]) -> None:
        self.widths, self.seen = range(narrowest, sys.maxsize), Seen()
        self.precompute, self.options = "hidden" if is_training else None, options
        self.shard_width: int | None = None  # of the last layer, if that is split over ranks

    def of_layer(self, y: mx.array, hidden: mx.array, layer: Any, snapshot: Any) -> mx.array:
        is_shard = arguments.group(modules.own_group(snapshot)) is not None
        self.shard_width = y.shape[-1] if is_shard else None
        args = y, layer, snapshot, hidden
        return Candidate(y, Trace(Logits.of_call, args, self.options, self.seen, y))

    def of_matmul(self, y: mx.array, hidden: mx.array, matrix: mx.array) -> mx.array:
        options = self.options | {"precompute": self.precompute}
        return Candidate(y, Trace(_of_matmul, (hidden, matrix), options, self.seen, y))

    def forget(self) -> None:
        for reference in self.seen:
            if (candidate := reference()) is not None:
                candidate.trace = None


def _of_matmul(hidden: mx.array, matrix: mx.array, **options: Any) -> Logits:
    return Logits(hidden, matrix.T, **options)


def followed(fn: Callable[..., Any], real: Any, args: tuple[Any, ...], options: Any) -> Any:
    """`real`, which is what `fn` gives, as a candidate if one of `args` made it."""
    if isinstance(real, list):  # of a split
        parts = (lambda *xs, i=i, **kw: fn(*xs, **kw)[i] for i in range(len(real)))
        return [followed(part, x, args, options) for part, x in zip(parts, real, strict=True)]
    trace = _trace(fn, real, args, options)
    return real if trace is None else Candidate(real, trace)


def _trace(fn: Callable[..., Any], real: Any, args: tuple[Any, ...], options: Any) -> Trace | None:
    traced = [x for x in args if isinstance(x, Candidate) and x.trace]
    if not traced or not isinstance(real, mx.array):
        return None
    last = max(traced, key=lambda x: x.size).trace
    assert last is not None
    root, depth, kept = last.root, last.depth + 1, []
    for x in args:
        if isinstance(x, Candidate) and x.trace and x.trace.root is root:
            kept.append(x.trace)
            depth = max(depth, x.trace.depth + 1)
        elif isinstance(x, mx.array) and x.shape == real.shape and real.ndim > 1:
            return None  # there is nothing to save, and this ends the residual stream's chain
        else:
            kept.append(_kept(x))
    if depth > MAX_STEPS:
        return None
    return Trace(fn, tuple(kept), {k: _kept(x) for k, x in options.items()}, last.seen, root, depth)


def _kept(x: Any) -> Any:
    """An argument that later edits do not reach."""
    if type(x) in (tuple, list):
        return type(x)(map(_kept, x))
    return handle(x) if isinstance(x, mx.array) else copy.copy(x) if hasattr(x, "__array__") else x


def _method(name: str) -> Callable[..., Any]:
    op = getattr(mx.array, name)

    def again(x: mx.array, *args: Any, **options: Any) -> Any:
        return getattr(x, name)(*args, **options)

    return lambda *args, **options: followed(again, op(*args, **options), args, options)


def _in_place(name: str) -> Callable[..., Any]:
    op = getattr(mx.array, name)

    def again(x: mx.array, *args: Any) -> mx.array:
        getattr(x := copy.copy(x), name)(*args)
        return x

    def method(self: Candidate, *args: Any) -> Any:
        trace = self.trace and _trace(again, self, (self, *args), {})
        result = op(self, *args)
        self.trace = trace if result is not NotImplemented else self.trace
        return result

    return method


for _name in METHODS:
    setattr(Candidate, _name, _method(_name))
for _name in *IN_PLACE, "__setitem__":
    setattr(Candidate, _name, _in_place(_name))
