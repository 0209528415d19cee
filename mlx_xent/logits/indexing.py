"""An index into a `Logits`, as one that picks rows and one that picks within each row."""

import math
import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..compat.objects import handle
from ..loop.read import Pick, Projection
from . import patterns, reduced
from .recipe import Leaf, Operand, Recipe, Shape, Step

Items = tuple[Any, ...]
_ALL = slice(None)


class _Index(NamedTuple):
    leading: Shape  # what `rows` indexes
    rows: Items
    row: Shape  # and `classes`
    classes: Items


def get(_: Any, real: mx.array, z: Any, index: Any) -> Recipe | mx.array | None:
    recipe = z.recipe
    if not recipe.projections:
        return of_stored(recipe, lambda x: x[index], real)
    if (parts := _parts(recipe, index)) is None:
        return _elements(z, real, index)
    if not _is_whole(parts.rows):
        recipe = _picked(recipe, parts)
    if _is_whole(parts.classes):
        return replace(recipe, shape=real.shape)

    # An element-wise scale and cap can as well come after it.
    items, is_fused = (_ALL, *parts.classes), recipe.base is not recipe.node
    held = _held(items)
    node, base = (Step(_at, (x, *held), parts.row) for x in (recipe.node, recipe.base))
    recipe = replace(recipe, node=node, base=base if is_fused else node)
    last = [item for item in items if item is not None][-1]
    if isinstance(last, int) or getattr(last, "ndim", None) == 0:  # a column
        recipe = replace(recipe, shape=(*real.shape, 1))
        return reduced.read(recipe.then(Step(_as_rows, (node, recipe.row)), real.dtype), real)
    return replace(recipe, shape=real.shape)


def take(_: Any, real: mx.array, z: Any, indices: mx.array, axis: int | None = -1) -> Any:
    """`take_along_axis`, of the classes or of whole rows."""
    recipe, leading = z.recipe, z.shape[:-1]
    if not recipe.projections or axis is None:
        return None
    if axis % z.ndim < len(leading):
        if indices.shape[-1] > 1:
            return None
        ranges: list[Any] = list(mx.meshgrid(*map(mx.arange, leading), sparse=True, indexing="ij"))
        ranges[axis % z.ndim] = indices[..., 0]
        return z[tuple(ranges)]
    if real.shape[:-1] != leading:
        return None
    recipe, taken = replace(recipe, shape=real.shape), mx.broadcast_to(indices, real.shape)
    given = Operand(mx.stop_gradient(taken), (*z.recipe.row[:-1], real.shape[-1]))
    step = Step(patterns.take, (recipe.node, given), z.recipe.row)
    return reduced.read(recipe.then(step, real.dtype), real)


def take_from(_: Any, real: mx.array, z: Any, indices: Any, axis: int | None = None) -> Any:
    """`mx.take`."""
    if axis is None or not isinstance(indices, int | mx.array) or not z.recipe.projections:
        return None
    return z[(*[_ALL] * (axis % z.ndim), indices)]


def put(recipe: Recipe, index: Any, value: Any) -> Recipe | None:
    """After `z[index] = value`, if that gives some classes of every row one number."""
    if not recipe.projections or not isinstance(value, numbers.Real) or 0 in recipe.shape:
        return None
    if (parts := _parts(recipe, index)) is None or not _is_whole(parts.rows):
        return None
    step = Step(_edited, (recipe.node, value, _ALL, *_held(parts.classes)), parts.row)
    return recipe.then(step, recipe.dtype)


def moves_nothing(index: Any) -> bool:
    """Whether a result with all of the elements has them in their order."""
    items = index if isinstance(index, tuple) else (index,)
    return all(x is None or x is ... or type(x) is int or _is_whole((x,)) for x in items)


def columns(real: mx.array, x: reduced.Reduced, index: Any) -> mx.array | None:
    """`real`, if it is `x[..., item]`. As if from a run of its own, so a sum of two is one read."""
    found = reduced.reading(x)
    assert found is not None
    if (recipe := found.recipe).shape != x.shape or (parts := _parts(recipe, index)) is None:
        return None
    *others, item = *parts.rows, *parts.classes
    if not isinstance(item, int | slice) or not _is_whole(tuple(others)):
        return None
    kept = item if isinstance(item, slice) else slice(item, item + 1 or None)
    step = Step(_at, (recipe.node, ..., kept), recipe.row)
    recipe = replace(recipe, shape=handle(x)[..., kept].shape).then(step, real.dtype)
    return reduced.Reduced(real, replace(found, recipe=recipe, run=object()))


