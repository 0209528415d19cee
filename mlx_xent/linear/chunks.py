"""One pass over the rows, with only a chunk of their logits alive at a time."""

from collections import defaultdict
from collections.abc import Collection
from typing import TypeVar

import mlx.core as mx

from .. import backends
from ..backends.interface import Rows, Statistics, Terms
from ..differentiable import spread_gradients
from ..transforms import arrays_of, with_arrays
from .heads import PER_ROW, Head, Named
from .pacing import after

PerRow = TypeVar("PerRow", Statistics, Terms)
_SPREAD_INPUTS = ("probabilities", "class_weights")
_TILE = 64  # rows; matmuls work in whole tiles

# What float16 sums over rows are scaled by, so that they stay below 65504.
_FLOAT16_DAMPING = 2.0**-8


def sweep(
    head: Head,
    rows: Rows,
    max_bytes: int,
    wanted: Collection[str] = (),
    coefficients: Terms | None = None,
    known: Statistics | None = None,
) -> tuple[Statistics, Named]:
    """The statistics of `head`'s logits, unless they are `known`, and the wanted gradients.

    `rows` describes the logits as one matrix, and its own are not used. The gradients are
    those of `sum(coefficients * terms)`; float16 ones may be returned in float32.
    """
    boost, damping = None, 1.0
    if coefficients is not None and head.dtype == mx.float16:
        coefficients, boost = _normalize(coefficients)
        damping = _FLOAT16_DAMPING

    statistics: list[Statistics] = []
    per_row: dict[str, list[mx.array]] = defaultdict(list)
    sums: Named = {}
    finished = arrays_of(known or ())
    slices = _slices(rows.labels.size, head.classes * head.dtype.size, max_bytes)
    for part in slices:
        inputs = {name: head.arrays[name][part] for name in PER_ROW if name in head.arrays}
        chunk = head.with_arrays(_after(inputs, finished))
        product = chunk.product(chunk.arrays["x"])
        chunk_rows = rows._replace(
            logits=chunk.logits(product),
            labels=rows.labels[part],
            probabilities=None if rows.probabilities is None else rows.probabilities[part],
        )
        grads: Named = {}
        if coefficients is None:
            statistics.append(backends.select(chunk_rows).statistics(chunk_rows))
        else:
            whole, grad, grads = _gradient(
                chunk_rows, _take(coefficients, part), known and _take(known, part), wanted
            )
            statistics.append(whole)
            if "class_weights" in grads:
                grads["class_weights"] += sums.get("class_weights", 0)
            grads |= chunk.backward(product, grad, wanted, sums, damping)
        for name, value in grads.items():
            if name in (*PER_ROW, "probabilities"):
                per_row[name].append(value)
            else:
                sums[name] = value
        finished = [*arrays_of(statistics[-1]), *grads.values()]

    fields = [mx.concatenate(list(f)) for f in zip(*map(arrays_of, statistics), strict=True)]
    grads = sums | {name: mx.concatenate(parts) for name, parts in per_row.items()}
    if grads:
        # Whichever result is evaluated first, the last chunk is then done with.
        tie = after if len(slices) > 1 and "weight" in grads else mx.depends
        results = tie([*fields, *grads.values()], finished)
        fields, grads = (
            results[: len(fields)],
            dict(zip(grads, results[len(fields) :], strict=True)),
        )
    if boost is not None:
        grads = {k: g / (boost * damping if k == "weight" else boost) for k, g in grads.items()}
    return known or Statistics(*fields), grads


def _gradient(
    rows: Rows, coefficients: Terms, known: Statistics | None, wanted: Collection[str]
) -> tuple[Statistics, mx.array, Named]:
    """A chunk's statistics, its logits' gradient, and the wanted ones of the other inputs."""
    if known is None:
        known, grad = backends.statistics_and_gradient(rows, coefficients)
    else:
        grad = backends.select(rows).gradient(rows, known, coefficients)
    if not any(name in wanted for name in _SPREAD_INPUTS):
        return known, grad, {}
    grads = spread_gradients(rows, known, coefficients)
    return known, grad, {name: g for name, g in grads.items() if name in wanted}


def _slices(n_rows: int, row_bytes: int, max_bytes: int) -> list[slice]:
    """As few chunks as fit, of about the same size."""
    most = max(max_bytes // max(row_bytes, 1), 1)
    tile = _TILE if most >= _TILE else 1
    n_tiles = max(-(-n_rows // tile), 1)
    n_chunks = 1 if n_rows <= most else -(-n_tiles // (most // tile))
    size = -(-n_tiles // n_chunks) * tile
    return [slice(start, start + size) for start in range(0, max(n_rows, 1), size)]


def _normalize(coefficients: Terms) -> tuple[Terms, mx.array]:
    """Bring the largest coefficient to 1: in float16, `softmax / n` underflows."""
    arrays = arrays_of(coefficients)
    largest = mx.abs(mx.concatenate([*arrays, mx.zeros(1)])).max()
    boost = 1 / mx.where(largest > 1e-30, largest, 1)
    return with_arrays(coefficients, [c * boost for c in arrays]), boost


def _take(fields: PerRow, part: slice) -> PerRow:
    return with_arrays(fields, [x[part] for x in arrays_of(fields)])


def _after(inputs: Named, finished: list[mx.array]) -> Named:
    if not finished:
        return inputs
    return dict(zip(inputs, after(list(inputs.values()), finished), strict=True))
