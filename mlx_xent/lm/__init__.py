"""Losses for mlx-lm's models: `train(model, ..., loss=mlx_xent.lm.loss)`."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..linear import linear_cross_entropy
from ..losses import cross_entropy
from .split import Split, run

__all__ = ["loss", "token_losses"]

_IGNORED = -100


def loss(model: nn.Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    """The mean loss of a batch and its number of tokens, as mlx-lm's trainer wants them.

    Args:
        batch: Tokens, shaped `(sequences, length)`.
        lengths: For each sequence, the first and last position that count.
    """
    if arguments.array("batch", batch).ndim != 2:
        arguments.reject("batch", f"has shape {batch.shape}", "(sequences, length)")
    arguments.array("lengths", lengths, (len(batch), 2), "an offset and a length per sequence")
    position = mx.arange(1, batch.shape[1])
    counts = mx.logical_and(lengths[:, :1] <= position, position <= lengths[:, 1:])
    targets = mx.where(counts, batch[:, 1:].astype(mx.int64), _IGNORED)
    return _loss(model, batch[:, :-1], targets, reduction="mean"), counts.sum()


def token_losses(model: nn.Module, inputs: mx.array, targets: mx.array) -> mx.array:
    """`cross_entropy(model(inputs), targets)`: one loss per token, and 0 for a target of -100."""
    arguments.array("targets", targets, arguments.array("inputs", inputs).shape, "that of inputs")
    return _loss(model, inputs, targets)


def _loss(model: nn.Module, inputs: mx.array, targets: mx.array, **options: Any) -> mx.array:
    result = run(model, inputs)
    if not isinstance(result, Split):
        return cross_entropy(result, targets, **options)
    hidden, head, scale, softcap = result
    return linear_cross_entropy(
        hidden, head, targets, logit_scale=scale, softcap=softcap, **options
    )
