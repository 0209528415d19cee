"""Turns the other arrays of an op into nodes of a recipe.

One that is made from the same rows of a head is computed in the same pass, chunk by chunk. Any
other becomes an `Operand`.
"""

from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float
from ..compat.arrays import plain_array
from ..steps import Node, Step
from .array import Logits, is_shard
from .recipe import Operand, Recipe, Shape
from .reduced import provenance_of


def broadcast_argument(x: Any, recipe: Recipe) -> Any:
    """Return a node for an array that broadcasts to the recipe's shape. A number stays as it is."""
    if not isinstance(x, mx.array):
        return x
    other = recipe_in_same_pass(x, recipe)
    if other is None and _is_of_same_call(x, recipe):
        # Its gradient may cancel that of these rows, as in `z - z[:1]`. A cast that `Logits`
        # follows lets the two be summed in float32.
        return recipe.operand(plain_array(x.astype(accumulator(x.dtype))), x.dtype)
    if other is None:
        return recipe.operand(plain_array(x))
    is_narrower_logits = isinstance(x, Logits) and other.shape != recipe.shape
    return _in_its_row_shape(other) if is_narrower_logits else other.node


def row_argument(x: mx.array, recipe: Recipe) -> Node:
    """Return a node (n, K) for an array that has, or broadcasts to, K values for each row."""
    other = recipe_in_same_pass(x, recipe)
    if other is not None:
        return _in_its_row_shape(other)
    rows = mx.broadcast_to(plain_array(x), (*recipe.shape[:-1], x.shape[-1]))
    row_shape = (*recipe.row_shape[:-1], x.shape[-1])
    if not is_float(x):
        return Operand(mx.stop_gradient(rows), row_shape)
    return Operand(rows.astype(accumulator(x.dtype)), row_shape, x.dtype, is_columns=True)


def recipe_in_same_pass(x: Any, recipe: Recipe) -> Recipe | None:
    """Return the recipe of `x`, if a pass over `recipe` can compute it chunk by chunk too."""
    if isinstance(x, Logits):
        other = x.recipe
        if other is recipe or (other.projections and other.fits_in_pass_of(recipe)):
            return other
        # Another head joins the pass, unless only a few of its classes are wanted.
        has_same_rows = (other.shape[:-1], other.n_rows) == (recipe.shape[:-1], recipe.n_rows)
        has_same_group = other.settings.group is recipe.settings.group
        is_wide = other.shape == recipe.shape or not other.is_narrow
        can_join = bool(other.projections) and has_same_rows and has_same_group and is_wide
        return other if can_join else None
    provenance = provenance_of(x)
    if provenance is None or provenance.recipe.shape != x.shape:
        return None
    return provenance.recipe if provenance.recipe.fits_in_pass_of(recipe) else None


def with_dtypes_of(args: Any, recipe: Recipe) -> Recipe:
    """Return the recipe, noting the dtypes that have had a part in these arguments."""
    others = [other for x in args if (other := recipe_in_same_pass(x, recipe))]
    dtypes = [x.dtype for x in args if is_float(x)]
    return recipe.with_dtypes(*dtypes, *(dtype for other in others for dtype in other.dtypes))


def _is_of_same_call(x: mx.array, recipe: Recipe) -> bool:
    if not isinstance(x, Logits) or not is_float(x) or is_shard(x):  # Shards have no joint pass.
        return False
    calls = {projection.call for projection in recipe.projections}
    return any(projection.call in calls for projection in x.recipe.projections)


def _in_its_row_shape(recipe: Recipe) -> Step:
    """A step reshapes only the arguments that are as large as its own rows."""
    return Step(_reshape_rows, (recipe.node, recipe.row_shape))


def _reshape_rows(x: mx.array, row_shape: Shape) -> mx.array:
    return x.reshape(len(x), *row_shape)
