"""The gradients of probability targets and of class weights.

Here they come from the spread, the term of the loss on the classes other than the target. Few
people want them, so they have no kernel. Their plain ops take up to 14 times the memory of the
logits that they work on, and so they work on a thirty-second of the rows at a time.
"""

from collections.abc import Collection
from typing import Any

import mlx.core as mx

from .. import backends
from ..backends.interface import Rows, Statistics
from ..compat.arithmetic import ceildiv
from ..compat.autodiff import NamedArrays, array_fields, named_vjp
from ..compat.pacing import Pacer, Wait
from .terms import spread_term

_MAX_CHUNKS = 32
_MIN_CHUNK_BYTES = 1 << 20


def spread_vjp(
    rows: Rows,
    whole_statistics: Statistics | None,
    cotangent: mx.array,
    wanted: Collection[str],
    is_inner: bool = False,
) -> NamedArrays:
    """Return the gradients of `sum(cotangent * spread)` in the wanted arrays of `rows`.

    If `rows` is one rank's shard, `whole_statistics` are those of all the shards together.
    `is_inner` is passed on to `named_vjp`.
    """

    def spread(arrays: dict[str, Any]) -> NamedArrays:
        local = backends.reference.statistics(rows._replace(**arrays))
        whole = local if whole_statistics is None else whole_statistics
        return {"spread": spread_term(local, whole)}

    return named_vjp(spread, array_fields(rows), wanted, {"spread": cotangent}, is_inner=is_inner)


def chunked_spread_vjp(
    rows: Rows, whole_statistics: Statistics | None, cotangent: mx.array, wanted: Collection[str]
) -> NamedArrays:
    """Return what `spread_vjp` does, in less memory. It cannot be differentiated again."""
    leading_shape = rows.labels.shape
    n_chunks = min(rows.logits.nbytes // _MIN_CHUNK_BYTES, _MAX_CHUNKS)
    is_single_row = not leading_shape
    if n_chunks < 2 or is_single_row:
        return spread_vjp(rows, whole_statistics, cotangent, wanted, is_inner=True)

    # The chunks are slices of the longest of the axes that number the rows.
    length = max(leading_shape)
    axis = leading_shape.index(length)
    logits_axis = axis if axis < rows.axis else axis + 1
    chunk_length = ceildiv(length, n_chunks)

    pacer = Pacer()
    grads = {name: mx.zeros_like(getattr(rows, name)) for name in wanted}
    for start in range(0, length, chunk_length):
        row_index = _slice_of_axis(axis, start, start + chunk_length)
        logits_index = _slice_of_axis(logits_axis, start, start + chunk_length)
        chunk: dict[str, Any] = {"logits": rows.logits[logits_index]}
        if rows.probabilities is not None:
            chunk["probabilities"] = rows.probabilities[logits_index]
        chunk["labels"] = rows.labels[row_index]
        chunk["cotangent"] = cotangent[row_index]
        # The previous chunk's temporaries have to be freed before this one's are allocated.
        chunk = pacer.after(chunk, grads.values(), Wait.FOR_THIS_WORK)

        chunk_cotangent = chunk.pop("cotangent")
        chunk_statistics = None
        if whole_statistics is not None:
            fields = {name: x[row_index] for name, x in array_fields(whole_statistics).items()}
            chunk_statistics = Statistics(**fields)
        chunk_grads = spread_vjp(
            rows._replace(**chunk), chunk_statistics, chunk_cotangent, wanted, is_inner=True
        )

        if "probabilities" in chunk_grads:
            # MLX updates the slice in place, so the whole gradient is not copied for each chunk.
            grads["probabilities"][logits_index] = chunk_grads["probabilities"]
        if "class_weights" in chunk_grads:
            grads["class_weights"] += chunk_grads["class_weights"]
    return grads


def _slice_of_axis(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    """Return the index that takes `start:stop` of this axis and all of the others."""
    return (slice(None),) * axis + (slice(start, stop),)
