"""Makes one read of several: of those in a group, and of the groups in a series.

A group's read names each output and array of its i-th read `(i, name)`. Its own output "value" is
the group's `RowLoss`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float
from ..compat.autodiff import Arrays, NamedArrays
from ..heads import float16
from ..loop.chunking import ChunkSize
from ..loop.head_call import HeadCall, Projection
from ..loop.kinks import has_kinks
from ..loop.row_function import FusedKernel, RowFunction
from ..steps import sharing_results
from .flat_read import FlatRead
from .groups import Group
from .row_loss import RowLoss


def merge_group(group: Group, loss: RowLoss | None, loss_arrays: NamedArrays) -> FlatRead:
    """Return one read that gives all outputs of the group's reads from one chunk of each head."""
    flats = [read.flat for read in group.reads]
    heads = [group.heads_of(read) for read in group.reads]
    n_differentiated = len({x.read for x in group.differentiated})
    widens = n_differentiated > 1 and group.may_cancel
    merged = _MergedFunction([flat.fn for flat in flats], heads, loss, widens)

    per_row = _numbered([flat.per_row for flat in flats]) | loss_arrays
    valid_rows = _valid_rows(group)
    if valid_rows is not None:
        per_row["valid_rows"] = valid_rows
    reached = {
        j
        for flat, its_heads in zip(flats, heads, strict=True)
        for i, j in enumerate(its_heads)
        if i not in flat.stopped
    }
    chunk_size = ChunkSize.smallest([flat.chunk_size for flat in flats])
    fn = merged.row_function(_dlogits_bounds(group, loss))
    return FlatRead(
        fn=fn._replace(has_kinks=_has_kinks(group, loss)),
        projections=group.projections,
        per_row=per_row,
        shared=_numbered([flat.shared for flat in flats]),
        n_rows=group.n_rows,
        chunk_size=chunk_size.for_float32() if widens else chunk_size,
        stopped=[j for j in range(len(group.projections)) if j not in reached],
        can_join=True,
        is_float32=any(flat.is_float32 for flat in flats),
        value_dtype=accumulator(*(flat.value_dtype for flat in flats)),
        precompute=[None] * len(group.projections),
    )


def merge_series(flats: Sequence[FlatRead]) -> FlatRead:
    """Return one read with the rows of all these, which differ in nothing else."""
    first = flats[0]
    if len(flats) == 1:
        return first
    of_each_head = zip(*(flat.projections for flat in flats), strict=True)
    bounds_of_each_head = zip(*(flat.fn.dlogits_bounds for flat in flats), strict=True)
    return replace(
        first,
        fn=first.fn._replace(dlogits_bounds=[_largest(each) for each in bounds_of_each_head]),
        projections=[_one_after_another(each) for each in of_each_head],
        per_row={name: mx.concatenate([x.per_row[name] for x in flats]) for name in first.per_row},
        n_rows=sum(flat.n_rows for flat in flats),
    )


