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

from . import arguments, backends, differentiable
from .backends.interface import Statistics
from .linear import modules
from .linear.projection import Projection
from .objective import Objective
from .ranks import Shard, pack, unpack
from .transforms import not_differentiable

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
    shard = _shard(hidden, head, bias, vocab_start, vocab_size)
    if head is None:
        objective, inputs = _objective(hidden, shard, targets, options), [hidden]
        rows = shard.rows(objective, mx.stop_gradient(hidden))
        local = backends.select(rows).statistics(rows)
    else:
        projection = Projection(hidden, head, bias, shard, targets, max_logit_bytes, **options)
        objective, inputs = projection.objective, list(projection.inputs.values())
        local = projection.statistics()
    bounds = [
        mx.full((1, *objective.shape), at, objective.dtype)
        for at in (vocab_start, vocab_start + shard.width)
    ]
    message = mx.concatenate([pack(local, objective.labels), *bounds])
    return not_differentiable([message], inputs, _USE_GRADIENTS)[0]


def loss(
    statistics: mx.array | Sequence[mx.array], targets: mx.array, *, vocab_size: int, **options: Any
) -> mx.array:
    """Step 2: the loss from every shard's statistics, as a list or stacked on a first axis.

    It is NaN unless the shards cover the vocabulary once and were all given these targets.
    """
    messages = _stacked(statistics)
    rows = messages.shape[2:]
    classes = arguments.integer("vocab_size", vocab_size, 0)
    is_soft = arguments.array("targets", targets).ndim > len(rows)
    shape = (*rows, targets.shape[-1] if is_soft else classes)
    objective = Objective(shape, messages.dtype, len(rows), classes, targets, **options)
    return objective.loss(objective.terms(_merged(messages, objective)))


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
    shard = _shard(hidden, head, bias, vocab_start, vocab_size)
    messages = _stacked(statistics)
    parameters: dict[str, Any]
    if isinstance(head, nn.Module):
        parameters = head.trainable_parameters()
    else:
        parameters = {k: v for k, v in (("weight", head), ("bias", bias)) if v is not None}

    def value(hidden: mx.array, parameters: dict[str, Any]) -> mx.array:
        if head is None:
            objective = _objective(hidden, shard, targets, options)
            whole = _merged(messages, objective)
            result = objective.loss(differentiable.terms(objective, shard, hidden, whole))
        else:
            mine = head.update(parameters) if isinstance(head, nn.Module) else parameters["weight"]
            my_bias = None if bias is None else parameters["bias"]
            projection = Projection(
                hidden, mine, my_bias, shard, targets, max_logit_bytes, **options
            )
            result = projection.loss(_merged(messages, projection.objective))
        if cotangent is None:
            return result.sum()
        return (arguments.array("cotangent", cotangent, result.shape, "the loss's") * result).sum()

    try:
        return mx.grad(value, argnums=(0, 1))(hidden, parameters)
    finally:
        if isinstance(head, nn.Module):
            head.update(parameters)


def _shard(hidden: mx.array, head: Any, bias: mx.array | None, start: int, size: int) -> Shard:
    if head is not None:
        width = modules.check(hidden, head, bias)
    elif bias is not None:
        arguments.reject("bias", "is given", "None when head is None")
    else:
        width = arguments.float_array("hidden", hidden).shape[-1]
    size = arguments.integer("vocab_size", size, width)
    return Shard(width, size, arguments.integer("vocab_start", start, 0, size - width))


def _objective(logits: mx.array, shard: Shard, targets: mx.array, options: Any) -> Objective:
    return Objective(logits.shape, logits.dtype, logits.ndim - 1, shard.classes, targets, **options)


def _stacked(statistics: mx.array | Sequence[mx.array]) -> mx.array:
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
    shape = (*messages.shape[:1], 8 if objective.has_spread else 6, *objective.shape)
    arguments.array("statistics", messages, shape, "every shard's for these targets and options")
    # In order, each shard has to start where the last one stopped.
    starts, stops = mx.sort(messages[:, -2], 0), mx.sort(messages[:, -1], 0)
    tiled = (starts[0] == 0) & (starts[1:] == stops[:-1]).all(0) & (stops[-1] == objective.classes)
    return unpack(messages[:, :-2], objective.labels, tiled)
