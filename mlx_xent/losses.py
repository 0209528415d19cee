"""The public losses: of logits, of a head and its hidden states, and of log-probabilities."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import arguments, backends
from .backends.interface import IGNORED, INVALID
from .compat.arithmetic import nan_where
from .compat.arrays import plain_array
from .compat.autodiff import Arrays, NamedArrays
from .compat.custom_op import custom_op
from .logits.array import Logits, recipe_of, unsharded_recipe_of
from .logits.loss import loss_of_recipe
from .logits.map_rows import map_rows
from .logits.recipe import Operand, Recipe
from .logits.settings import Precompute
from .logits.shard_guard import unguarded
from .loop.row_function import RowFunction
from .rows.cross_entropy import differentiable_loss
from .rows.objective import Objective
from .rows.options import OnInvalid, Options, Reduction
from .rows.ranks import find_shard


def backend() -> str:
    """Return the back end for the default device: "metal", "cuda", "cpu" or "composed"."""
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
    max_rows: int | None = None,
) -> mx.array:
    """The cross-entropy loss, in one scan of the logits. With PyTorch's `F`, it equals::

        z = softcap * tanh(logit_scale * logits / softcap)
        loss = F.cross_entropy(z, targets, weight=class_weights, label_smoothing=...)
        loss = weights * (loss + z_loss * logsumexp(z) ** 2)

    Args:
        logits: Floating point, with the classes on `axis`, or a `Logits`.
        targets: Class indices of any integer dtype, shaped like `logits` without
            `axis`, or probabilities shaped like `logits`.
        weights: One per row. They leave the mean's denominator alone.
        axis: The class axis.
        label_smoothing: In `[0, 1)`.
        reduction: "mean" divides by the number of rows that count, or by their summed
            class weight, and is 0 when that is 0.
        ignore_index: Rows with this target have loss 0 and gradient 0, whatever they hold.
        class_weights: One per class.
        logit_scale: Applied before the cap.
        softcap: Positive, or None for no cap.
        z_loss: The weight of the squared logsumexp.
        on_invalid: Whether any other target outside the classes gives its row a NaN loss
            and gradient, or is ignored. Negative targets do not wrap.
        group: The ranks over which the class axis is split, in rank order. Class indices
            and class weights are those of the whole axis.
        max_rows: An upper bound on the rows that count. Of a `Logits`, only that many are
            projected. If more count, the result is NaN. It is needed only in a function that is
            compiled without `enable()`, since the rows are counted anywhere else.

    Returns:
        The loss in float32, or in float64 for float64 logits.
    """
    options = Options(
        label_smoothing, reduction, ignore_index, logit_scale, softcap, z_loss, on_invalid, max_rows
    )
    recipe = recipe_of("logits", logits)
    shape = logits.shape
    axis = arguments.axis(axis, len(shape))
    group = arguments.group(recipe.settings.group if group is None else group)
    if axis != len(shape) - 1 and recipe.projections:  # A chunk would not have whole rows.
        recipe = Recipe.of_stored(plain_array(unguarded(logits)), recipe.settings)
    n_rows = math.prod(shape[:axis] + shape[axis + 1 :])
    shard = find_shard(group, shape[axis], n_rows, class_weights, options)
    objective = Objective.from_arguments(
        shape, logits.dtype, axis, shard.classes, options, targets, weights, class_weights
    )
    is_plain_array = isinstance(recipe.node, Operand)
    if is_plain_array and group is None and max_rows is None:
        return differentiable_loss(objective, recipe.whole_base())
    return loss_of_recipe(recipe.with_settings(group=group), objective, shard)


def linear_cross_entropy(
    hidden: mx.array,
    head: mx.array | nn.Module,
    targets: mx.array,
    weights: mx.array | None = None,
    *,
    bias: mx.array | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
    ignore_index: int | None = -100,
    class_weights: mx.array | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    on_invalid: OnInvalid = "nan",
    group: mx.distributed.Group | None = None,
    max_logit_bytes: int | None = None,
    max_rows: int | None = None,
    precompute: Precompute | None = None,
) -> mx.array:
    """`cross_entropy(hidden @ head.T + bias, targets, ...)`, a chunk of rows at a time.

    `hidden`, `head`, `bias`, `group`, `max_logit_bytes` and `precompute` are as in `Logits`.
    The other arguments and the result are as in `cross_entropy`.
    """
    if head is None:
        arguments.reject("head", "is None", "an array or a module")
    logits = Logits(
        hidden, head, bias, group=group, max_logit_bytes=max_logit_bytes, precompute=precompute
    )
    return cross_entropy(
        logits,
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
        max_rows=max_rows,
    )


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
    options = Options(reduction=reduction, ignore_index=ignore_index, on_invalid=on_invalid)
    objective = Objective.from_arguments(
        shape, inputs.dtype, axis, shape[axis], options, targets, None, class_weights
    )
    recipe = unsharded_recipe_of("inputs", inputs)
    dtype = objective.dtype
    labels = objective.labels

    def forward(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        return {"value": _negated_scores(chunks[0], arrays["labels"], 1, dtype)}

    if recipe.projections and axis == len(shape) - 1:
        fn = RowFunction(forward, needs_float32_sum=["value"], formula=("nll", dtype))
        outputs = map_rows(
            fn,
            [recipe.with_scale_and_cap_applied()],
            {"labels": labels},
            valid_rows=labels != IGNORED,
        )
        nll = outputs["value"]
    else:
        nll = _negated_scores(plain_array(inputs), labels, axis, dtype)
    return objective.loss({"nll": nll}, objective.coefficients())


def _negated_scores(inputs: mx.array, labels: mx.array, axis: int, dtype: mx.Dtype) -> mx.array:
    """Return minus the input at each row's label. A gather leaves a kernel nothing to fuse."""
    if inputs.size == 0:
        return nan_where(labels == INVALID, dtype)

    def indices_of(labels: mx.array) -> mx.array:
        return mx.expand_dims(mx.stop_gradient(mx.maximum(labels, 0)), axis)

    def gather(arrays: NamedArrays) -> NamedArrays:
        labels = arrays["labels"]
        scores = mx.take_along_axis(arrays["inputs"], indices_of(labels), axis)
        scores = scores.squeeze(axis).astype(dtype)
        return {"nll": mx.where(labels >= 0, -scores, nan_where(labels == INVALID, dtype))}

    def scatter(arrays: NamedArrays, _: Any, cotangents: NamedArrays, __: Any) -> NamedArrays:
        """The gather's own vjp would leave an invalid row's gradient at 0, and not NaN."""
        x, labels = arrays["inputs"], arrays["labels"]
        fill = nan_where(labels == INVALID, x.dtype)
        at_label = mx.where(labels >= 0, -cotangents["nll"].astype(x.dtype), fill)
        grad = mx.broadcast_to(mx.expand_dims(fill, axis), x.shape)
        grad = mx.put_along_axis(grad, indices_of(labels), mx.expand_dims(at_label, axis), axis)
        return {"inputs": grad}

    arrays = {"inputs": inputs, "labels": labels}
    return custom_op(lambda arrays: (gather(arrays), ()), gather, arrays, scatter)["nll"]
