"""What is left of logits after an op along the classes: a few numbers for each row.

Each such array comes from a read, and remembers its recipe too. Where two from the same heads meet,
as in `logsumexp(z) - z[target]`, one new read gives the result. Theirs are never evaluated.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float
from ..compat.arrays import overwrite
from ..compat.autodiff import Arrays, NamedArrays
from ..compat.graph_state import is_evaluated
from ..loop.row_function import RowFunction
from ..plan.recording import Reduced, node_of, record_of, values_of
from ..steps import MAX_STEPS, Step, in_order
from . import patterns, storage
from .loss import mlx_loss, mlx_loss_of_masked_rows, wrapped_targets
from .map_rows import map_rows, values_by_chunks, with_joint_gradient
from .recipe import Operand, Recipe

# These steps give some of the logits themselves, which may then serve as thresholds.
_SELECTING_STEPS = ("max", "min", "topk", "gather", "column", "_index")
_ORDERING_STEPS = ("sort", "argsort", "partition", "argpartition", "cumsum")


@dataclass(frozen=True, eq=False)
class Provenance:
    """How a `Reduced` array was made.

    Attributes:
        recipe: It is shaped `(*leading, K)`. If K is 1, the array may lack that axis. Otherwise
            it may have any shape, but ops are only followed while it has this one.
        valid_rows: If given, the rows (N,) in whose values the logits have a part.
        read_id: It is the same object for all arrays that come from one read.
        is_as_written: Whether the recipe's steps are the program's own ops.
    """

    recipe: Recipe
    valid_rows: mx.array | None = None
    read_id: object = field(default_factory=object)
    is_as_written: bool = True


def provenance_of(x: Any) -> Provenance | None:
    """Return None for anything but a `Reduced` array that has a recipe and is not evaluated."""
    record = record_of(x)
    return None if record is None else record.provenance


def with_provenance(values: mx.array, provenance: Provenance) -> Reduced:
    return Reduced(values, node_of(values), provenance)


def is_ordered(recipe: Recipe) -> bool:
    """Whether its last axis has been sorted or summed up, so that it no longer has the classes."""
    return any(isinstance(x, Step) and x.name in _ORDERING_STEPS for x in in_order(recipe.node))


def refresh_reduced(x: Reduced) -> None:
    """Forget how it was made once it is evaluated, and use any stored outputs of its heads."""
    if record_of(x) is None:
        return
    provenance = provenance_of(x)
    if is_evaluated(x):
        x._forget()
    elif provenance is not None and all(map(storage.is_stored, provenance.recipe.projections)):
        recipe = provenance.recipe
        overwrite(x, with_joint_gradient(recipe, recipe.whole_array()).reshape(x.shape))
        x._forget()


def from_recipe(
    recipe: Recipe,
    real: mx.array,
    expects_gradient: bool = False,
    valid_rows: mx.array | None = None,
) -> mx.array | None:
    """Return the values of `real` from a read of their recipe, or None if they must be stored.

    The recipe is shaped `(*leading, K)`, even if K is 1 and `real` lacks that axis.

    With `expects_gradient`, the forward pass precomputes the gradient. That saves a matmul if the
    values are differentiated, and wastes one if they are only a metric. A log-probability always
    expects one.
    """
    recipe = recipe.with_scale_and_cap_applied()
    if not is_float(real):
        values = values_by_chunks(recipe).reshape(real.shape)
        # Indices may go into a gather of the same logits, which can then be in the same pass.
        return values if real.dtype == mx.bool_ else with_provenance(values, Provenance(recipe))
    match = patterns.match_log_probability(recipe)
    is_selection = isinstance(recipe.node, Step) and recipe.node.name in _SELECTING_STEPS
    if match is not None:
        values = _log_probability(match).astype(real.dtype)
    elif is_selection and not storage.can_agree_with_chunks(recipe):
        return None
    elif recipe.shape[-1] > 1:
        values = values_by_chunks(recipe, valid_rows)
    else:
        masks = patterns.row_masks(recipe)
        is_metric = not expects_gradient
        outputs = map_rows(
            _COLUMN, [recipe], {}, valid_rows=valid_rows, masks=masks, is_metric=is_metric
        )
        values = outputs["value"]
    return with_provenance(values.reshape(real.shape), Provenance(recipe, valid_rows))


def _log_probability(match: patterns.LogProbability) -> mx.array:
    if match.mask is None:
        loss = mlx_loss(match.logits, match.targets)
    else:
        loss = mlx_loss_of_masked_rows(match.logits, match.targets, match.mask)
    return loss if match.is_negated else -loss


def _only_column(logits: Arrays, _: NamedArrays) -> NamedArrays:
    return {"value": mx.contiguous(logits[0].squeeze(1))}  # A view would keep its whole chunk.


_COLUMN = RowFunction(
    _only_column, needs_float32_sum=["value"], writes_masked_rows=True, formula="column"
)


def from_loss(losses: mx.array, logits: Recipe, targets: mx.array) -> mx.array:
    """Give each row's cross-entropy its recipe, so that one read can serve it and a z-loss."""
    row_shape = logits.row_shape
    widened = logits.cast(accumulator(logits.dtype))
    indices = Operand(wrapped_targets(targets, row_shape[-1])[..., None], (*row_shape[:-1], 1))
    lse = Step(mx.array.logsumexp, (widened.node, -1, True), row_shape)
    score = Step(patterns.gather, (widened.node, indices), row_shape)
    recipe = replace(widened, shape=(*losses.shape, 1))
    recipe = recipe.then(Step(mx.array.__sub__, (lse, score)), widened.dtype)
    recipe = recipe.cast(losses.dtype).with_scale_and_cap_applied()
    return with_provenance(losses, Provenance(recipe, is_as_written=False))


