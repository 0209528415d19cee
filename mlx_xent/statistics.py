"""What else people compute from logits: log-probabilities, entropy, argmax and the top classes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from . import arguments
from .backends.composed import scale_and_cap
from .backends.interface import ABSENT, IGNORED, INVALID, Rows, Statistics, accumulator
from .compat.arithmetic import nan_where
from .compat.autodiff import Arrays, NamedArrays
from .heads import float16
from .logits.array import unsharded_recipe_of
from .logits.loss import statistics_and_gradient
from .logits.map_rows import map_rows
from .logits.recipe import Operand, Recipe
from .logits.reduced import Provenance, with_provenance
from .loop.row_function import Forward, FusedKernel, RowFunction
from .rows.cross_entropy import differentiable_terms
from .rows.multi_target import multi_target_logprob, multi_target_stats, row_labels
from .rows.objective import Objective
from .rows.options import Options
from .rows.terms import terms_from_statistics
from .steps import Step


class TokenStats(NamedTuple):
    """Each is shaped like the logits without their last axis, but `logprob` like the targets."""

    logprob: mx.array | None
    logsumexp: mx.array
    entropy: mx.array
    argmax: mx.array


def token_stats(
    logits: mx.array,
    targets: mx.array | None = None,
    *,
    ignore_index: int | None = -100,
    max_rows: int | None = None,
) -> TokenStats:
    """Four statistics of each row, from one scan of the logits. They equal::

        logsumexp = mx.logsumexp(logits, -1)
        log_p = logits - logsumexp[..., None]
        logprob = mx.take_along_axis(log_p, targets[..., None], -1).squeeze(-1)
        entropy = -(mx.exp(log_p) * log_p).sum(-1)
        argmax = mx.argmax(logits, -1)

    Args:
        logits: Shaped `(..., classes)`.
        targets: Class indices shaped `(...)`, or `(..., K)` for several in each row, which may
            repeat. Without them, `logprob` is None.
        ignore_index: This target gives 0 and no gradient. So do all four in a row with no other.
        max_rows: As in `cross_entropy`.

    Returns:
        Three differentiable floats, and `argmax` in int32. That is the lowest index of a tie,
        and -1 where the entropy is NaN.

    Example:
        >>> stats = token_stats(logits, targets)
        >>> loss, accuracy = -stats.logprob.mean(), (stats.argmax == targets).mean()
    """
    recipe = unsharded_recipe_of("logits", logits)
    options = Options(ignore_index=ignore_index, max_rows=max_rows)
    leading = recipe.shape[:-1]
    if targets is None:
        terms = ["lse", "entropy"]
        labels = mx.full(leading, ABSENT)
    elif arguments.array("targets", targets).ndim == len(recipe.shape):
        return _stats_of_several_targets(recipe, targets, options)
    else:
        arguments.array("targets", targets, leading, "one for each row")
        terms = ["nll", "lse", "entropy"]
        labels = _labels(targets, recipe, options)
    scale, softcap = recipe.scale, recipe.softcap

    def rows_of(z: mx.array, arrays: NamedArrays) -> Rows:
        rows = Rows(z, arrays["labels"], z.ndim - 1, scale, softcap)
        return rows._replace(with_entropy=True, with_argmax=True)

    def as_outputs(values: NamedArrays) -> NamedArrays:
        """The loop precomputes the gradient of the output that is named "value"."""
        return {"value" if term == "nll" else term: x for term, x in values.items()}

    def forward(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        return as_outputs(differentiable_terms(rows_of(chunks[0], arrays), terms))

    def run_kernel(
        chunks: Arrays, arrays: NamedArrays, cotangent: mx.array | None
    ) -> tuple[NamedArrays, Any]:
        coefficients = {} if cotangent is None else {"nll": cotangent}
        return statistics_and_gradient(rows_of(chunks[0], arrays), coefficients)

    def finish(statistics: NamedArrays, arrays: NamedArrays) -> NamedArrays:
        return as_outputs(terms_from_statistics(Statistics(**statistics), terms, arrays["labels"]))

    fn = RowFunction(
        forward,
        kernel=FusedKernel(run_kernel, finish),
        dlogits_bounds=[float16.statistics_bound(scale, recipe.shape[-1])],
        has_value=targets is not None,
        needs_float32_sum=["lse"],
        sparse_share=recipe.sparse_share,
        formula=("token_stats", *terms, scale, softcap, recipe.sparse_share),
    )
    outputs = map_rows(
        fn, [recipe], {"labels": labels}, valid_rows=labels != IGNORED, max_rows=options.max_rows
    )
    logprob = None if targets is None else 0 - outputs["value"]  # A negation would give -0.0.
    return TokenStats(logprob, outputs["lse"], outputs["entropy"], outputs["argmax"])


def take(logits: mx.array, indices: mx.array) -> mx.array:
    """`mx.take_along_axis(logits, indices, -1)`, in float32.

    Args:
        logits: Shaped `(..., classes)`.
        indices: Integers shaped `(..., K)`, in which a leading axis may be 1. One that is
            outside the classes, or negative, gives NaN and no gradient.

    Example:
        >>> values, indices = top_k(teacher_logits, 64)
        >>> loss = kl_div(take(student_logits, indices), values)
    """
    recipe = _recipe_for_gathering(logits)
    leading = recipe.shape[:-1]
    shape = arguments.array("indices", indices).shape
    can_broadcast = all(n in (1, size) for n, size in zip(shape, leading, strict=False))
    if len(shape) != len(recipe.shape) or not can_broadcast:
        arguments.reject("indices", f"has shape {shape}", f"{leading} and one more axis")
    if not mx.issubdtype(indices.dtype, mx.integer):
        arguments.reject("indices", f"has dtype {indices.dtype}", "integer class indices")
    if recipe.shape[-1] == 0:
        arguments.reject("logits", f"has shape {recipe.shape}", "one with at least one class")
    labels = _labels(indices, recipe, Options(ignore_index=None))

    def forward(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        values = _gather(recipe, chunks[0], mx.maximum(arrays["labels"], 0))  # (n, K)
        is_invalid = arrays["labels"] == INVALID
        return {"elements": mx.where(is_invalid, nan_where(is_invalid, values.dtype), values)}

    per_row = {"labels": mx.broadcast_to(labels, (*leading, shape[-1]))}
    fn = _gathering_function("take", forward, recipe, shape[-1])
    return map_rows(fn, [recipe], per_row)["elements"]


def top_k(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """The `k` largest logits of each row, in float32, and their classes, in int32.

    Both are shaped `(..., k)`, with the largest first and ties in the order of their classes.
    The values are differentiable. They are all NaN in a row that has a NaN.

    Example:
        >>> values, indices = top_k(logits, 5)
        >>> top_5_accuracy = (indices == targets[..., None]).any(-1).mean()
    """
    recipe = _recipe_for_gathering(logits)
    k = arguments.integer("k", k, 1, recipe.shape[-1])

    def forward(chunks: Arrays, _: NamedArrays) -> NamedArrays:
        indices, has_nan = _top_k_indices(mx.stop_gradient(chunks[0]), k)
        values = _gather(recipe, chunks[0], indices)  # (n, k)
        return {"elements": values + nan_where(has_nan, values.dtype), "indices": indices}

    fn = _gathering_function("top_k", forward, recipe, k)._replace(has_kinks=True)
    outputs = map_rows(fn, [recipe], {})
    return outputs["elements"], outputs["indices"]


def _top_k_indices(z: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """Return the classes (..., k) of the largest logits, and whether each row (..., 1) has a NaN.

    A sort of whole rows would take ten chunks of memory. But the k largest classes lie in the k
    blocks with the largest maxima, or in the tail that fills no block.
    """
    *leading, classes = z.shape
    block = math.isqrt(classes // k)
    n_blocks = classes // block
    maxima = z[..., : n_blocks * block].reshape(*leading, n_blocks, block).max(-1)
    best_blocks = mx.sort(mx.argsort(-maxima, -1)[..., :k], -1).astype(mx.int32)  # (..., k)
    in_blocks = (best_blocks[..., None] * block + mx.arange(block)).reshape(*leading, k * block)
    in_tail = mx.broadcast_to(mx.arange(n_blocks * block, classes), (*leading, classes % block))

    contenders = mx.concatenate([in_blocks, in_tail], -1)
    their_logits = mx.take_along_axis(z, contenders, -1)
    indices = mx.take_along_axis(contenders, mx.argsort(-their_logits, -1)[..., :k], -1)
    has_nan = mx.isnan(mx.concatenate([maxima, their_logits], -1)).any(-1, keepdims=True)
    return indices, has_nan


def _stats_of_several_targets(recipe: Recipe, targets: mx.array, options: Options) -> TokenStats:
    k = targets.shape[-1]
    if targets.shape[:-1] != recipe.shape[:-1] or k == 0:
        needs = f"{recipe.shape[:-1]}, with or without one more axis of at least one class"
        arguments.reject("targets", f"has shape {targets.shape}", needs)
    labels = _labels(targets, recipe, options)  # (*leading, K)
    scale, softcap = recipe.scale, recipe.softcap

    def forward(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        return multi_target_stats(chunks[0], arrays["labels"], scale, softcap)

    bound = float16.statistics_bound(scale, recipe.shape[-1], k)
    fn = RowFunction(
        forward,
        dlogits_bounds=[bound],
        has_value=False,
        needs_float32_sum=["lse"],
        formula=("multi_target_stats", scale, softcap),
    )
    valid_rows = row_labels(labels) != IGNORED
    outputs = map_rows(
        fn, [recipe], {"labels": labels}, valid_rows=valid_rows, max_rows=options.max_rows
    )

    logprob = outputs["logprob"]
    if recipe.projections and options.max_rows is None and logprob.size:
        # With its recipe, a loss that is made of it can take its gradient in one pass.
        operand = Operand(labels, (*recipe.row_shape[:-1], k))
        step = Step(multi_target_logprob, (recipe.base, operand, scale, softcap), recipe.row_shape)
        of_logprob = replace(recipe, shape=logprob.shape).then(step, logprob.dtype)
        # That step widens its own work, so it does not make the logits count as float32.
        of_logprob = replace(of_logprob, dtypes=recipe.dtypes)
        logprob = with_provenance(logprob, Provenance(of_logprob, valid_rows.flatten()))
    return TokenStats(logprob, outputs["lse"], outputs["entropy"], outputs["argmax"])


def _labels(targets: mx.array, recipe: Recipe, options: Options) -> mx.array:
    """Check the targets, and return them with IGNORED or INVALID where they name no class."""
    classes = recipe.shape[-1]
    shape = (*targets.shape, classes)
    return Objective.from_arguments(
        shape, recipe.dtype, targets.ndim, classes, options, targets
    ).labels


def _recipe_for_gathering(logits: mx.array) -> Recipe:
    """In float32 the values are the array's own elements, so that they can serve as thresholds.

    In half precision a scale or cap is applied after the gather, in float32.
    """
    recipe = unsharded_recipe_of("logits", logits)
    return recipe if recipe.dtype.size <= 2 else recipe.with_scale_and_cap_applied()


def _gathering_function(name: str, forward: Forward, recipe: Recipe, k: int) -> RowFunction:
    bound = float16.gather_bound(recipe.scale, k)
    return RowFunction(
        forward,
        dlogits_bounds=[bound],
        has_value=False,
        needs_float32_sum=["elements"],
        formula=(name, k, recipe.scale, recipe.softcap),
    )


def _gather(recipe: Recipe, z: mx.array, indices: mx.array) -> mx.array:
    """Gather from a chunk of the base, and widen, scale and cap only what is gathered."""
    values = mx.take_along_axis(z, mx.stop_gradient(indices), -1)
    return scale_and_cap(values.astype(accumulator(z.dtype)), recipe.scale, recipe.softcap)[0]
