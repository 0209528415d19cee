"""One pass over the rows, with only a chunk of their logits alive at a time."""

from collections.abc import Collection
from typing import TypeVar

import mlx.core as mx

from .. import backends
from ..arithmetic import ceildiv
from ..backends.interface import Rows, Statistics, Terms
from ..differentiable import spread_gradients
from ..transforms import arrays_of, with_arrays
from .heads import PER_ROW, Head, Named, float16_scale
from .pacing import FEW, MANY, after

PerRow = TypeVar("PerRow", Statistics, Terms)
_TILE = 64  # rows; matmuls work in whole tiles


class Chunks:
    """The logits of `head`. `rows` describes them as one matrix; its own logits are not used."""

    def __init__(self, head: Head, rows: Rows, max_bytes: int) -> None:
        self.head, self.rows = head, rows
        self.slices = _slices(rows.labels.size, head.classes * head.dtype.size, max_bytes)

    def statistics(self) -> Statistics:
        found: list[Statistics] = []
        for part in self.slices:
            _, _, rows = self._project(part, arrays_of(found[-1]) if found else [])
            found.append(backends.select(rows).statistics(rows))
        return _concatenate(found)

    def gradients(
        self, wanted: Collection[str], coefficients: Terms, known: Statistics | None = None
    ) -> tuple[Statistics, Named]:
        """The statistics, unless they are `known`, and gradients of `sum(coefficients * terms)`."""
        x = self.head.arrays["x"]
        if x.dtype != mx.float16:
            return self._gradients(wanted, coefficients, known, None)
        # In float16, softmax / n underflows. So scale after the matmuls, in float32.
        arrays = arrays_of(coefficients)
        largest = mx.abs(mx.concatenate([*arrays, mx.zeros(1)])).max() * abs(self.rows.scale)
        scale, weight_scale = mx.where(largest > 1e-30, largest, 1), float16_scale(x)
        coefficients = with_arrays(coefficients, [c / scale for c in arrays])
        statistics, grads = self._gradients(wanted, coefficients, known, weight_scale)
        scales = {"weight": scale / weight_scale}
        return statistics, {name: g * scales.get(name, scale) for name, g in grads.items()}

    def _gradients(
        self,
        wanted: Collection[str],
        coefficients: Terms,
        known: Statistics | None,
        weight_scale: mx.array | None,
    ) -> tuple[Statistics, Named]:
        found: list[Statistics] = []
        per_row: dict[str, list[mx.array]] = {}
        sums: Named = {}
        step = arrays_of(known or ())
        for part in self.slices:
            head, product, rows = self._project(part, step)
            mine = _take(coefficients, part)
            if known is None:
                statistics, grad = backends.select(rows).statistics_and_gradient(rows, mine)
            else:
                statistics = _take(known, part)
                grad = backends.select(rows).gradient(rows, statistics, mine)
            found.append(statistics)

            (grad,) = self._after([grad], [grad], FEW)
            grads = head.backward(product, grad, wanted, sums, weight_scale)
            if "probabilities" in wanted or "class_weights" in wanted:
                spread = spread_gradients(rows, statistics, mine)
                grads |= {k: g + sums.get(k, 0) for k, g in spread.items() if k in wanted}
            for name, value in grads.items():
                if name in (*PER_ROW, "probabilities"):
                    per_row.setdefault(name, []).append(value)
                else:
                    sums[name] = value
            step = list(grads.values())

        # Whichever result is evaluated first, all the chunks are then done with.
        statistics = _concatenate(found)
        grads = sums | {name: mx.concatenate(parts) for name, parts in per_row.items()}
        results = mx.depends([*grads.values(), *arrays_of(statistics)], step)
        if "weight" in grads:  # let the last but one sum go before the last is scaled
            results = self._after(results, step, MANY + FEW)
        statistics = with_arrays(statistics, results[len(grads) :])
        return statistics, dict(zip(grads, results, strict=False))

    def _project(self, part: slice, step: list[mx.array]) -> tuple[Head, mx.array, Rows]:
        """After `step`: the head for some rows, its `x @ weight.T`, and their logits."""
        names = [name for name in PER_ROW if name in self.head.arrays]
        inputs = self._after([self.head.arrays[name][part] for name in names], step, MANY)
        head = self.head.updated(dict(zip(names, inputs, strict=True)))
        product = head.product(head.arrays["x"])
        logits = head.logits(product)
        soft = self.rows.probabilities
        rows = self.rows._replace(
            logits=self._after([logits], [logits], FEW)[0],
            labels=self.rows.labels[part],
            probabilities=None if soft is None else soft[part],
        )
        return head, product, rows

    def _after(self, arrays: list[mx.array], step: list[mx.array], tasks: int) -> list[mx.array]:
        if not step:
            return arrays
        if len(self.slices) == 1:
            return mx.depends(arrays, step)
        return after(arrays, step, tasks, self.head.arrays["weight"])


def _slices(n_rows: int, row_bytes: int, max_bytes: int) -> list[slice]:
    """As few chunks as fit, of about the same size."""
    most = max(max_bytes // max(row_bytes, 1), 1)
    tile = _TILE if most >= _TILE else 1
    n_tiles = max(ceildiv(n_rows, tile), 1)
    n_chunks = 1 if n_rows <= most else ceildiv(n_tiles, most // tile)
    size = ceildiv(n_tiles, n_chunks) * tile
    return [slice(start, start + size) for start in range(0, max(n_rows, 1), size)]


def _take(fields: PerRow, part: slice) -> PerRow:
    return with_arrays(fields, [x[part] for x in arrays_of(fields)])


def _concatenate(parts: list[Statistics]) -> Statistics:
    columns = zip(*map(arrays_of, parts), strict=True)
    return with_arrays(parts[0], [mx.concatenate(list(column)) for column in columns])
