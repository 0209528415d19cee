"""A loss and a batch iterator for mlx-lm's trainer, which project only the tokens that count."""

import warnings
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.arithmetic import ceildiv
from ..logits import Logits
from ..losses import cross_entropy
from .model_logits import logits

_DEFAULT_IGNORE_INDEX = -100
_BOUNDS_PER_SHAPE = 8
_LOGITS_OPTIONS = ("max_logit_bytes", "precompute", "sparse_gradient")


def loss(
    model: nn.Module,
    batch: mx.array,
    lengths: mx.array,
    max_rows: int | None = None,
    **options: Any,
) -> tuple[mx.array, mx.array]:
    """Return the mean loss of a batch and its number of tokens, as mlx-lm's trainer wants them.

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
    ignore_index = options.get("ignore_index")
    if ignore_index is None:
        ignore_index = _DEFAULT_IGNORE_INDEX
    ignore_index = arguments.integer("ignore_index", ignore_index)

    positions = mx.arange(1, batch.shape[1])
    is_valid = mx.logical_and(lengths[:, :1] <= positions, positions <= lengths[:, 1:])
    targets = mx.where(is_valid, batch[:, 1:].astype(mx.int64), ignore_index)
    options = {"reduction": "mean"} | options | {"ignore_index": ignore_index, "max_rows": max_rows}
    return token_losses(model, batch[:, :-1], targets, **options), (targets != ignore_index).sum()


def token_losses(model: nn.Module, inputs: mx.array, targets: mx.array, **options: Any) -> mx.array:
    """Return `cross_entropy(model(inputs), targets)`: a loss per token, 0 for a target of -100.

    `options` are those of `cross_entropy`, and `max_logit_bytes`, `precompute` and
    `sparse_gradient` of `Logits`.
    """
    arguments.array("targets", targets, arguments.array("inputs", inputs).shape, "that of inputs")
    logits_options = {name: options.pop(name) for name in _LOGITS_OPTIONS if name in options}
    result = logits(model, inputs)
    if not isinstance(result, Logits):
        raise ValueError(f"model returned a {type(result).__name__}; it needs to return logits.")
    if logits_options:
        result = result.replace(**logits_options)
    return cross_entropy(result, targets, **options)


def iterate_batches(*args: Any, **kwargs: Any) -> Iterator[tuple[mx.array, mx.array, int]]:
    """Run mlx-lm's `iterate_batches` with its arguments, and yield `(batch, lengths, max_rows)`.

    `max_rows` is rounded up to an eighth of the batch, since each new value traces the step again.
    """
    from mlx_lm.tuner import trainer

    for batch, lengths in trainer.iterate_batches(*args, **kwargs):
        last_position = batch.shape[1] - 1
        spans: Any = lengths.tolist()
        n_valid = sum(max(min(last, last_position) - max(first, 1) + 1, 0) for first, last in spans)
        if not n_valid:
            why = "its prompts fill max_seq_length, or its completions are empty"
            message = f"mlx_xent: no token of a batch counts, so its loss is 0: {why}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        n_rows = len(batch) * last_position
        granule = max(ceildiv(n_rows, _BOUNDS_PER_SHAPE), 1)
        rounded_up = max(ceildiv(n_valid, granule), 1) * granule
        yield batch, lengths, min(rounded_up, n_rows)
