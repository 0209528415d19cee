"""A model's logits without storing them, and losses for mlx-lm's trainer."""

import warnings
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.arithmetic import ceildiv
from ..logits import Logits
from ..losses import cross_entropy
from .calling import logits

__all__ = ["iterate_batches", "logits", "loss", "token_losses"]

_IGNORED = -100
_BOUNDS_PER_SHAPE = 8
_OF_LOGITS = "max_logit_bytes", "precompute", "sparse_gradient"


def loss(
    model: nn.Module,
    batch: mx.array,
    lengths: mx.array,
    max_rows: int | None = None,
    **options: Any,
) -> tuple[mx.array, mx.array]:
    """The mean loss of a batch and its number of tokens, as mlx-lm's trainer wants them.

    Args:
        batch: Tokens, shaped `(sequences, length)`.
        lengths: For each sequence, the first and last position that count.
        max_rows: An upper bound on the tokens that count, such as `iterate_batches` gives.
        options: As in `token_losses`. Give them to the trainer through `functools.partial`.

    Example:
        >>> train(model, optimizer, data, loss=lm.loss, iterate_batches=lm.iterate_batches)
    """
    if arguments.array("batch", batch).ndim != 2:
        arguments.reject("batch", f"has shape {batch.shape}", "(sequences, length)")
    arguments.array("lengths", lengths, (len(batch), 2), "an offset and a length per sequence")
    position, targets = mx.arange(1, batch.shape[1]), batch[:, 1:].astype(mx.int64)
    counts = mx.logical_and(lengths[:, :1] <= position, position <= lengths[:, 1:])
    if (ignored := options.get("ignore_index")) is None:
        ignored = _IGNORED
    targets = mx.where(counts, targets, arguments.integer("ignore_index", ignored))
    options = {"reduction": "mean"} | options | {"ignore_index": ignored, "max_rows": max_rows}
    return token_losses(model, batch[:, :-1], targets, **options), (targets != ignored).sum()


def token_losses(model: nn.Module, inputs: mx.array, targets: mx.array, **options: Any) -> mx.array:
    """`cross_entropy(model(inputs), targets)`: one loss per token, and 0 for a target of -100.

    `options` are those of `cross_entropy`, and `max_logit_bytes`, `precompute` and
    `sparse_gradient` of `Logits`.
    """
    arguments.array("targets", targets, arguments.array("inputs", inputs).shape, "that of inputs")
    costs = {name: options.pop(name) for name in _OF_LOGITS if name in options}
    found = logits(model, inputs)
    if not isinstance(found, Logits):
        raise ValueError(f"model returned a {type(found).__name__}; it needs to return logits.")
    return cross_entropy(found.replace(**costs) if costs else found, targets, **options)


def iterate_batches(*args: Any, **kwargs: Any) -> Iterator[tuple[mx.array, mx.array, int]]:
    """mlx-lm's `iterate_batches`, with its arguments, yielding `(batch, lengths, max_rows)`.

    `max_rows` is rounded up to an eighth of the batch, since each new value traces the step again.
    """
    from mlx_lm.tuner import trainer

    for batch, lengths in trainer.iterate_batches(*args, **kwargs):
        last = batch.shape[1] - 1
        spans: Any = lengths.tolist()
        counted = sum(max(min(stop, last) - max(start, 1) + 1, 0) for start, stop in spans)
        if not counted:
            why = "its prompts fill max_seq_length, or its completions are empty"
            message = f"mlx_xent: no token of a batch counts, so its loss is 0: {why}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        n_rows = len(batch) * last
        step = max(ceildiv(n_rows, _BOUNDS_PER_SHAPE), 1)
        yield batch, lengths, min(max(ceildiv(counted, step), 1) * step, n_rows)
