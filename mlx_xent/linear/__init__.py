"""The loss of a linear head, without storing its logits."""

import math

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..objective import OnInvalid, Reduction
from ..ranks import find_shard
from . import modules
from .projection import Projection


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
) -> mx.array:
    """`cross_entropy(hidden @ head.T + bias, targets, ...)`, a chunk of rows at a time.

    Args:
        hidden: Shaped `(..., hidden size)`.
        head: An array shaped `(classes, hidden size)`, or a module that stands for
            `head(hidden)` or `head.as_linear(hidden)`: a `Linear`, `AllToShardedLinear` or
            `Embedding`, quantized or not, or mlx-lm's LoRA or DoRA wrapper of one.
        bias: One per class, if `head` is an array.
        group: The ranks over which the classes are split. Each passes its shard of the
            head and the same `hidden`, whose gradient is summed over them. By default, an
            `AllToShardedLinear`'s own group.
        max_logit_bytes: The size of one chunk of logits, which holds at least one row.
            By default that of 512 rows, or 2048 on CUDA, and at least 128 MiB.

    The other arguments and the result are as in `cross_entropy`.
    """
    width = modules.check(hidden, head, bias)
    group = arguments.group(modules.own_group(head) if group is None else group)
    shard = find_shard(group, width, math.prod(hidden.shape[:-1]), class_weights)
    return Projection(
        hidden,
        head,
        bias,
        shard,
        targets,
        max_logit_bytes,
        weights=weights,
        label_smoothing=label_smoothing,
        reduction=reduction,
        ignore_index=ignore_index,
        class_weights=class_weights,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        on_invalid=on_invalid,
    ).loss()
