"""Applies a row function to some recipes. This is the way from every function into the loop."""

import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import accurate_sum, is_float
from ..compat.autodiff import Arrays, NamedArrays
from ..loop.chunking import ChunkSize
from ..loop.head_call import Projection
from ..loop.row_function import RowFunction
from ..plan.counting import Bound, current_counter
from ..plan.flat_read import FlatRead, invalid_if
from ..plan.needs import all_of, nonzero
from ..plan.nodes import Kind, Op, RecordedRead, Source
from ..plan.recording import from_pass
from ..steps import Node, leaves
from . import storage
from .recipe import Operand, Recipe, reached_by_gradient
from .with_steps import WithSteps


def map_rows(
    fn: RowFunction,
    recipes: Sequence[Recipe],
    per_row: NamedArrays,
    shared: NamedArrays | None = None,
    *,
    valid_rows: mx.array | None = None,
    masks: Sequence[mx.array] = (),
    max_rows: int | None = None,
    total: bool = False,
    is_metric: bool = False,
) -> NamedArrays:
    """Return the outputs of `fn`, each shaped `(*leading, ...)`. If `total`, "value" is summed.

    `fn` gets chunks (n, classes) of each recipe's base, which is not yet scaled or capped. Pass
    `recipe.with_scale_and_cap_applied()` if `fn` does not do that itself. If all logits are stored
    and `fn` is one of ours, it gets them whole instead, shaped `(*leading, classes)`, and so works
    under any transform.

    Args:
        recipes: Those of the logits, which have the same leading shape.
        per_row: The arrays of `fn` that are shaped `(*leading, ...)`.
        shared: Those that it gets whole.
        valid_rows: Booleans shaped `leading`. `fn` itself has to give the other rows no gradient,
            even if they hold NaN, and outputs of 0 unless it `writes_masked_rows`.
        masks: Arrays shaped `leading`. Where any is 0, all outputs are too, so that those rows
            need not be projected. Nor do rows that are not valid, unless `fn` writes them.
        max_rows: A bound on the valid rows, so that only so many are projected. If there are more,
            floats are NaN and integers -1.
        is_metric: Whether people mostly log the outputs. Until a differentiated function returns
            and shows otherwise, no gradient is then precomputed for them.
    """
    shared = shared or {}
    if max_rows is not None and max_rows >= math.prod(recipes[0].shape[:-1]):
        max_rows = None
    if fn.is_user_function or any(recipe.projections for recipe in recipes):
        builder = _ReadBuilder(fn, recipes, per_row, shared, valid_rows, total)
        outputs = builder.run(masks, max_rows, is_metric)
    else:
        outputs = fn.forward([recipe.whole_base() for recipe in recipes], per_row | shared)
        if total:
            outputs = outputs | {"value": accurate_sum(outputs["value"].flatten())}
    if max_rows is None:
        return outputs
    has_too_many = mx.array(True) if valid_rows is None else valid_rows.sum() > max_rows
    return {name: invalid_if(has_too_many, y) for name, y in outputs.items()}


def values_by_chunks(recipe: Recipe, valid_rows: mx.array | None = None) -> mx.array:
    """Return the array of a recipe with few values a row, without storing its heads' outputs."""
    return map_rows(
        _identity(recipe), [recipe.with_scale_and_cap_applied()], {}, valid_rows=valid_rows
    )["elements"]


def with_joint_gradient(recipe: Recipe, array: mx.array) -> mx.array:
    """Return the recipe's stored `array`, for an op that we do not know.

    If half-precision logits have been widened, that op's gradient must not be rounded on its own.
    So it becomes one more read, which loop/joint_backward.py can sum with the others.
    """
    is_widened = recipe.has_half_precision and is_float(array) and array.itemsize > 2
    if not recipe.projections or not is_widened or not array.size:
        return array
    read = _ReadBuilder(_identity(recipe), [recipe.with_scale_and_cap_applied()], {}, {}).flat
    flat = array.reshape(recipe.n_rows, *recipe.row_shape)
    return read.as_read().attach_to({"elements": flat})["elements"].reshape(recipe.shape)


def _identity(recipe: Recipe) -> RowFunction:
    dtype = recipe.dtype

    def forward(logits: Arrays, _: NamedArrays) -> NamedArrays:
        return {"elements": mx.contiguous(logits[0].astype(dtype))}  # A view would keep its chunk.

    return RowFunction(
        forward,
        has_value=False,
        needs_float32_sum=["elements"],
        writes_masked_rows=True,
        formula=("identity", dtype),
    )


