"""Applies a row function to some recipes. This is the way from every function into the loop."""

import math
from collections.abc import Sequence

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import accurate_sum, is_float, nan_where
from ..compat.autodiff import Arrays, NamedArrays, float_names
from ..heads import float16
from ..heads.head import PER_ROW
from ..loop import user_checks
from ..loop.chunking import ChunkSize
from ..loop.chunks import PassInputs
from ..loop.head_call import Projection
from ..loop.read import Read
from ..loop.row_function import GradientRequest, RowFunction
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
    max_rows: int | None = None,
    total: bool = False,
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
        max_rows: A bound on the valid rows, so that only so many are projected. If there are more,
            floats are NaN and integers -1.
    """
    shared = shared or {}
    if max_rows is not None and max_rows >= math.prod(recipes[0].shape[:-1]):
        max_rows = None
    if fn.is_user_function or any(recipe.projections for recipe in recipes):
        outputs = _ReadBuilder(fn, recipes, per_row, shared, valid_rows, max_rows, total).run()
    else:
        outputs = fn.forward([recipe.whole_base() for recipe in recipes], per_row | shared)
        if total:
            outputs = outputs | {"value": accurate_sum(outputs["value"].flatten())}
    if max_rows is None:
        return outputs
    has_too_many = mx.array(True) if valid_rows is None else valid_rows.sum() > max_rows
    return {name: _invalid_if(has_too_many, y) for name, y in outputs.items()}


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
    is_widened = recipe.has_half_precision and array.itemsize > 2
    if not recipe.projections or not is_widened or not array.size:
        return array
    read = _ReadBuilder(_identity(recipe), [recipe.with_scale_and_cap_applied()], {}, {}).read
    flat = array.reshape(recipe.n_rows, *recipe.row_shape)
    return read.attach_to({"elements": flat})["elements"].reshape(recipe.shape)


def _identity(recipe: Recipe) -> RowFunction:
    dtype = recipe.dtype

    def forward(logits: Arrays, _: NamedArrays) -> NamedArrays:
        return {"elements": mx.contiguous(logits[0].astype(dtype))}  # A view would keep its chunk.

    return RowFunction(
        forward, has_value=False, needs_float32_sum=["elements"], writes_masked_rows=True
    )


def _invalid_if(condition: mx.array, y: mx.array) -> mx.array:
    if is_float(y):
        return y * (1 + nan_where(condition, y.dtype))  # As a factor, it reaches the gradient too.
    return mx.where(condition, -1, y)


class _ReadBuilder:
    """Turns the arguments of `map_rows` into a `Read` of flat rows, and its outputs back."""

    def __init__(
        self,
        fn: RowFunction,
        recipes: Sequence[Recipe],
        per_row: NamedArrays,
        shared: NamedArrays,
        valid_rows: mx.array | None = None,
        max_rows: int | None = None,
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
        self.recipe_of = {
            p: recipe for p, recipe in first_users.items() if isinstance(p, Projection)
        }
        operands = {i: leaf for i, leaf in enumerate(first_users) if isinstance(leaf, Operand)}
        with_steps = WithSteps(
            fn, self.recipes, list(self.recipe_of), operands, list(per_row), self.codebooks, total
        )
        per_row = {name: self._flattened(x) for name, x in per_row.items()}
        per_row |= {i: x.for_rows(self.n_rows) for i, x in operands.items() if x.row_shape}
        shared = shared | {i: x.array for i, x in operands.items() if not x.row_shape}
        projections = [recipe.replicated(p) for p, recipe in self.recipe_of.items()]

        self.kept_rows: mx.array | None = None  # (max_rows,), if not all rows are projected
        if valid_rows is not None:
            valid_rows = self._flattened(mx.stop_gradient(valid_rows))
            per_row["valid_rows"] = valid_rows.any(1) if self.codebooks else valid_rows
            if max_rows is not None and max_rows < self.n_rows:
                per_row, projections = self._keep_valid_rows(per_row, projections, max_rows)

        sizes = [recipe.chunk_size(len(recipes)) for recipe in self.recipes]
        chunk_size = ChunkSize(min(size.rows for size in sizes), min(size.bytes for size in sizes))
        heads = [projection.head(chunk_size.bytes) for projection in projections]
        n_kept = self.n_rows if self.kept_rows is None else len(self.kept_rows)
        reached = {node for recipe in self.recipes for node in reached_by_gradient(recipe.base)}
        self.read = Read(
            with_steps.row_function(),
            projections,
            PassInputs(heads, per_row, shared, n_kept, chunk_size),
            stopped=[i for i, projection in enumerate(self.recipe_of) if projection not in reached],
            can_join=first.settings.group is None,
            is_float32=any(recipe.has_full_precision for recipe in self.recipes),
        )

    def run(self) -> NamedArrays:
        for projection in self.recipe_of:
            if projection.call.observer is not None:
                projection.call.observer.was_read()
        if self.may_hand_out_logits:
            for recipe in self.recipes:
                storage.agree_with_chunks(recipe, len(self.recipes))
        value_dtype = accumulator(*(recipe.dtype for recipe in self.recipes))
        outputs = self.read.run(self._gradients_to_precompute(), value_dtype, self.total)
        return {name: self._unflattened(y) if y.ndim else y for name, y in outputs.items()}

    def _gradients_to_precompute(self) -> GradientRequest:
        """Choose what the forward pass takes, before it is known whether it will be wanted.

        That is for one head at most: the first that is told to, or else the first in a derivative.
        """
        fn = self.read.fn
        has_one_value_a_row = fn.has_value and (self.total or not self.codebooks)
        if not has_one_value_a_row:
            return GradientRequest()
        told, expecting = [], []
        for i, (projection, recipe) in enumerate(self.recipe_of.items()):
            if recipe.settings.precompute is not None:
                told.append((i, recipe.settings.precompute))
            elif projection.call.will_be_differentiated:
                expecting.append((i, "all"))

        for i, level in [*told, *expecting]:
            head = self.read.inputs.heads[i]
            if level == "none" or i in self.read.stopped:
                continue
            if not float16.can_precompute(head.arrays["x"].dtype, fn.dlogits_bound(i)):
                continue
            if fn.is_user_function and not user_checks.can_precompute(fn, self.read.inputs):
                continue
            # A parameter's gradient sums over the rows, so it needs one cotangent for them all.
            parameters = head.trainable if level == "all" and self.total else ()
            names = [name for name in float_names(head.arrays) if name in (*PER_ROW, *parameters)]
            return GradientRequest(i, names)
        return GradientRequest()

    def _keep_valid_rows(
        self, per_row: NamedArrays, projections: list[Projection], max_rows: int
    ) -> tuple[NamedArrays, list[Projection]]:
        """Gather the valid rows, and as many others as make it `max_rows`."""
        valid_first = mx.argsort((~per_row["valid_rows"]).astype(mx.int32))
        self.kept_rows = kept_rows = mx.stop_gradient(valid_first[:max_rows])
        n_rows = self.n_rows

        def select(x: mx.array) -> mx.array:
            return x.reshape(n_rows, x.shape[-1])[kept_rows]

        per_row = {name: x[kept_rows] for name, x in per_row.items()}
        return per_row, [projection.select(select, max_rows) for projection in projections]

    def _flattened(self, x: mx.array) -> mx.array:
        """Reshape from (*leading, ...) to (N, *codebooks, ...)."""
        return x.reshape(self.n_rows, *self.codebooks, *x.shape[len(self.leading) :])

    def _unflattened(self, y: mx.array) -> mx.array:
        """Undo `_keep_valid_rows`, with 0 for the rows that it left out, and `_flattened`."""
        if self.kept_rows is not None:
            y = mx.zeros((self.n_rows, *y.shape[1:]), y.dtype).at[self.kept_rows].add(y)
        return y.reshape(self.leading + y.shape[1 + len(self.codebooks) :])


def _with_rows_like(first: Recipe, recipe: Recipe) -> Recipe:
    """Store a recipe that groups its codebooks into rows in another way than the first."""
    if recipe.n_rows == first.n_rows:
        return recipe
    base = recipe.whole_base()
    leaf = Operand(base, (*first.row_shape[:-1], recipe.shape[-1]))
    return Recipe(leaf, recipe.shape, base.dtype, first.n_rows, recipe.settings, leaf, base.dtype)
