"""The rules for indexing and gathers. As in ops.py, `real` is MLX's own result.

An index into a `Logits` is split in two. The part for the leading axes selects rows, and so goes to
the hidden states: `logits[:, -1]` projects one row of each sequence. The part for the classes
becomes a step, which is applied to each chunk.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..compat.arrays import plain_array
from ..compat.graph_state import try_to_evaluate
from ..loop.head_call import Projection
from ..plan.counting import current_counter
from ..plan.recording import Reduced
from ..steps import Step
from . import patterns, reduced
from .array import Logits
from .recipe import Leaf, Operand, Recipe, Shape
from .reduced import Provenance
from .step_arguments import broadcast_argument, row_argument, with_dtypes_of

Items = tuple[Any, ...]  # the parts of an index, one for each axis
_ALL = slice(None)


class _SplitIndex(NamedTuple):
    leading: Shape  # the shape that `rows` indexes
    rows: Items
    row_shape: Shape  # the shape that `classes` indexes
    classes: Items


def get_item(_: Any, real: mx.array, z: Logits, index: Any) -> Recipe | mx.array | None:
    """Follow `z[index]`."""
    recipe = z.recipe
    if not recipe.projections:
        return rearrange_stored(recipe, lambda x: x[index], real)
    split = _split_index(recipe, index)
    if split is None:
        return _get_elements(z, real, index)
    if not _takes_everything(tuple(item for item in split.rows if item is not None)):
        recipe = _select_rows(recipe, split)
    if _takes_everything(split.classes):
        return replace(recipe, shape=real.shape)

    # The base is indexed too, since an element-wise scale and cap can as well come afterwards.
    items = _as_step_args((_ALL, *split.classes))
    node = Step(_index, (recipe.node, *items), split.row_shape)
    has_scale_or_cap = recipe.base is not recipe.node
    base = Step(_index, (recipe.base, *items), split.row_shape) if has_scale_or_cap else node
    recipe = replace(recipe, node=node, base=base)

    last = [item for item in split.classes if item is not None][-1]
    is_one_class = isinstance(last, int) or getattr(last, "ndim", None) == 0
    if not is_one_class:
        recipe = replace(recipe, shape=real.shape)
        # A few of the sorted classes are a result, as those of `topk` are, and no longer logits.
        is_result = recipe.is_narrow and reduced.is_ordered(recipe)
        return reduced.from_recipe(recipe, real) if is_result else recipe
    has_last_axis = split.classes[-1] is None
    recipe = replace(recipe, shape=real.shape if has_last_axis else (*real.shape, 1))
    step = Step(column, (node, recipe.row_shape))
    return reduced.from_recipe(recipe.then(step, real.dtype), real)


def take_along_axis(
    _: Any, real: mx.array, z: Logits, indices: mx.array, axis: int | None = -1
) -> Recipe | mx.array | None:
    """Follow a gather along the classes, or one of whole rows."""
    recipe = z.recipe
    leading = z.shape[:-1]
    if not recipe.projections or axis is None:
        return None
    axis %= z.ndim
    if axis < len(leading):
        if real.shape[-1] != z.shape[-1]:  # One class is broadcast to several indices.
            return None
        if indices.shape[-1] > 1 and not (real.size < z.size and _has_one_index_a_row(indices)):
            return None
        index: list[Any] = list(mx.meshgrid(*map(mx.arange, leading), sparse=True, indexing="ij"))
        index[axis] = indices[..., 0]
        return z[tuple(index)]

    if real.shape[:-1] != leading:
        return None
    if _has_an_axis_of_repeats(recipe):
        return _gather_of_repeated(real, recipe, indices)
    of_indices = row_argument(indices, recipe)
    step = Step(patterns.gather, (recipe.node, of_indices), recipe.row_shape)
    recipe = replace(with_dtypes_of([indices], recipe), shape=real.shape).then(step, real.dtype)
    is_reordering = not recipe.is_narrow and not isinstance(of_indices, Operand)
    return recipe if is_reordering else reduced.from_recipe(recipe, real)


def _has_an_axis_of_repeats(recipe: Recipe) -> bool:
    """Whether `broadcast_to` is its last step, and no reshape has changed the last two axes."""
    step = recipe.node
    if not isinstance(step, Step) or step.fn is not _repeated:
        return False
    _, times = step.args
    return recipe.shape[-2:] == (times, recipe.row_size // times)


def _gather_of_repeated(real: mx.array, recipe: Recipe, indices: mx.array) -> mx.array:
    """Take all of a row's samples from the row itself, so that no chunk is ever repeated."""
    assert isinstance(recipe.node, Step)
    *leading, _, classes = recipe.shape
    once = replace(recipe, shape=(*leading, classes)).then(recipe.node.args[0], recipe.dtype)
    indices = mx.broadcast_to(indices, real.shape).reshape(*leading, -1)
    return mx.take_along_axis(Logits.from_recipe(once), indices, -1).reshape(real.shape)


