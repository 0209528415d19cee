"""The losses on logits and on log-probabilities."""

import math

import mlx.core as mx

from . import arguments, backends, differentiable
from .arithmetic import nan_where
from .backends.interface import INVALID, Terms
from .objective import Objective, OnInvalid, Reduction
from .ranks import find_shard
from .transforms import Arrays, fused


def backend() -> str:
    """The back end for the default device: "metal", "cuda", "cpu" or "composed"."""
    return backends.current().name


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
    *,
    ignore_index: int | None = -100,
    class_weights: mx.array | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    on_invalid: OnInvalid = "nan",
    group: mx.distributed.Group | None = None,
) -> mx.array:
    """The cross-entropy loss, in one read of the logits. With PyTorch's `F`, it equals::

        z = softcap * tanh(logit_scale * logits / softcap)
        loss = F.cross_entropy(z, targets, weight=class_weights, label_smoothing=...)
        loss = weights * (loss + z_loss * logsumexp(z) ** 2)

    Args:
        logits: Floating point, with the classes on `axis`.
        targets: Class indices of any integer dtype, shaped like `logits` without
            `axis`, or probabilities shaped like `logits`.
        weights: One per row. They leave the mean's denominator alone.
        axis: The class axis.
        label_smoothing: In `[0, 1)`.
        reduction: "mean" divides by the number of rows that count, or by their summed
            class weight, and is 0 when that is 0.
        ignore_index: Rows with this target have loss 0 and gradient 0, and are not read.
        class_weights: One per class.
        logit_scale: Applied before the cap.
        softcap: Positive, or None for no cap.
        z_loss: The weight of the squared logsumexp.
        on_invalid: Whether any other target outside the classes gives its row a NaN loss
            and gradient, or is ignored. Negative targets do not wrap.
        group: The ranks over which the class axis is split, in rank order. Class indices
            and class weights are those of the whole axis.

    Returns:
        The loss in float32, or in float64 for float64 logits.
    """
    shape = arguments.float_array("logits", logits).shape
    axis = arguments.axis(axis, len(shape))
    n_rows = math.prod(shape[:axis] + shape[axis + 1 :])
    shard = find_shard(arguments.group(group), shape[axis], n_rows, class_weights)
    objective = Objective(
        shape,
        logits.dtype,
        axis,
        shard.classes,
        targets,
        weights,
        label_smoothing=label_smoothing,
        reduction=reduction,
        ignore_index=ignore_index,
        class_weights=class_weights,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        on_invalid=on_invalid,
    )
    return differentiable.loss(objective, shard, logits)


def nll_loss(
    inputs: mx.array,
    targets: mx.array,
    axis: int = -1,
    reduction: Reduction = "none",
    *,
    ignore_index: int | None = -100,
    class_weights: mx.array | None = None,
    on_invalid: OnInvalid = "nan",
) -> mx.array:
    """The negative log likelihood, `-class_weights[targets] * inputs[..., targets]`.

    `inputs` are log-probabilities, and `targets` class indices. The other arguments and
    the result are as in `cross_entropy`.
    """
    shape = arguments.float_array("inputs", inputs).shape
    axis = arguments.axis(axis, len(shape))
    arguments.array("targets", targets, shape[:axis] + shape[axis + 1 :], "one for each row")
    objective = Objective(
        shape,
        inputs.dtype,
        axis,
        shape[axis],
        targets,
        reduction=reduction,
        ignore_index=ignore_index,
        class_weights=class_weights,
        on_invalid=on_invalid,
    )
    return objective.loss(Terms(_negated_score(objective, inputs), None, None))


def _negated_score(objective: Objective, inputs: mx.array) -> mx.array:
    """A gather reads one element a row, so there is nothing for a kernel to fuse."""
    axis, dtype = objective.axis, objective.dtype
    if inputs.size == 0:
        return nan_where(objective.labels == INVALID, dtype)

    def index(labels: mx.array) -> mx.array:
        return mx.expand_dims(mx.stop_gradient(mx.maximum(labels, 0)), axis)

    def gather(x: mx.array, labels: mx.array) -> Arrays:
        score = mx.take_along_axis(x, index(labels), axis).squeeze(axis).astype(dtype)
        return [mx.where(labels >= 0, -score, nan_where(labels == INVALID, dtype))]

    # The gather's own vjp would leave an invalid row's gradient at 0.
    def scatter(primals: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        x, labels = primals
        fill = nan_where(labels == INVALID, x.dtype)
        at_target = mx.where(labels >= 0, -cotangents[0].astype(x.dtype), fill)
        grad = mx.broadcast_to(mx.expand_dims(fill, axis), x.shape)
        grad = mx.put_along_axis(grad, index(labels), mx.expand_dims(at_target, axis), axis)
        return [grad, mx.zeros_like(labels)]

    return fused(gather, gather, [inputs, objective.labels], scatter)[0]
