"""What else people read from logits: log-probabilities, entropy, argmax and the top classes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from . import arguments
from .backends.composed import scale_and_cap
from .backends.interface import ABSENT, IGNORED, INVALID, Rows, Statistics, accumulator
from .compat.arithmetic import nan_where
from .compat.autodiff import Arrays, Named
from .compat.objects import handle
from .logits.array import whole_recipe
from .logits.loss import read_rows
from .logits.reading import map_rows
from .logits.recipe import Operand, Recipe, Step
from .logits.reduced import Reading, Reduced
from .loop.chunks import Kernel, RowFunction
from .rows.cross_entropy import differentiable_terms
from .rows.multi_target import multi_target_logprob, multi_target_stats, row_labels
from .rows.objective import Objective
from .rows.options import Options
from .rows.terms import terms_from_statistics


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
    """Four statistics of each row, from one read of the logits. They equal::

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
    side = whole_recipe("logits", logits)
    options = Options(ignore_index=ignore_index, max_rows=max_rows)
    if targets is not None and arguments.array("targets", targets).ndim == len(side.shape):
        return _several(side, targets, options)
    if targets is None:
        names, labels = ["lse", "entropy"], mx.full(side.shape[:-1], ABSENT)
    else:
        arguments.array("targets", targets, side.shape[:-1], "one for each row")
        names, labels = ["nll", "lse", "entropy"], _labels(targets, side, options)

    def rows(z: mx.array, a: Named) -> Rows:
        asked = Rows(z, a["labels"], z.ndim - 1, side.scale, side.softcap)
        return asked._replace(with_entropy=True, with_argmax=True)

    def outputs(terms: Named) -> Named:
        """The loop precomputes the gradient of "value"."""
        return {"value" if name == "nll" else name: x for name, x in terms.items()}

    def forward(chunks: Arrays, a: Named) -> Named:
        return outputs(differentiable_terms(rows(chunks[0], a), names))

    def read(chunks: Arrays, a: Named, cotangent: mx.array | None) -> tuple[Named, Any]:
        return read_rows(rows(chunks[0], a), {} if cotangent is None else {"nll": cotangent})

    def finish(statistics: Named, a: Named) -> Named:
        return outputs(terms_from_statistics(Statistics(**statistics), names, a["labels"]))

    slope = 2 * side.scale * math.log(side.shape[-1] + 3)  # the entropy's is the largest
    fn = RowFunction(forward, Kernel(read, finish), [slope], targets is not None, cancels=["lse"])
    fn, counts = fn._replace(sparse=side.sparse_share), labels != IGNORED
    found = map_rows(fn, [side], {"labels": labels}, counts=counts, max_rows=options.max_rows)
    logprob = None if targets is None else 0 - found["value"]
    return TokenStats(logprob, found["lse"], found["entropy"], found["argmax"])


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
    side = _for_gathering(logits)
    leading, shape = side.shape[:-1], arguments.array("indices", indices).shape
    if len(shape) != len(side.shape) or any(n not in (1, m) for n, m in zip(shape, leading)):  # noqa: B905
        arguments.reject("indices", f"has shape {shape}", f"{leading} and one more axis")
    if not mx.issubdtype(indices.dtype, mx.integer):
        arguments.reject("indices", f"has dtype {indices.dtype}", "integer class indices")
    if side.shape[-1] == 0:
        arguments.reject("logits", f"has shape {side.shape}", "one with at least one class")
    labels = _labels(indices, side, Options(ignore_index=None))

    def forward(chunks: Arrays, a: Named) -> Named:
        values = _gather(side, chunks[0], mx.maximum(a["labels"], 0))  # (n, K)
        invalid = a["labels"] == INVALID
        return {"values": mx.where(invalid, nan_where(invalid, values.dtype), values)}

    rows = {"labels": mx.broadcast_to(labels, (*leading, shape[-1]))}
    return map_rows(_gathering(forward, side, shape[-1]), [side], rows)["values"]


