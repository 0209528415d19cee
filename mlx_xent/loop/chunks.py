"""One pass over the rows, with only a chunk of their logits alive at a time.

The loop knows heads, chunks, pacing and gradients, and nothing about any loss. There are N rows,
n to a chunk, and a head takes H hidden units to V classes.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from ..compat.autodiff import Arrays, Named, vjp
from ..compat.pacing import ALL, FEW, MANY, Pacer, is_a_task, reached_in_order
from ..heads.head import FLOAT16_ROOM, PER_ROW, Head, largest, power_of_two
from .weight_sum import WeightSum

_TILE = 64  # rows; matmuls work in whole tiles
_GROUP = 32  # chunks

Forward = Callable[[Arrays, Named], Named]  # (logits, arrays) -> outputs


class Kernel(NamedTuple):
    """A row function in fewer reads than autodiff would take, and fewer ops for each chunk."""

    # (logits, arrays, any cotangent of "value") -> statistics (n,), and any gradient of logits[0]
    read: Callable[[Arrays, Named, mx.array | None], tuple[Named, Any]]
    # (statistics, arrays) of all N rows -> the outputs
    finish: Callable[[Named, Named], Named] = lambda statistics, _: statistics


class RowFunction(NamedTuple):
    """What to compute from some logits (n, V) and other arrays."""

    # Its outputs have a row per row. Only the gradient of the one named "value" can be
    # precomputed. Unless it is a user's, it captures no array.
    forward: Forward
    kernel: Kernel | None = None
    # For each of the logits, a bound on a row's sum(abs(dlogits)) under cotangents up to 1, or
    # None. With it, float16 gradients use the dtype's range. Without, they are never precomputed.
    slopes: Sequence[mx.array | float | None] = ()
    has_value: bool = True  # whether there is a "value", which is a float for each row
    # The outputs whose gradient another read's may all but cancel.
    cancels: Collection[str] = ()
    # The arrays that go into the logits, as a learned gain does. Their gradients may cancel too.
    operands: Collection[Any] = ()
    fills: bool = False  # whether rows that do not count have outputs, from the arrays alone
    # Whether it is a user's: its first output is unknown, and a second pass may find others.
    is_users: bool = False
    # If the gradient of "value" may be sparse, the share of the classes that it takes exactly.
    sparse: float | None = None


class Inputs(NamedTuple):
    heads: list[Head]  # with x (N, H)
    rows: Named  # (N, ...); any "counts" (N,) is false where the heads' gradients are 0
    shared: Named  # which every chunk gets whole
    n_rows: int
    chunk_rows: int  # the most
    chunk_bytes: int


class Wanted(NamedTuple):
    """The gradients that a pass takes: those of one head's arrays, or of the function's own."""

    head: int | None = None
    names: Collection[Any] = ()


def sweep(
    fn: RowFunction, inputs: Inputs, wanted: Wanted, cotangents: Named, after: Arrays
) -> tuple[Named, "Gradients"]:
    """The gradients, and the outputs unless the pass comes `after` them and need not check them."""
    chunks, i = _slices(inputs.n_rows, inputs.chunk_rows), wanted.head
    pacer = Pacer(mx.stop_gradient(inputs.heads[0].arrays["weight"]) if inputs.heads else None)
    sums = Gradients(inputs, wanted, len(chunks), pacer)
    if (scale := _float16_scale(fn, inputs, wanted, cotangents, chunks[0].stop)) is not None:
        cotangents, sums.unscale = {name: c * scale for name, c in cotangents.items()}, 1 / scale
    share = fn.sparse if list(cotangents) == ["value"] else None
    waiting = [head.updated(pacer.after(head.per_row, after, 0)) for head in inputs.heads]
    ready = [head.for_pass(chunks[0].stop, inputs.chunk_bytes, pacer) for head in waiting]
    waits = _waits(ready, i, chunks[0].stop, sums.dw) if len(chunks) > 1 else _Waits(0, 0, 0)
    per_row = [inputs.rows, cotangents, *(head.per_row for head in inputs.heads)]
    outputs, step = list[Named](), after
    milestones: Arrays = []

    for sliced in _sliced(per_row, chunks):
        # The cotangents wait too: a gather's gradient needs nothing else, not even the logits.
        rows, given, *xs = pacer.after(sliced, step, waits.for_chunk)
        heads = [head.updated(x) for head, x in zip(ready, xs, strict=True)]
        milestones.append(next(x for arrays in (*xs, rows) for x in arrays.values()))
        if i is not None and "counts" in rows and set(wanted.names) - set(PER_ROW):
            # In a sum over the rows, a NaN would get past its row's gradient of 0.
            zeroed = {k: mx.where(rows["counts"][:, None], x, 0) for k, x in xs[i].items()}
            heads[i] = heads[i].updated(zeroed)

        projected = [head.forward() for head in heads]
        logits = [z for z, _ in projected]  # (n, V)
        logits = pacer.after(logits, logits, waits.for_logits)
        found, grads = row_gradients(fn, logits, rows | inputs.shared, wanted, given)
        grads = pacer.after(grads, grads.values(), waits.for_gradient)
        if i is not None:  # dx (n, H), and dz (n, V) for the weight's gradient
            grads, dz = heads[i].backward(projected[i][1], grads["logits"], wanted.names, share)

        step = sums.add(grads)
        if not after or fn.is_users:
            step += found.values()
            outputs.append(found)
        if sums.dw and i is not None:
            step = sums.dw.add(heads[i].arrays["x"], dz, step)  # (V, H)

    # Whichever result is evaluated first, all the chunks are then done with.
    joined = {name: mx.concatenate([o[name] for o in outputs]) for name in found if outputs}
    joined = pacer.after(joined, step, 0)
    if len(chunks) > 1:
        sums.reach_in_order(milestones)
    if joined and (kernel := _kernel(fn, wanted, cotangents)):
        joined = kernel.finish(joined, inputs.rows | inputs.shared)
    return joined, sums


def logits_of_chunks(head: Head, chunk_rows: int, chunk_bytes: int) -> mx.array:
    """All the logits (N, V), bit for bit as `sweep` computes them."""
    chunks = _slices(len(head.arrays["x"]), chunk_rows)
    ready = head.for_pass(chunks[0].stop, chunk_bytes, Pacer(head.arrays["weight"]))
    logits = [ready.updated(rows).forward()[0] for (rows,) in _sliced([head.per_row], chunks)]
    return mx.concatenate(logits)


def row_gradients(
    fn: RowFunction, logits: Arrays, arrays: Named, wanted: Wanted, cotangents: Named
) -> tuple[Named, Named]:
    """A chunk's outputs or statistics, and the gradient of its "logits" or of the wanted arrays."""
    if kernel := _kernel(fn, wanted, cotangents):
        statistics, dlogits = kernel.read(logits, arrays, cotangents.get("value"))
        return statistics, {"logits": dlogits} if wanted.names else {}
    if not wanted.names:
        return fn.forward(logits, arrays), {}
    outputs = {}

    def forward(logits: Arrays, arrays: Named) -> Named:
        outputs.update(fn.forward(logits, arrays))
        return outputs

    return outputs, chunk_vjp(forward, logits, arrays, wanted, cotangents)