@dataclass(frozen=True)
class _MergedFunction:
    """Some row functions of the same chunks.

    Attributes:
        heads: For each function, which of the pass's chunks it takes.
        widens: Whether they get the chunks in float32, in which their gradients then meet.
    """

    fns: list[RowFunction]
    heads: list[list[int]]
    loss: RowLoss | None
    widens: bool

    def row_function(self, dlogits_bounds: list[float16.Bound | None]) -> RowFunction:
        fns = list(enumerate(self.fns))
        may_cancel: list[Any] = [(i, name) for i, fn in fns for name in fn.needs_float32_sum]
        if self.loss is not None and any(key in may_cancel for key in self.loss.outputs.values()):
            may_cancel.append("value")
        # A kernel gives the gradient of its own "value", in its first logits.
        is_first_value = self.loss is not None and self.loss.only_output == (0, "value")
        has_kernel = self.loss is None or (is_first_value and self.fns[0].kernel is not None)
        return RowFunction(
            self._forward,
            kernel=FusedKernel(self._run_kernels, self._finish) if has_kernel else None,
            dlogits_bounds=dlogits_bounds,
            has_value=self.loss is not None,
            needs_float32_sum=may_cancel,
            logit_operands={(i, name) for i, fn in fns for name in fn.logit_operands},
            columns=[(i, name) for i, fn in fns for name in fn.columns],
            writes_masked_rows=True,
            sparse_share=self.fns[0].sparse_share if is_first_value else None,
        )

    @sharing_results()
    def _forward(self, logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        if self.widens:
            logits = [z.astype(accumulator(z.dtype)) for z in logits]
        outputs = []
        for i, fn in enumerate(self.fns):
            its_arrays = _of_number(i, arrays)
            its_outputs = fn.forward([logits[j] for j in self.heads[i]], its_arrays)
            valid_rows = _rows_with_cotangent(fn, its_arrays)
            if valid_rows is not None:
                its_outputs = {k: _gradient_only_in(valid_rows, y) for k, y in its_outputs.items()}
            outputs.append(its_outputs)
        return self._with_value(_numbered(outputs), arrays)

    @sharing_results()
    def _run_kernels(
        self, logits: Arrays, arrays: NamedArrays, cotangent: mx.array | None
    ) -> tuple[NamedArrays, Any]:
        if cotangent is not None:
            if ("coefficient", 0) in arrays:
                cotangent = cotangent * arrays["coefficient", 0].squeeze(1)
            valid_rows = _rows_with_cotangent(self.fns[0], _of_number(0, arrays))
            cotangent = cotangent if valid_rows is None else mx.where(valid_rows, cotangent, 0)

        results = []
        for i, fn in enumerate(self.fns):
            arguments = [logits[j] for j in self.heads[i]], _of_number(i, arrays)
            if fn.kernel is None:
                results.append((fn.forward(*arguments), None))
            else:
                results.append(fn.kernel.run(*arguments, None if i else cotangent))
        _, dlogits = results[0]
        return _numbered([statistics for statistics, _ in results]), dlogits

    def _finish(self, statistics: NamedArrays, arrays: NamedArrays) -> NamedArrays:
        outputs = [_of_number(i, statistics) for i in range(len(self.fns))]
        for i, fn in enumerate(self.fns):
            if fn.kernel is not None:
                outputs[i] = fn.kernel.finish(outputs[i], _of_number(i, arrays))
        return self._with_value(_numbered(outputs), arrays)

    def _with_value(self, outputs: NamedArrays, arrays: NamedArrays) -> NamedArrays:
        return outputs if self.loss is None else outputs | {"value": self.loss(outputs, arrays)}


def _numbered(dicts: Sequence[NamedArrays]) -> NamedArrays:
    return {(i, name): x for i, arrays in enumerate(dicts) for name, x in arrays.items()}


def _of_number(i: int, arrays: NamedArrays) -> NamedArrays:
    return {key[1]: x for key, x in arrays.items() if isinstance(key, tuple) and key[0] == i}


def _rows_with_cotangent(fn: RowFunction, arrays: NamedArrays) -> mx.array | None:
    """Return the valid rows if the cotangents of the others may be anything, even NaN."""
    return None if fn.writes_masked_rows else arrays.get("valid_rows")


def _gradient_only_in(rows: mx.array, y: mx.array) -> mx.array:
    return mx.where(rows, y, mx.stop_gradient(y)) if is_float(y) and y.ndim == 1 else y


def _valid_rows(group: Group) -> mx.array | None:
    """Return the rows whose hidden states the pass must not set to 0.

    The loop does that to keep a NaN in an ignored row out of a parameter's gradient. A read without
    a mask of its own, such as an accuracy, needs every row that is finite.
    """
    masks = [read.flat.per_row.get("valid_rows") for read in group.reads]
    given = [mask for mask in masks if mask is not None]
    if not given:
        return None
    if len(given) < len(masks):
        projection = group.projections[group.expected.head or 0]
        hidden = mx.stop_gradient(projection.rows_of(projection.call.hidden))  # (N, H)
        given.append(mx.isfinite(hidden).all(1))
    return mx.stop_gradient(functools.reduce(mx.logical_or, given))


def _has_kinks(group: Group, loss: RowLoss | None) -> bool:
    """Whether the loss's gradient can jump. A metric beside it, such as an accuracy, has none."""
    of_reads = any(x.read.flat.fn.has_kinks for x in group.differentiated)
    return of_reads or (loss is not None and has_kinks(loss.steps))


def _dlogits_bounds(group: Group, loss: RowLoss | None) -> list[float16.Bound | None]:
    """Return the bound for each head. In float16 no term has steps, nor a coefficient above 1."""
    reads = dict.fromkeys(x.read for x in group.differentiated) or dict.fromkeys(group.reads)
    n_terms = 1 if loss is None else len(loss.terms)
    of_heads: list[list[Any]] = [[] for _ in group.projections]
    for read in reads:
        for i, j in enumerate(group.heads_of(read)):
            if i not in read.flat.stopped:
                of_heads[j].append(read.flat.fn.dlogits_bound(i))
    has_all = [bool(each) and all(x is not None for x in each) for each in of_heads]
    return [n_terms * sum(x) if ok else None for x, ok in zip(of_heads, has_all, strict=True)]


def _largest(bounds: Sequence[Any]) -> float16.Bound | None:
    if any(bound is None for bound in bounds):
        return None
    if not any(isinstance(bound, mx.array) for bound in bounds):
        return float(max(bounds))
    return mx.stack([mx.array(bound, mx.float32) for bound in bounds]).max()


def _one_after_another(projections: Sequence[Projection]) -> Projection:
    """Return the projection that has the rows of all these, whose calls have the same head."""
    calls = list(dict.fromkeys(projection.call for projection in projections))
    row_numbers = {}
    n_rows = 0
    for call in calls:
        leading = call.hidden.shape[:-1]
        row_numbers[call] = mx.arange(n_rows, n_rows + math.prod(leading)).reshape(*leading, 1)
        n_rows += math.prod(leading)
    whole = Projection(calls[0] if len(calls) == 1 else _one_call(calls), n_rows)
    if len(calls) == len(projections) and not any(p.selections for p in projections):
        return whole

    # One gather has a gradient that is linear in the rows. That of each slice would have them all.
    numbers = [projection.rows_of(row_numbers[projection.call]) for projection in projections]
    rows = mx.stop_gradient(mx.concatenate(numbers).squeeze(1))

    def select(x: mx.array) -> mx.array:
        return x.reshape(n_rows, x.shape[-1])[rows]

    return whole.select(select, len(rows), may_repeat=True)


def _one_call(calls: Sequence[HeadCall]) -> HeadCall:
    first = calls[0]
    hidden = {
        name: mx.concatenate([call.head.arrays[name].reshape(-1, x.shape[-1]) for call in calls])
        for name, x in first.head.per_row.items()
    }
    head = first.head.with_arrays(hidden)
    observers = [call.head.observer for call in calls if call.head.observer is not None]
    if observers:
        head = replace(head, observer=observers[0].joined_with(observers[1:]))
    return HeadCall.create(head, hidden["x"], first.layer, first.will_be_differentiated)