def top_k(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """The `k` largest logits of each row, in float32, and their classes, in int32.

    Both are shaped `(..., k)`, with the largest first and ties in the order of their classes.
    The values are differentiable. They are all NaN in a row that has a NaN.

    Example:
        >>> values, indices = top_k(logits, 5)
        >>> top_5_accuracy = (indices == targets[..., None]).any(-1).mean()
    """
    side = _for_gathering(logits)
    classes = side.shape[-1]
    k = arguments.integer("k", k, 1, classes)
    # A sort of whole rows would take ten chunks of memory. The k largest classes lie in the k
    # blocks with the largest maxima, or in the tail that fills no block.
    size = math.isqrt(classes // k)
    n_blocks = classes // size

    def forward(chunks: Arrays, _: Named) -> Named:
        z, leading = mx.stop_gradient(chunks[0]), chunks[0].shape[:-1]
        maxima = z[..., : n_blocks * size].reshape(*leading, n_blocks, size).max(-1)
        blocks = mx.sort(mx.argsort(-maxima, -1)[..., :k], -1).astype(mx.int32)  # (n, k)
        inside = (blocks[..., None] * size + mx.arange(size)).reshape(*leading, k * size)
        tail = mx.broadcast_to(mx.arange(n_blocks * size, classes), (*leading, classes % size))
        candidates = mx.concatenate([inside, tail], -1)
        found = mx.take_along_axis(z, candidates, -1)
        indices = mx.take_along_axis(candidates, mx.argsort(-found, -1)[..., :k], -1)
        values = _gather(side, chunks[0], indices)
        has_nan = mx.isnan(mx.concatenate([maxima, found], -1)).any(-1, keepdims=True)
        return {"values": values + nan_where(has_nan, values.dtype), "indices": indices}

    found = map_rows(_gathering(forward, side, k), [side], {})
    return found["values"], found["indices"]


def _several(side: Recipe, targets: mx.array, options: Options) -> TokenStats:
    if targets.shape[:-1] != side.shape[:-1] or not (k := targets.shape[-1]):
        needs = f"{side.shape[:-1]}, with or without one more axis of at least one class"
        arguments.reject("targets", f"has shape {targets.shape}", needs)
    ids, transform = _labels(targets, side, options), (side.scale, side.softcap)

    def forward(chunks: Arrays, a: Named) -> Named:
        return multi_target_stats(chunks[0], a["ids"], *transform)

    slope = 2 * side.scale * max(math.log(side.shape[-1] + 3), k)
    fn = RowFunction(forward, None, [slope], has_value=False, cancels=["lse"])
    counts = row_labels(ids) != IGNORED
    found = map_rows(fn, [side], {"ids": ids}, counts=counts, max_rows=options.max_rows)
    logprob = found["logprob"]
    if side.projections and options.max_rows is None and logprob.size:
        # What is made of it, down to one number a row, can then take its gradient in one pass.
        step = Step(
            multi_target_logprob,
            (side.base, Operand(ids, (*side.row[:-1], k)), *transform),
            side.row,
        )
        recipe = replace(side, shape=logprob.shape).then(step, logprob.dtype)
        recipe = replace(recipe, dtypes=side.dtypes)
        logprob = Reduced(logprob, Reading(recipe, object(), counts.flatten()))
    return TokenStats(logprob, found["lse"], found["entropy"], found["argmax"])


def _labels(targets: mx.array, side: Recipe, options: Options) -> mx.array:
    shape, classes = (*targets.shape, side.shape[-1]), side.shape[-1]
    return Objective.from_arguments(
        shape, side.dtype, targets.ndim, classes, options, targets
    ).labels


def _for_gathering(logits: mx.array) -> Recipe:
    """In float32 the values are the array's own elements, so that they can serve as thresholds.

    In half precision a scale or cap is applied after the gather, in float32.
    """
    side = whole_recipe("logits", logits)
    if side.dtype.size <= 2:
        return side
    return side.unfused() if side.projections else Recipe.stored(handle(logits), side.settings)


def _gathering(forward: Callable[[Arrays, Named], Named], side: Recipe, k: int) -> RowFunction:
    return RowFunction(forward, None, [side.scale * k], has_value=False, cancels=["values"])


def _gather(side: Recipe, z: mx.array, indices: mx.array) -> mx.array:
    """Only the gathered logits are widened, scaled and capped."""
    values = mx.take_along_axis(z, mx.stop_gradient(indices), -1)
    return scale_and_cap(values.astype(accumulator(z.dtype)), side.scale, side.softcap)[0]