def chunk_vjp(
    forward: Forward, logits: Arrays, arrays: Named, wanted: Wanted, cotangents: Named
) -> Named:
    """The gradient of a chunk's "logits", or those of the wanted arrays."""
    keys = ["logits" if i == wanted.head else ("logits", i) for i in range(len(logits))]

    def flat(a: Named) -> Named:
        return forward([a[key] for key in keys], {name: a[name] for name in arrays})

    inputs = arrays | dict(zip(keys, logits, strict=True))
    free = wanted.names if wanted.head is None else ["logits"]
    return vjp(flat, inputs, free, cotangents, is_inner=True)


def _kernel(fn: RowFunction, wanted: Wanted, cotangents: Named) -> Kernel | None:
    is_served = not wanted.names or (wanted.head == 0 and list(cotangents) == ["value"])
    return fn.kernel if is_served else None


class Gradients:
    """Those of a pass: a part for each chunk if they have a row per row, and otherwise a sum."""

    def __init__(self, inputs: Inputs, wanted: Wanted, n_chunks: int, pacer: Pacer) -> None:
        self.wanted, self.parts, self.unscale = wanted, dict[Any, Arrays](), mx.array(1.0)
        self.dw: WeightSum | None = None
        self.per_row: Collection[Any] = inputs.rows
        self.arrays = inputs.rows | inputs.shared
        if wanted.head is not None:
            head = inputs.heads[wanted.head]
            self.arrays, self.per_row = head.arrays, PER_ROW
            if head.dense in wanted.names:
                self.dw = WeightSum(head, n_chunks, inputs.chunk_bytes, pacer)

    def add(self, grads: Named) -> Arrays:
        for name, grad in grads.items():
            parts = self.parts.setdefault(name, [])
            if name in self.per_row:
                parts.append(grad)
            else:
                self.parts[name] = [sum(parts, grad.astype(mx.result_type(grad, mx.float32)))]
        return [self.parts[name][-1] for name in grads]

    def reach_in_order(self, milestones: Arrays) -> None:
        """Each sum ends a chain through all the chunks. Parts are in their order anyway."""
        for name in self.parts.keys() - self.per_row:
            self.parts[name] = reached_in_order(self.parts[name], milestones)
        if self.dw:
            self.dw.parts = reached_in_order(self.dw.parts, milestones)

    def finished(self, name: Any, factor: mx.array) -> mx.array:
        """A gradient times `factor`, which is a scalar or one per row, rounded once."""
        factor, like = factor * self.unscale, self.arrays[name]
        if self.dw and name == self.dw.head.dense:
            return self.dw.finished(factor)
        if factor.ndim:
            factor = factor.reshape(-1, *[1] * (like.ndim - 1))
        parts = self.parts[name]
        return ((mx.concatenate(parts) if like.ndim else parts[0]) * factor).astype(like.dtype)