def _has_one_index_a_row(indices: mx.array) -> bool:
    """Code that comes from PyTorch's `gather` repeats each row's index for all the classes."""
    if isinstance(indices, Logits | Reduced) or not current_counter.get().can_count(indices):
        return False
    is_repeated = (indices == indices[..., :1]).all()
    return try_to_evaluate(is_repeated) and bool(is_repeated)


def broadcast_to(_: Any, real: mx.array, z: Logits, shape: Any) -> Recipe | None:
    """Follow it if each row is only repeated in its place, as for a gather of several samples."""
    recipe = z.recipe
    if not recipe.projections:
        return None
    if real.shape == z.shape:
        return recipe
    if z.ndim < 3 or len(recipe.row_shape) > 1 or z.shape != (*real.shape[:-2], 1, real.shape[-1]):
        return None
    step = Step(_repeated, (recipe.node, real.shape[-2]))
    return replace(recipe, shape=real.shape).then(step, real.dtype)


def put_along_axis(
    _: Any, real: mx.array, z: Logits, indices: Any, values: Any, axis: int | None = None
) -> Recipe | None:
    """Follow a scatter along the classes, such as a top-k filter's."""
    recipe = z.recipe
    if not recipe.projections or axis is None or axis % z.ndim != z.ndim - 1:
        return None
    if real.shape != z.shape or not indices.size or values.ndim > z.ndim:
        return None
    args = recipe.node, row_argument(indices, recipe), broadcast_argument(values, recipe)
    step = Step(_scattered, args, recipe.row_shape)
    return with_dtypes_of([indices, values], recipe).then(step, real.dtype)


def take(_: Any, real: mx.array, z: Logits, indices: Any, axis: int | None = None) -> Any:
    """Follow `mx.take`, which is an index on one axis."""
    if axis is None or not isinstance(indices, int | mx.array) or not z.recipe.projections:
        return None
    return z[(*[_ALL] * (axis % z.ndim), indices)]


def update_at(
    _: Any, real: mx.array, z: Logits, how: str, value: Any, *items: Any
) -> Recipe | None:
    """Follow `z.at[index].add(value)` and its like, as a logit bias uses them."""
    return assign(z.recipe, items, value, how) if real.dtype == z.dtype else None


def assign(recipe: Recipe, index: Any, value: Any, how: str | None = None) -> Recipe | None:
    """Follow `z[index] = value`, if that sets some classes of every row.

    `how` names a method of `z.at[index]` to use instead.
    """
    is_known_value = isinstance(value, numbers.Real | mx.array)
    if not recipe.projections or not is_known_value or 0 in recipe.shape:
        return None
    split = _split_index(recipe, index)
    if split is None or not _takes_everything(split.rows):
        return None
    classes = split.classes
    if isinstance(value, mx.array):
        columns = _as_columns(recipe, classes, value)
        if columns is None:
            return None
        classes, value = columns
        has_every_row = value.shape[:-1] == recipe.shape[:-1] and value.ndim > 0
        as_argument = row_argument if has_every_row else broadcast_argument
        recipe, value = with_dtypes_of([value], recipe), as_argument(value, recipe)
    items = _as_step_args((_ALL, *classes))
    if how is None:
        step = Step(_assigned, (recipe.node, value, *items), split.row_shape)
    else:
        step = Step(updated_at, (recipe.node, how, value, *items), split.row_shape)
    return recipe.then(step, recipe.dtype)