def of_stored(recipe: Recipe, move: Pick, real: mx.array) -> Recipe | None:
    """Any index or reshape can come before the scale and cap of stored logits."""
    if not real.ndim:
        return None
    leaf = Operand(move(recipe.stored_base), real.shape[-1:])
    return recipe.with_leaves(lambda _: leaf, real.shape, math.prod(real.shape[:-1]))


def _elements(z: Any, real: mx.array, index: Any) -> mx.array | None:
    """`z[rows, ..., classes]`, with no slice, and no more rows than `z` has."""
    items = [_item(item) for item in index] if isinstance(index, tuple) else []
    if len(items) != z.ndim or real.size > z.recipe.n_rows:
        return None
    if not all(isinstance(item, int | mx.array) for item in items):
        return None
    *rows, classes = mx.broadcast_arrays(*(mx.array(x) if type(x) is int else x for x in items))
    picked, column = z[tuple(rows)], real[..., None]
    found = take(None, column, picked, classes[..., None]) if hasattr(picked, "recipe") else None
    return None if found is None else found.squeeze(-1)


def _picked(recipe: Recipe, index: _Index) -> Recipe:
    leading, rows = index.leading, index.rows
    shape = mx.broadcast_to(mx.array(0), leading)[rows].shape
    may_repeat = any(isinstance(item, mx.array) for item in rows)

    def change(leaf: Leaf) -> Leaf:
        if isinstance(leaf, Projection):
            pick = lambda x: x.reshape(*leading, x.shape[-1])[rows]  # noqa: E731
            key = None if may_repeat else repr((leading, rows))
            return leaf.picked(pick, math.prod(shape), may_repeat, key)
        if leaf.row is None:
            return leaf
        return replace(leaf, array=leaf.array.reshape(*leading, *leaf.row)[rows])

    return recipe.with_leaves(change, shape + index.row, math.prod(shape))


def _parts(recipe: Recipe, index: Any) -> _Index | None:
    """None if the two would not give what the whole index does."""
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    if any(item is NotImplemented for item in items):
        return None
    n_missing = len(recipe.shape) - sum(item is not None and item is not ... for item in items)
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [_ALL] * n_missing

    n_leading, ndim = recipe.n_leading, len(recipe.shape)
    axes = [i for i, item in enumerate(items) if item is not None]
    cut = axes[ndim - 1 if n_leading is None else n_leading]
    rows, classes = tuple(items[:cut]), tuple(items[cut:])
    # Arrays and integers in an index broadcast together, and may move their axes to the front.
    n_arrays = [sum(isinstance(item, mx.array) for item in part) for part in (rows, classes)]
    places = [i for i, item in enumerate(items) if isinstance(item, int | mx.array)]
    if n_arrays[1] and (sum(n_arrays) > 1 or places[-1] - places[0] >= len(places)):
        return None
    has_column = any(isinstance(item, int) for item in classes)
    if n_arrays[0] and has_column and not isinstance(rows[0], int | mx.array):
        return None
    if n_leading is not None:
        return _Index(recipe.shape[:n_leading], rows, recipe.shape[n_leading:], classes)
    return _Index((recipe.n_rows,), (), recipe.row, (_ALL, *classes)) if _is_whole(rows) else None


def _item(item: Any) -> Any:
    """One that later edits do not reach, or NotImplemented."""
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, slice):
        return slice(*(x if x is None else int(x) for x in (item.start, item.stop, item.step)))
    item = mx.array(item) if isinstance(item, list | np.ndarray) else item
    if isinstance(item, mx.array) and mx.issubdtype(item.dtype, mx.integer):
        return mx.stop_gradient(item)
    return item if item is None or item is ... else NotImplemented


def _held(items: Items) -> Items:
    return tuple(Operand(item) if isinstance(item, mx.array) else item for item in items)


def _at(x: mx.array, *items: Any) -> mx.array:
    return x[items]


def _edited(x: mx.array, value: float, *items: Any) -> mx.array:
    x = handle(x)
    x[items] = value
    return x


def _as_rows(x: mx.array, row: Shape) -> mx.array:
    return x.reshape(len(x), *row)


def _is_whole(items: Items) -> bool:
    return all(isinstance(item, slice) and item == _ALL for item in items)