class _ReadBuilder:
    """Turns the arguments of `map_rows` into a read of flat rows, and its outputs back."""

    def __init__(
        self,
        fn: RowFunction,
        recipes: Sequence[Recipe],
        per_row: NamedArrays,
        shared: NamedArrays,
        valid_rows: mx.array | None = None,
        total: bool = False,
    ) -> None:
        # The first recipe with a head says what a row of the loop is.
        first = next((recipe for recipe in recipes if recipe.projections), recipes[0])
        self.recipes = [_with_rows_like(first, recipe) for recipe in recipes]
        self.leading = first.shape[:-1]
        self.n_rows = first.n_rows
        self.codebooks = first.row_shape[:-1]
        self.total = total
        self.may_hand_out_logits = fn.kernel is None

        # Each projection becomes a head of the pass, and each operand one more of its arrays.
        first_users: dict[Node, Recipe] = {}
        for recipe in self.recipes:
            for leaf in leaves(recipe.base):
                first_users.setdefault(leaf, recipe)
        recipe_of = {p: recipe for p, recipe in first_users.items() if isinstance(p, Projection)}
        self.projections = list(recipe_of)
        operands = {i: leaf for i, leaf in enumerate(first_users) if isinstance(leaf, Operand)}
        self.with_steps = WithSteps(
            fn, self.recipes, self.projections, operands, list(per_row), self.codebooks, total
        )
        per_row = {name: self._flattened(x) for name, x in per_row.items()}
        per_row |= {i: x.for_rows(self.n_rows) for i, x in operands.items() if x.row_shape}
        if valid_rows is not None:
            per_row["valid_rows"] = self._any_in_row(valid_rows)

        reached = {node for recipe in self.recipes for node in reached_by_gradient(recipe.base)}
        row_function = self.with_steps.row_function()
        chunk_size = ChunkSize.smallest([x.chunk_size(len(recipes)) for x in self.recipes])
        if fn.is_user_function:
            # The backward pass checks that a user's function gives the same outputs again. If its
            # chunks differed from the forward pass's, that check would need a pass of its own.
            chunk_size = chunk_size.fixed()
        self.flat = FlatRead(
            fn=row_function._replace(has_value=fn.has_value and (total or not self.codebooks)),
            projections=[recipe.replicated(p) for p, recipe in recipe_of.items()],
            per_row=per_row,
            shared=shared | {i: x.array for i, x in operands.items() if not x.row_shape},
            n_rows=self.n_rows,
            chunk_size=chunk_size,
            stopped=[i for i, projection in enumerate(recipe_of) if projection not in reached],
            can_join=first.settings.group is None,
            is_float32=any(recipe.has_full_precision for recipe in self.recipes),
            value_dtype=accumulator(*(recipe.dtype for recipe in self.recipes)),
            precompute=[recipe.settings.precompute for recipe in recipe_of.values()],
        )

    def run(self, masks: Sequence[mx.array], max_rows: int | None, is_metric: bool) -> NamedArrays:
        """Build the read's first pass, and return its outputs."""
        if self.may_hand_out_logits:
            for recipe in self.recipes:
                storage.agree_with_chunks(recipe, len(self.recipes))
            for projection in self.projections:
                projection.output.has_given_logits = True

        flat = replace(self.flat, is_metric=is_metric)
        needed = self._needed_rows(masks) if max_rows is None else None
        valid_rows = flat.per_row.get("valid_rows")
        bound = None if needed is None else current_counter.get().bound(needed)
        if bound is not None and flat.follows_a_collective([]):
            bound = None
        if max_rows is not None and max_rows < self.n_rows and valid_rows is not None:
            bound = Bound(valid_rows, max_rows)
        outputs = flat.run(flat.expected_gradients(), bound, self.total, after=[])

        # A user's function must not be called more often, and a group's passes have collectives.
        can_plan = max_rows is None and flat.can_join and not flat.fn.is_user_function
        if can_plan and self.n_rows:
            outputs = self._recorded(flat, needed, bound, outputs)
        else:
            for projection in self.projections:
                projection.call.storage.has_unrecorded_reads = True
        return {
            name: y.reshape(self.leading + y.shape[1 + len(self.codebooks) :]) if y.ndim else y
            for name, y in outputs.items()
        }

    def _needed_rows(self, masks: Sequence[mx.array]) -> mx.array | None:
        """Return the rows (N,) that have to be projected, or None if they cannot be counted."""
        if not self.projections or not self.n_rows:
            return None
        can_count = current_counter.get().can_count
        needs = [self._any_in_row(nonzero(mask)) for mask in masks if can_count(mask)]
        valid_rows = self.flat.per_row.get("valid_rows")
        if valid_rows is not None and not self.flat.fn.writes_masked_rows and can_count(valid_rows):
            needs.append(valid_rows)
        return all_of(needs)

    def _recorded(
        self, flat: FlatRead, needed: mx.array | None, bound: Bound | None, outputs: NamedArrays
    ) -> NamedArrays:
        """Return the outputs as arrays that the planner can replace."""
        has_stored_logits = functools.partial(_is_any_stored, self.projections)
        of_rows = {name: y for name, y in outputs.items() if y.ndim}
        n_first_rows = (bound and bound.known_rows) or self.n_rows
        formula = self.with_steps.formula
        of_whole = functools.partial(self.with_steps.of_whole_logits, flat.per_row | flat.shared)
        read = RecordedRead(
            flat, n_first_rows, needed, formula, has_stored_logits, of_whole, of_rows
        )
        for projection in self.projections:
            projection.call.storage.reads.append(weakref.ref(read))
        recorded: NamedArrays = {}
        for name, y in outputs.items():
            source = Source(read, name, y.shape or (self.n_rows,), y.dtype)
            node = source if y.ndim else Op(Kind.SUM, accurate_sum, (source,), {}, y)
            recorded[name] = from_pass(y, node)
        return recorded

    def _flattened(self, x: mx.array) -> mx.array:
        """Reshape from (*leading, ...) to (N, *codebooks, ...)."""
        return x.reshape(self.n_rows, *self.codebooks, *x.shape[len(self.leading) :])

    def _any_in_row(self, booleans: mx.array) -> mx.array:
        """Reduce from (*leading) to (N,)."""
        flat = self._flattened(mx.stop_gradient(booleans))
        return flat.any(1) if self.codebooks else flat


def _is_any_stored(projections: Sequence[Projection]) -> bool:
    return any(map(storage.is_stored, projections))


def _with_rows_like(first: Recipe, recipe: Recipe) -> Recipe:
    """Store a recipe that groups its codebooks into rows in another way than the first."""
    if recipe.n_rows == first.n_rows:
        return recipe
    base = recipe.whole_base()
    leaf = Operand(base, (*first.row_shape[:-1], recipe.shape[-1]))
    return Recipe(leaf, recipe.shape, base.dtype, first.n_rows, recipe.settings, leaf, base.dtype)