def _as_columns(recipe: Recipe, classes: Items, value: mx.array) -> tuple[Items, mx.array] | None:
    """Return an index that keeps the axis of the classes, and the value (..., K) for it."""
    if len(recipe.row_shape) > 1 or len(classes) > 1 or not value.size:
        return None
    (item,) = classes
    if isinstance(item, int):
        item, value = slice(item, item + 1 or None), value[..., None]
    keeps_the_axis = isinstance(item, slice) or item.ndim == 1
    return ((item,), value) if keeps_the_axis and value.ndim <= len(recipe.shape) else None


def get_item_of_reduced(real: mx.array, x: Reduced, index: Any) -> mx.array | None:
    """Follow an index that takes some of the K values of each row, or only adds or drops axes."""
    if real.size >= x.size:
        return reduced.cast_or_reshape(real, x) if keeps_the_order(index) else None
    provenance = reduced.provenance_of(x)
    assert provenance is not None
    recipe = provenance.recipe
    split = _split_index(recipe, index) if recipe.shape == x.shape else None
    if split is None:
        return None
    items = (*split.rows, *split.classes)
    is_column_with_axis = items[-1] is None and isinstance(items[-2], int)
    *others, last = items[:-1] if is_column_with_axis else items
    if not isinstance(last, int | slice) or not _takes_everything(tuple(others)):
        return None
    kept = last if isinstance(last, slice) else slice(last, last + 1 or None)
    step = Step(_index, (recipe.node, ..., kept), recipe.row_shape)
    recipe = replace(recipe, shape=plain_array(x)[..., kept].shape).then(step, real.dtype)
    # It passes for a read of its own, so that a sum of two columns becomes one read of one value.
    return reduced.with_provenance(real, Provenance(recipe, provenance.valid_rows))


def rearrange_stored(
    recipe: Recipe, rearrange: Callable[[mx.array], mx.array], real: mx.array
) -> Recipe | None:
    """Follow an index or a reshape of stored logits, by doing it before their scale and cap."""
    if not real.ndim:
        return None
    leaf = Operand(rearrange(recipe.whole_base()), real.shape[-1:])
    return recipe.with_leaves(lambda _: leaf, real.shape, math.prod(real.shape[:-1]))


def _get_elements(z: Logits, real: mx.array, index: Any) -> mx.array | None:
    """Follow `z[rows, targets]`, as a selection of rows and a gather, if that adds no rows."""
    items = [_normalized(item) for item in index] if isinstance(index, tuple) else []
    if len(items) != z.ndim or real.size > z.recipe.n_rows:
        return None
    if not all(isinstance(item, int | mx.array) for item in items):
        return None
    arrays = [mx.array(item) if isinstance(item, int) else item for item in items]
    *rows, classes = mx.broadcast_arrays(*arrays)
    selected = z[tuple(rows)]
    if not isinstance(selected, Logits):
        return None
    gathered = take_along_axis(None, real[..., None], selected, classes[..., None])
    return gathered.squeeze(-1) if isinstance(gathered, mx.array) else None


def _select_rows(recipe: Recipe, split: _SplitIndex) -> Recipe:
    """Apply the index of the rows to each leaf."""
    leading, rows = split.leading, split.rows
    new_leading = mx.broadcast_to(mx.array(0), leading)[rows].shape
    n_rows = math.prod(new_leading)
    may_repeat = any(isinstance(item, mx.array) for item in rows)
    key = None if may_repeat else repr((leading, rows))

    def selection(x: mx.array) -> mx.array:
        return x.reshape(*leading, x.shape[-1])[rows]

    def of_leaf(leaf: Leaf) -> Leaf:
        if isinstance(leaf, Projection):
            return leaf.select(selection, n_rows, may_repeat, key)
        if leaf.row_shape is None:
            return leaf
        return replace(leaf, array=leaf.array.reshape(*leading, *leaf.row_shape)[rows])

    selected = recipe.with_leaves(of_leaf, new_leading + split.row_shape, n_rows)
    for new, old in (selected.node, recipe.node), (selected.base, recipe.base):
        if isinstance(new, Step):
            new.selected_from = old, selection
    return selected


