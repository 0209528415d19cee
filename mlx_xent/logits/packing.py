"""`Logits` as plain arrays and constants, which pass into and out of MLX's transforms.

Each becomes a pair: a text that spells out its recipe, by which `mx.compile` tells one trace from
another, and a list. The first one's list has the arrays of them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..compat.arithmetic import is_float
from ..compat.autodiff import apart
from ..compat.trees import replaced
from ..heads.head import Head
from ..loop.read import Projection, Source
from ..loop.stored import Chunking
from .array import Logits, has_head, made, notice_storage
from .reading import agree_with_chunks
from .recipe import Node, Operand, Recipe, Step


def holds_logits(tree: Any) -> bool:
    if isinstance(tree, mx.array):
        return type(tree) is Logits and has_head(tree)
    if isinstance(tree, dict):
        return not isinstance(tree, nn.Module) and any(map(holds_logits, tree.values()))
    return isinstance(tree, (tuple, list)) and any(map(holds_logits, tree))


def pack(tree: Any, *, is_argument: bool) -> tuple[Any, tuple["_Label", ...]]:
    """The new tree and its texts. An argument's reads still sum gradients with the caller's."""
    parcel, labels = _Parcel(is_argument), []

    def packed(x: Any) -> Any:
        notice_storage(x)
        if not has_head(x):
            return x
        if is_argument:  # The function may return a threshold, and no Python runs in later calls.
            agree_with_chunks(x.recipe)
        is_first, place = not parcel.parts, parcel.add(x.recipe)
        label = _Label(f"{place} of {parcel.parts}")
        label.parts, label.place, label.shape = parcel.parts, place, x.shape
        labels.append(label)
        return label, parcel.arrays if is_first else []

    tree = replaced(tree, packed)
    parcel.arrays[:] = map(apart, parcel.arrays)
    return tree, tuple(labels)


def unpack(tree: Any) -> Any:
    built: dict[int, list[Any]] = {}

    def unpacked(x: Any) -> Any:
        if type(x) is not tuple or len(x) != 2 or type(x[0]) is not _Label:
            return x
        label, arrays = x
        if (key := id(label.parts)) not in built:
            built[key] = _build(label.parts, arrays)
        return made(built[key][label.place.number])

    return replaced(tree, unpacked)


class _Array(NamedTuple):
    number: int


class _Part(NamedTuple):
    number: int


class _Label(str):
    parts: list[tuple[Any, ...]]
    place: _Part
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Origin:
    """What a projection is, but for its arrays. Only the fields in its repr decide a trace."""

    names: tuple[str, ...]
    quantization: dict[str, Any] | None
    trained: list[str]
    is_training: bool
    chunking: Chunking | None
    layer: nn.Module | None = field(repr=False)
    watcher: Any = field(repr=False)
    note: Any = field(repr=False)  # for an argument, the way to its source


class _Parcel:
    """Recipes as a list of parts, each a function and its arguments, which may be earlier parts."""

    def __init__(self, is_argument: bool) -> None:
        self.is_argument, self.arrays = is_argument, list[mx.array]()
        self.parts: list[tuple[Any, ...]] = []
        self._places: dict[Any, _Part] = {}

    def add(self, x: Any) -> Any:
        if isinstance(x, mx.array):
            self.arrays.append(x)
            return _Array(len(self.arrays) - 1)
        if isinstance(x, Node | Recipe) and x not in self._places:
            self.parts.append(tuple(map(self.add, self._call(x))))
            self._places[x] = _Part(len(self.parts) - 1)
        return self._places[x] if isinstance(x, Node | Recipe) else x

    def _call(self, x: Node | Recipe) -> tuple[Any, ...]:
        if isinstance(x, Recipe):
            return Recipe, *(getattr(x, name) for name in Recipe.__dataclass_fields__)
        if isinstance(x, Step):
            return _step, x.fn, x.row, *x.args
        if isinstance(x, Operand):
            return Operand, x.array, x.row, x.dtype
        source, head = x.source, x.source.head.rows(x.rows_of)
        origin = _Origin(
            tuple(head.arrays),
            head.quantization,
            sorted(head.trained),
            source.is_training,
            source.storage.chunking,
            source.layer if isinstance(source.layer, nn.Module) else None,
            source.watcher,
            x.noter() if self.is_argument else None,
        )
        return _projection, origin, source.token if origin.note else None, *head.arrays.values()


def _build(parts: list[tuple[Any, ...]], arrays: list[mx.array]) -> list[Any]:
    # mx.checkpoint asks for the gradient of every input.
    arrays, built = [x if is_float(x) else mx.stop_gradient(x) for x in arrays], list[Any]()
    for make, *args in parts:
        sources = {_Array: arrays, _Part: built}
        built.append(make(*(sources[type(x)][x[0]] if type(x) in sources else x for x in args)))
    return built


def _step(fn: Callable[..., mx.array], row: Any, *args: Any) -> Step:
    return Step(fn, args, row)


def _projection(origin: _Origin, token: mx.array, *arrays: mx.array) -> Projection:
    head = Head(dict(zip(origin.names, arrays, strict=True)), origin.quantization, origin.trained)
    x, layer = head.arrays["x"], head.arrays["weight"] if origin.layer is None else origin.layer
    same = head, x, layer, origin.is_training, origin.watcher
    source = Source(*same, token, origin.note) if origin.note else Source.of(*same)
    source.storage.chunking = origin.chunking
    return Projection(source, len(x))