# The rules for ops on `Reduced` arrays follow. As in ops.py, `real` is MLX's own result, and a rule
# returns an array to take its place, or None to keep it.


def elementwise(op: Callable[..., Any], real: mx.array, args: Sequence[Any]) -> mx.array | None:
    """Follow an element-wise op. If it brings two reads together, a single one replaces them."""
    # As an operand, another kind of read would be hidden from the planner, and keep its first pass.
    if any(node_of(x) and not provenance_of(x) for x in args):
        return None
    arrays = [x for x in args if provenance_of(x)]
    provenances = [provenance for provenance in map(provenance_of, arrays) if provenance]
    widest = max((p.recipe for p in provenances), key=lambda recipe: len(recipe.projections))
    leading = widest.shape[:-1]
    lacks_last_axis = real.shape == leading
    for x in (*arrays, real):
        if (x.shape if lacks_last_axis else x.shape[:-1]) != leading:
            return None
    if not all(p.recipe.fits_in_pass_of(widest) for p in provenances):
        return None
    recipe = replace(widest, shape=(*leading, 1) if lacks_last_axis else real.shape)

    def as_node(x: Any) -> Any:
        provenance = provenance_of(x)
        if provenance is not None:
            return provenance.recipe.node
        if not isinstance(x, mx.array):
            return x
        return recipe.operand(values_of(x)[..., None] if lacks_last_axis else values_of(x))

    step = Step(op, tuple(map(as_node, args)))
    if step.depth > MAX_STEPS:
        return None
    dtypes = [x.dtype for x in args if is_float(x)]
    dtypes += [dtype for p in provenances for dtype in p.recipe.dtypes]
    recipe = recipe.with_dtypes(*dtypes).then(step, real.dtype)

    masks = [p.valid_rows for p in provenances if p.valid_rows is not None]
    valid_rows = functools.reduce(mx.logical_or, masks) if len(masks) == len(provenances) else None
    read_ids = {p.read_id for p in provenances}
    if len(read_ids) > 1:
        return from_recipe(recipe, real, expects_gradient=True, valid_rows=valid_rows)
    if real.dtype == mx.bool_:
        return None
    return with_provenance(real, replace(provenances[0], recipe=recipe, valid_rows=valid_rows))


def reduce(op: Callable[..., Any], real: mx.array, x: Reduced, axes: list[int]) -> mx.array | None:
    """Follow a reduction of the K values of each row. One value a row may then be a loss."""
    provenance = provenance_of(x)
    assert provenance is not None
    recipe = provenance.recipe
    has_several_values = recipe.shape == x.shape and x.shape[-1] > 1
    if not has_several_values or axes != [x.ndim - 1]:
        return None

    step = Step(op, (recipe.node, -1, True), recipe.row_shape)
    per_row = replace(recipe, shape=(*x.shape[:-1], 1)).then(step, real.dtype)
    if op.__name__ in ("max", "min"):  # A threshold, such as the least of the top k, is no loss.
        return with_provenance(real, replace(provenance, recipe=per_row))
    return from_recipe(per_row, real, expects_gradient=True, valid_rows=provenance.valid_rows)


def reorder(
    op: Callable[..., Any], real: mx.array, x: Reduced, *args: Any, **options: Any
) -> mx.array | None:
    """Follow a sort or a partition of the K values of each row, or a gather by such an order."""
    provenance = provenance_of(x)
    assert provenance is not None
    recipe = provenance.recipe
    is_gather = op.__name__ == "take_along_axis"
    # The axis is a sort's second argument. A partition has `kth` before it, and a gather indices.
    n_before_axis = 0 if "sort" in op.__name__ else 1
    others, axes = args[:n_before_axis], [*args[n_before_axis:], *options.values()]
    has_known_arguments = len(others) == n_before_axis and not options.keys() - {"axis"}
    is_along_last = axes in ([-1], [x.ndim - 1]) or (not axes and not is_gather)
    has_its_rows = recipe.shape == x.shape and real.shape[:-1] == x.shape[:-1]
    if (
        not (has_known_arguments and is_along_last and has_its_rows)
        or provenance.valid_rows is not None
    ):
        return None
    if is_gather:
        order = provenance_of(others[0])
        if order is None or order.recipe.shape != real.shape or order.valid_rows is not None:
            return None
        if not order.recipe.fits_in_pass_of(recipe):
            return None
        recipe = recipe.with_dtypes(*order.recipe.dtypes)
        step = Step(patterns.gather, (recipe.node, order.recipe.node), recipe.row_shape)
    else:
        step = Step(op, (recipe.node, *map(int, others), -1), recipe.row_shape)
    recipe = replace(recipe, shape=real.shape).then(step, real.dtype)
    return with_provenance(real, replace(provenance, recipe=recipe))


def cast_or_reshape(real: mx.array, x: Reduced) -> mx.array | None:
    """Follow an op that gives the same values, in their order, in another dtype or shape."""
    provenance = provenance_of(x)
    assert provenance is not None
    recipe = provenance.recipe.cast(real.dtype).with_scale_and_cap_applied()
    if real.size != x.size:
        return None
    if recipe.shape[-1] == 1 and recipe.shape not in (real.shape, (*real.shape, 1)):
        has_last_axis = real.shape[-1:] == (1,)
        recipe = replace(recipe, shape=real.shape if has_last_axis else (*real.shape, 1))
    return with_provenance(real, replace(provenance, recipe=recipe))