def _split_index(recipe: Recipe, index: Any) -> _SplitIndex | None:
    """Return None if the two parts, one after the other, would not give what the index gives."""
    items = [_normalized(item) for item in _items_of(index)]
    if any(item is NotImplemented for item in items):
        return None
    ndim = len(recipe.shape)
    n_missing = ndim - sum(item is not None and item is not ... for item in items)
    ellipsis_at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[ellipsis_at : ellipsis_at + 1] = [_ALL] * n_missing

    n_row_axes = recipe.n_row_axes
    item_of_axis = [i for i, item in enumerate(items) if item is not None]
    cut = item_of_axis[ndim - 1 if n_row_axes is None else n_row_axes]
    rows, classes = tuple(items[:cut]), tuple(items[cut:])
    if _do_parts_interact(rows, classes):
        return None
    if n_row_axes is not None:
        return _SplitIndex(recipe.shape[:n_row_axes], rows, recipe.shape[n_row_axes:], classes)
    if not _takes_everything(rows):  # It would cut through the codebooks of a row.
        return None
    return _SplitIndex((recipe.n_rows,), (), recipe.row_shape, (_ALL, *classes))


def _do_parts_interact(rows: Items, classes: Items) -> bool:
    """Arrays and integers in an index broadcast together, and may move their axes to the front."""
    n_row_arrays = sum(isinstance(item, mx.array) for item in rows)
    n_class_arrays = sum(isinstance(item, mx.array) for item in classes)
    if n_class_arrays:
        at = [i for i, item in enumerate((*rows, *classes)) if isinstance(item, int | mx.array)]
        are_adjacent = at[-1] - at[0] < len(at)
        if n_row_arrays + n_class_arrays > 1 or not are_adjacent:
            return True
    has_class_integer = any(isinstance(item, int) for item in classes)
    return bool(n_row_arrays) and has_class_integer and not isinstance(rows[0], int | mx.array)


def _normalized(item: Any) -> Any:
    """Return an item that later edits do not reach, or NotImplemented for an unknown kind."""
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, slice):
        return slice(*(x if x is None else int(x) for x in (item.start, item.stop, item.step)))
    if isinstance(item, list | np.ndarray):
        item = mx.array(item)
    if isinstance(item, mx.array) and mx.issubdtype(item.dtype, mx.integer):
        return mx.stop_gradient(item)
    return item if item is None or item is ... else NotImplemented


def _items_of(index: Any) -> Items:
    return index if isinstance(index, tuple) else (index,)


def _takes_everything(items: Items) -> bool:
    return all(isinstance(item, slice) and item == _ALL for item in items)


def keeps_the_order(index: Any) -> bool:
    """Whether a result that has all of the elements has them in their order."""
    items = _items_of(index)
    return all(x is None or x is ... or type(x) is int or _takes_everything((x,)) for x in items)


def _as_step_args(items: Items) -> Items:
    return tuple(Operand(item) if isinstance(item, mx.array) else item for item in items)


# These are the functions of steps.


def _index(x: mx.array, *items: Any) -> mx.array:
    return x[items]


def _repeated(x: mx.array, times: int) -> mx.array:
    return mx.broadcast_to(x.reshape(len(x), 1, -1), (len(x), times, x.shape[-1]))


def updated_at(x: mx.array, how: str, value: Any, *items: Any) -> mx.array:
    result: mx.array = getattr(plain_array(x).at[items], how)(value)
    return result


def _scattered(x: mx.array, indices: mx.array, values: mx.array) -> mx.array:
    return mx.put_along_axis(x, mx.stop_gradient(indices), values, -1)


def _assigned(x: mx.array, value: float | mx.array, *items: Any) -> mx.array:
    x = plain_array(x)
    x[items] = value
    return x


def column(x: mx.array, row_shape: Shape) -> mx.array:
    """Give one class of each row its last axis back. reduced.py recognises this step by name."""
    return x.reshape(len(x), *row_shape)
