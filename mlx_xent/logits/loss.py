"""The cross-entropy as a row function of a recipe, for whole rows or for one rank's shard."""

import math
from typing import Any

import mlx.core as mx

from .. import backends
from ..backends.interface import IGNORED, Rows, Statistics
from ..compat.autodiff import Arrays, NamedArrays, array_fields
from ..heads import float16
from ..loop.row_function import FusedKernel, RowFunction
from ..rows.cross_entropy import differentiable_terms
from ..rows.objective import Objective
from ..rows.options import Options
from ..rows.ranks import Shard
from ..rows.terms import row_losses, terms_from_dict, terms_from_statistics
from .map_rows import map_rows
from .recipe import Recipe

_SHARED = ("mix", "class_weights")  # These arrays of `Rows` are the same for every chunk.


def loss_of_recipe(
    recipe: Recipe, objective: Objective, shard: Shard, merged: Statistics | None = None
) -> mx.array:
    """Return the loss that `objective` asks for. `merged` has all shards' statistics, if known."""
    if merged is None and not shard.is_whole:
        merged = shard.merge_across_ranks(
            shard_statistics(recipe, objective, shard), objective.labels
        )
    kernel_input = _KernelInput(recipe, objective, shard)
    # A row's loss is a sum of terms, each with a coefficient. Both go by the term's name.
    coefficients = objective.coefficients()
    terms = list(coefficients)
    merged_arrays = {} if merged is None else array_fields(merged)
    merged_names = list(merged_arrays)

    def forward(logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        whole = Statistics(**{k: arrays[k] for k in merged_names}) if merged_names else None
        values = differentiable_terms(kernel_input.rows(logits[0], arrays), terms, whole)
        return {"value": row_losses(values, {term: arrays[term] for term in terms})}

    def run_kernel(
        logits: Arrays, arrays: NamedArrays, cotangent: mx.array | None
    ) -> tuple[NamedArrays, Any]:
        scaled = {} if cotangent is None else {term: cotangent * arrays[term] for term in terms}
        return statistics_and_gradient(kernel_input.rows(logits[0], arrays), scaled)

    def finish(statistics: NamedArrays, arrays: NamedArrays) -> NamedArrays:
        values = terms_from_statistics(Statistics(**statistics), terms)
        return {"value": row_losses(values, {term: arrays[term] for term in terms})}

    can_fuse = merged is None and kernel_input.first_cap is None
    # A mean row can stand in for the other classes only if they have no weight in the target.
    sparse_share = None if objective.has_spread else recipe.sparse_share
    fn = RowFunction(
        forward,
        kernel=FusedKernel(run_kernel, finish) if can_fuse else None,
        dlogits_bounds=[kernel_input.dlogits_bound(coefficients)],
        sparse_share=sparse_share,
        formula=("cross_entropy", *terms, *merged_names, *kernel_input.options, sparse_share),
    )
    if merged is not None:  # The forward pass then needs no logits, so it has none at hand.
        recipe = recipe.with_settings(precompute="none")
    total = objective.options.reduction != "none"
    outputs = kernel_input.map_rows(fn, recipe, coefficients | merged_arrays, total)
    return objective.divide_if_mean(outputs["value"])


def statistics_and_gradient(
    rows: Rows, coefficients: NamedArrays
) -> tuple[NamedArrays, mx.array | None]:
    """Run the back end's kernel. Given coefficients for some `Terms`, it adds their gradient."""
    backend = backends.select(rows)
    if not coefficients:
        return array_fields(backend.statistics(rows)), None
    statistics, dlogits = backend.statistics_and_gradient(rows, terms_from_dict(coefficients))
    return array_fields(statistics), dlogits


def shard_statistics(recipe: Recipe, objective: Objective, shard: Shard) -> Statistics:
    """Return the statistics of this shard's classes, as constants."""
    kernel_input = _KernelInput(recipe, objective, shard)

    def forward(logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        rows = kernel_input.rows(mx.stop_gradient(logits[0]), arrays)
        return statistics_and_gradient(rows, {})[0]

    # A row that does not count still has statistics, which are not 0.
    fn = RowFunction(forward, has_value=False, writes_masked_rows=True)
    statistics = kernel_input.map_rows(fn, recipe, {})
    return Statistics(**{name: mx.stop_gradient(x) for name, x in statistics.items()})


def mlx_loss(
    recipe: Recipe, targets: mx.array, weights: mx.array | None = None, **options: Any
) -> mx.array:
    """Return the loss by the rules of `nn.losses.cross_entropy`, which ignores no target."""
    targets = wrapped_targets(targets, recipe.shape[-1])
    return _loss(recipe, targets, weights, Options(ignore_index=None, **options))


def mlx_loss_of_masked_rows(recipe: Recipe, targets: mx.array, mask: mx.array) -> mx.array:
    """Return each row's `mlx_loss`, as if its logits were 0 where `mask` is false."""
    classes = recipe.shape[-1]
    targets = mx.stop_gradient(mx.where(mask, wrapped_targets(targets, classes), -1))
    losses = _loss(recipe, targets, None, Options(ignore_index=-1))
    return mx.where(mask, losses, math.log(classes))


def wrapped_targets(targets: mx.array, classes: int) -> mx.array:
    """Bring every target into the classes, as MLX's gather in effect does.

    There a negative target wraps, and one outside the classes gives some other number. People mask
    that row's loss afterwards, so it has to be finite.
    """
    targets = targets.astype(mx.int64)
    targets = mx.where(targets < 0, targets + classes, targets)
    return mx.stop_gradient(mx.clip(targets, 0, classes - 1))


def _loss(
    recipe: Recipe, targets: mx.array, weights: mx.array | None, options: Options
) -> mx.array:
    classes = recipe.shape[-1]
    axis = len(recipe.shape) - 1
    objective = Objective.from_arguments(
        recipe.shape, recipe.dtype, axis, classes, options, targets, weights
    )
    return loss_of_recipe(recipe, objective, Shard(classes, classes))


class _KernelInput:
    """Makes the `Rows` that a back end takes, for each chunk of a recipe's base.

    A kernel applies one scale and one cap, so those of the recipe and of the loss are merged. If
    both have a cap, the recipe's is `first_cap`, and is applied by MLX's ops.
    """

    def __init__(self, recipe: Recipe, objective: Objective, shard: Shard) -> None:
        # The labels stand in for the logits here, which each chunk brings.
        rows = shard.localize(objective.rows(objective.labels))
        self.arrays = {name: x for name, x in array_fields(rows).items() if name != "logits"}
        self.valid_rows = objective.labels != IGNORED if objective.can_ignore else None
        self.masks = objective.masks()
        self.max_rows = objective.options.max_rows
        self.axis = 1 if recipe.projections else rows.axis
        self.is_float16 = any(p.call.hidden.dtype == mx.float16 for p in recipe.projections)

        self.total_scale = recipe.scale * rows.scale
        self.scale = self.total_scale
        self.softcap = rows.softcap
        self.first_cap: tuple[float, float] | None = None
        if recipe.softcap and rows.softcap:
            self.first_cap = (recipe.scale, recipe.softcap)
            self.scale = rows.scale
        elif recipe.softcap and rows.scale:
            self.softcap = recipe.softcap * abs(rows.scale)

    @property
    def options(self) -> tuple[Any, ...]:
        """All that `rows` takes from this object."""
        return self.axis, self.scale, self.softcap, self.first_cap

    def rows(self, z: mx.array, arrays: NamedArrays) -> Rows:
        if self.first_cap:
            scale, cap = self.first_cap
            z = cap * mx.tanh(z.astype(mx.result_type(z.dtype, mx.float32)) * (scale / cap))
        fields: dict[str, Any] = {name: arrays[name] for name in Rows._fields if name in arrays}
        return Rows(z, axis=self.axis, scale=self.scale, softcap=self.softcap, **fields)

    def map_rows(
        self, fn: RowFunction, recipe: Recipe, per_row: NamedArrays, total: bool = False
    ) -> NamedArrays:
        """Call `map_rows`, with the arrays that `rows` needs."""
        shared = {name: x for name, x in self.arrays.items() if name in _SHARED}
        per_row = per_row | {name: x for name, x in self.arrays.items() if name not in _SHARED}
        return map_rows(
            fn,
            [recipe],
            per_row,
            shared,
            valid_rows=self.valid_rows,
            masks=[] if fn.writes_masked_rows else self.masks,
            max_rows=self.max_rows,
            total=total,
        )

    def dlogits_bound(self, coefficients: NamedArrays) -> float16.Bound | None:
        if not self.is_float16:  # Nothing else needs it, and it costs some ops.
            return None
        scale = abs(self.total_scale)
        return float16.cross_entropy_bound(coefficients, self.arrays, scale, self.softcap)
