"""The three steps of a vocabulary-sharded loss, for those who do their own communication.

    mine = statistics(hidden, head, targets, vocab_start=start, vocab_size=size, **options)
    everyones = ...  # gather `mine` from every shard, in the same order everywhere
    value = loss(everyones, targets, vocab_size=size, **options)
    share, grads = gradients(hidden, head, targets, everyones, vocab_start=start, ...)
    hidden_grad = ...  # sum `share` over the shards

`options` are those of `linear_cross_entropy`, from `weights` to `on_invalid`, and have to be
the same in every step. With `head=None`, `hidden` is the shard's logits.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import arguments
from .backends.interface import Statistics
from .compat.autodiff import not_differentiable
from .logits import Logits
from .logits.loss import loss_of_recipe, shard_statistics
from .rows.objective import Objective
from .rows.options import Options
from .rows.ranks import Shard, merge_messages, pack_message
from .rows.terms import terms_from_statistics

__all__ = ["gradients", "loss", "statistics"]

_USE_GRADIENTS = "sharded.statistics is not differentiable: use sharded.gradients, or pass group=."


def statistics(
    hidden: mx.array,
    head: mx.array | nn.Module | None,
    targets: mx.array,
    *,
    vocab_start: int,
    vocab_size: int,
    bias: mx.array | None = None,
    max_logit_bytes: int | None = None,
    **options: Any,
) -> mx.array:
    """Step 1: reduce the shard to 6 floats a row, or 8 with smoothing or probabilities.

    Returns an array shaped `(floats, *rows)`, to be given unchanged to the other steps.
    """
    logits = Logits(hidden, head, bias, max_logit_bytes=max_logit_bytes)
    shard = _shard(logits, vocab_start, vocab_size)
    objective = _objective(logits.shape, logits.dtype, shard.classes, targets, **options)
    recipe = logits.recipe.with_settings(group=None)
    local = shard_statistics(recipe, objective, shard)
    # The message ends with the shard's range of classes, so that the next steps can check it.
    class_range = [
        mx.full((1, *objective.shape), end, objective.dtype)
        for end in (vocab_start, vocab_start + shard.width)
    ]
    message = mx.concatenate([pack_message(local, objective.labels), *class_range])
    dependencies = [projection.call.anchor for projection in recipe.projections] or [hidden]
    return not_differentiable(message, dependencies, _USE_GRADIENTS)


def loss(
    statistics: mx.array | Sequence[mx.array], targets: mx.array, *, vocab_size: int, **options: Any
) -> mx.array:
    """Step 2: the loss from every shard's statistics, as a list or stacked on a first axis.

    It is NaN unless the shards cover the vocabulary once and were all given these targets.
    """
    messages = _stacked(statistics)
    leading = messages.shape[2:]
    classes = arguments.integer("vocab_size", vocab_size, 0)
    are_probabilities = arguments.array("targets", targets).ndim > len(leading)
    shape = (*leading, targets.shape[-1] if are_probabilities else classes)
    objective = _objective(shape, messages.dtype, classes, targets, **options)
    coefficients = objective.coefficients()
    return objective.loss(
        terms_from_statistics(_merged(messages, objective), coefficients), coefficients
    )


def gradients(
    hidden: mx.array,
    head: mx.array | nn.Module | None,
    targets: mx.array,
    statistics: mx.array | Sequence[mx.array],
    *,
    vocab_start: int,
    vocab_size: int,
    cotangent: mx.array | None = None,
    bias: mx.array | None = None,
    max_logit_bytes: int | None = None,
    **options: Any,
) -> tuple[mx.array, dict[str, Any]]:
    """Step 3: the gradients of `sum(cotangent * loss)`; by default, of the summed loss.

    Returns this shard's share of the gradient of `hidden`, and that of the head: a tree
    like a module's `trainable_parameters()`, or `{"weight": ..., "bias": ...}` for arrays.
    """
    shard = _shard(Logits(hidden, head, bias), vocab_start, vocab_size)
    messages = _stacked(statistics)
    parameters: dict[str, Any]
    if isinstance(head, nn.Module):
        parameters = head.trainable_parameters()
    else:
        parameters = {k: v for k, v in (("weight", head), ("bias", bias)) if v is not None}

    def weighted_loss(hidden: mx.array, parameters: dict[str, Any]) -> mx.array:
        layer = head.update(parameters) if isinstance(head, nn.Module) else parameters.get("weight")
        traced_bias = None if bias is None else parameters["bias"]
        logits = Logits(hidden, layer, traced_bias, max_logit_bytes=max_logit_bytes)
        objective = _objective(logits.shape, logits.dtype, shard.classes, targets, **options)
        merged = _merged(messages, objective)
        losses = loss_of_recipe(logits.recipe.with_settings(group=None), objective, shard, merged)
        if cotangent is None:
            return losses.sum()
        return (arguments.array("cotangent", cotangent, losses.shape, "the loss's") * losses).sum()

    try:
        return mx.grad(weighted_loss, argnums=(0, 1))(hidden, parameters)
    finally:
        if isinstance(head, nn.Module):
            head.update(parameters)  # It must not keep the traced arrays.


def _shard(logits: Logits, start: int, size: int) -> Shard:
    width = logits.shape[-1]
    size = arguments.integer("vocab_size", size, width)
    return Shard(width, size, arguments.integer("vocab_start", start, 0, size - width))


def _objective(
    shape: tuple[int, ...],
    dtype: mx.Dtype,
    classes: int | mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    class_weights: mx.array | None = None,
    **options: Any,
) -> Objective:
    if options.get("max_rows") is not None:
        arguments.reject("max_rows", "is given", "None here: index the rows that count first")
    axis = len(shape) - 1
    return Objective.from_arguments(
        shape, dtype, axis, classes, Options(**options), targets, weights, class_weights
    )


def _stacked(statistics: mx.array | Sequence[mx.array]) -> mx.array:
    """Return every shard's message, as one array (shards, floats, *rows)."""
    if isinstance(statistics, mx.array):
        if statistics.ndim < 2 or statistics.shape[1] not in (6, 8):
            arguments.reject(
                "statistics", f"has shape {statistics.shape}", "(shards, floats, *rows)"
            )
        return statistics
    shapes = {arguments.array("statistics", x).shape for x in statistics}
    if len(shapes) != 1:
        arguments.reject("statistics", f"has shapes {sorted(shapes)}", "arrays of one shape")
    return mx.stack(list(statistics))


def _merged(messages: mx.array, objective: Objective) -> Statistics:
    """Return the statistics of whole rows, which are NaN unless the shards fit together."""
    n_floats = 8 if objective.has_spread else 6
    shape = (len(messages), n_floats, *objective.shape)
    arguments.array("statistics", messages, shape, "every shard's for these targets and options")
    starts = mx.sort(messages[:, -2], 0)
    stops = mx.sort(messages[:, -1], 0)
    are_adjacent = (starts[1:] == stops[:-1]).all(0)
    cover_all_classes = (starts[0] == 0) & are_adjacent & (stops[-1] == objective.classes)
    return merge_messages(messages[:, :-2], objective.labels, cover_all_classes)