class _Waits(NamedTuple):
    """The empty tasks after the last chunk, after this one's logits, and after their gradient."""

    for_chunk: int
    for_logits: int = FEW
    for_gradient: int = FEW


def _waits(heads: list[Head], i: int | None, n: int, dw: WeightSum | None) -> _Waits:
    """For chunks of `n` rows, where `dw` is the gradient of head `i`."""
    if not heads or (dw and dw.is_wide):
        return _Waits(ALL)
    if dw and i is not None and heads[i].is_dequantized:  # its copy takes the logits' room
        return _Waits(ALL, for_gradient=ALL)
    if dw:  # a chunk ends with two matmuls, each of which reads (n, V) and (V, H)
        return _Waits(MANY - is_a_task(2 * (n + dw.head.arrays["x"].shape[1]) * dw.head.classes))
    return _Waits(MANY - is_a_task(n * heads[0].classes))


def _float16_scale(
    fn: RowFunction, inputs: Inputs, wanted: Wanted, cotangents: Named, n: int
) -> mx.array | None:
    """The factor for the cotangents that takes float16 gradients to the top of their range."""
    if wanted.head is None or (slope := dict(enumerate(fn.slopes)).get(wanted.head)) is None:
        return None
    if (head := inputs.heads[wanted.head]).arrays["x"].dtype != mx.float16:
        return None
    bound = head.amplification() * slope
    bound *= sum(largest(mx.where(mx.isfinite(c), c, 0)) for c in cotangents.values())
    # In a long chunk, leave room to scale the other factor of a sum over its rows.
    room = min(FLOAT16_ROOM, 2.0**29 / n)
    return mx.stop_gradient(power_of_two(room / bound.astype(mx.float32)))


def _sliced(per_row: list[Named], chunks: list[slice]) -> Iterator[list[Named]]:
    """Each chunk's rows. mx.compile compares all slices of an array, so they go by groups."""

    def cut(tree: list[Named], start: int, stop: int) -> list[Named]:
        return [{name: x[start:stop] for name, x in arrays.items()} for arrays in tree]

    for group in (chunks[i : i + _GROUP] for i in range(0, len(chunks), _GROUP)):
        first = group[0].start
        rows = cut(per_row, first, group[-1].stop) if len(chunks) > _GROUP else per_row
        yield from (cut(rows, chunk.start - first, chunk.stop - first) for chunk in group)


def _slices(n_rows: int, most: int) -> list[slice]:
    """As few chunks as fit, of about the same size."""
    tile = _TILE if most >= _TILE else 1
    n_tiles = max(ceildiv(n_rows, tile), 1)
    n_chunks = 1 if n_rows <= most else ceildiv(n_tiles, most // tile)
    size = ceildiv(n_tiles, n_chunks) * tile
    return [slice(start, start + size) for start in range(0, max(n_rows, 1), size)]
