"""From the cotangents of some reads to the gradients of the head that they share.

In half precision a read's gradient is rounded before and after its matmul. Where two reads all but
cancel, as a logsumexp and a gather do, little but that rounding would be left. So their gradients
are summed in float32, in one more pass, as they would be on stored logits.
"""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float, nan_where, places
from ..compat.autodiff import Arrays, Named, floats, tagged, untagged, vjp
from ..heads.head import PER_ROW, Head, largest
from .chunks import Gradients, Inputs, Kernel, RowFunction, Wanted, row_gradients, sweep

# A pass in float32 has several such arrays for each chunk, so its chunks are shorter.
_WIDE_SHARE = 4
_TRIAL_ROWS = 16


@dataclass
class Backward:
    """A read, once its cotangents are known."""

    fn: RowFunction
    inputs: Inputs
    outputs: Named
    cotangents: Named  # (N, ...), or a scalar for a total
    ready: Gradients | None  # what the forward pass took for a "value" cotangent of 1
    after: Arrays  # what the next pass waits for
    drew: bool  # whether `fn` drew random numbers, which a second pass cannot draw again

    def gradients(self, wanted: Wanted) -> Named:
        """From the forward pass if it took them, or else from another."""
        given, grads = self.cotangents, {}
        if self.ready and self.ready.wanted.head == wanted.head and list(given) == ["value"]:
            # The same gradient, but for a factor on each row or on all.
            names = [k for k in wanted.names if k in self.ready.wanted.names]
            names = [k for k in names if k in PER_ROW or not given["value"].ndim]
            # Until they are evaluated, the outputs keep the last sums alive.
            factor: Any = mx.depends(given["value"], list(self.outputs.values()))
            grads = {name: self.ready.finished(name, factor) for name in names}
        if missing := [name for name in wanted.names if name not in grads]:
            grads |= self._again(wanted._replace(names=missing))
        return grads

    def per_row(self) -> Named:
        """The cotangents, each shaped (N, ...)."""
        n = self.inputs.n_rows
        return {k: c if c.ndim else mx.broadcast_to(c, (n,)) for k, c in self.cotangents.items()}

    def spoiled(self, again: Named | None = None) -> mx.array:
        """NaN if a user's function is not now what it was, and otherwise 0."""
        if not self.fn.is_users:
            return mx.array(0.0)
        again = again or sweep(self.fn, self.inputs, Wanted(), {}, self.after)[0]
        pairs = [(y, self.outputs[name]) for name, y in again.items()]
        pairs += zip(self._trial(), self._trial(), strict=True) if self.inputs.n_rows else []
        return nan_where(~mx.stack([_is_close(*pair) for pair in pairs]).all(), mx.float32)

    def _trial(self) -> Arrays:
        """Gradients for a few rows of made-up logits, which differ each time if `fn` draws.

        Its outputs may not: the on-policy ratio is 1 whatever is drawn, with whichever generator.
        """
        heads, rows, shared, n_rows, chunk_rows, _ = self.inputs
        n = min(_TRIAL_ROWS, chunk_rows, n_rows)
        some = mx.arange(n) * n_rows // n
        made_up = [mx.sin(mx.arange(head.classes)).astype(head.dtype) for head in heads]
        logits = {i: mx.tile(row, (n, 1)) for i, row in enumerate(made_up)}
        arrays = tagged("z", logits) | tagged("own", {k: x[some] for k, x in rows.items()} | shared)
        ones = {name: mx.ones_like(c[some]) for name, c in self.per_row().items()}

        def forward(a: Named) -> Named:
            return self.fn.forward(list(untagged("z", a).values()), untagged("own", a))

        return list(vjp(forward, arrays, floats(arrays), ones).values())

    def _again(self, wanted: Wanted) -> Named:
        if self.drew:
            raise ValueError(
                "The function of map_logits draws random numbers, and this gradient has to call it "
                "again, which would draw others. Draw the noise outside and pass it as a row, as "
                "in map_logits(fn, logits, noise)."
            )
        fn, inputs = self.fn, self.inputs
        if wanted.head is None and any(name in fn.operands for name in wanted.names):
            widened = lambda logits: [z.astype(accumulator(z.dtype)) for z in logits]  # noqa: E731
            fn = fn._replace(forward=lambda logits, a: self.fn.forward(widened(logits), a))
            inputs = inputs._replace(chunk_rows=max(inputs.chunk_rows // _WIDE_SHARE, 1))
        again, sums = sweep(fn, inputs, wanted, self.per_row(), self.after)
        factor = 1 + self.spoiled(again)
        grads = {name: sums.finished(name, factor) for name in wanted.names}
        self.after = list(grads.values())
        return grads


class Note(NamedTuple):
    """What a read leaves for one of its heads."""

    read: Backward
    head: int
    rows_of: Callable[[mx.array], mx.array]  # from the head's rows (..., c) to the read's (N, c)
    has_repeats: bool  # whether the read may have a row twice
    cancels: bool | None  # whether to sum in float32; None if it cannot be

    def gradients(self, head: Head, names: Collection[str]) -> Named:
        grads = self.read.gradients(Wanted(self.head, names))
        for name in grads.keys() & PER_ROW:
            grads[name] = mx.vjp(self.rows_of, [head.arrays[name]], [grads[name]])[1][0]
        return grads


def head_gradients(head: Head, notes: list[Note], names: Collection[str]) -> Named:
    """The gradients of the named arrays of `head`, whose rows still have their leading axes."""
    joint = [note for note in notes if note.cancels is not None and note.read.inputs.n_rows]
    if head.arrays["x"].itemsize > 2 or len(joint) < 2 or not any(n.cancels for n in joint):
        joint = []
    parts = [note.gradients(head, names) for note in notes if all(note is not n for n in joint)]
    parts += [_jointly(head, joint, names)] if joint else []
    return {name: sum((p[name] for p in parts[1:]), parts[0][name]) for name in names if parts}


def _jointly(head: Head, notes: list[Note], names: Collection[str]) -> Named:
    """One pass over slots, each with a row of the head's and at most one of each read's."""
    leading = head.arrays["x"].shape[:-1]
    taken = every = mx.arange(n := math.prod(leading))  # (slots,)
    slots = [note.rows_of(every.reshape(*leading, 1))[:, 0] for note in notes]
    if sum(map(len, slots)) < n or any(note.has_repeats for note in notes):
        taken, slots = _slots(slots, n)

    owners = Named()  # each read's row in a slot, or -1
    for r, (note, own) in enumerate(zip(notes, slots, strict=True)):
        owner = mx.full(len(taken), -1)
        owner[own] = mx.arange(len(own))
        counts = note.read.inputs.rows.get("counts")
        owners[r] = owner if counts is None else mx.where(counts[owner], owner, -1)

    def summed(logits: Arrays, chunk: Named, _: Any) -> tuple[Named, mx.array]:
        wide, dz = logits[0].astype(mx.float32), mx.array(0.0)  # (n, V)
        for r, (read, i) in enumerate((note.read, note.head) for note in notes):
            pick = lambda x, rows=chunk[r]: x[rows]  # noqa: E731
            heads = enumerate(read.inputs.heads)
            zs = [wide if j == i else other.rows(pick).forward()[0] for j, other in heads]
            arrays = {k: pick(x) for k, x in read.inputs.rows.items()} | read.inputs.shared
            given = {k: pick(c) for k, c in read.per_row().items()}
            grad = row_gradients(read.fn, zs, arrays, Wanted(i, names), given)[1]["logits"]
            dz += mx.where(chunk[r][:, None] >= 0, grad, 0)
        return {}, dz.astype(logits[0].dtype)

    def rows_of(x: mx.array) -> mx.array:
        return x.reshape(n, -1) if taken is every else x.reshape(n, -1)[taken]

    first, after = notes[0].read.inputs, [x for note in notes for x in note.read.after]
    same = first.heads[notes[0].head].updated(head.arrays).rows(rows_of)  # it has DoRA's norms
    rows = owners | {"counts": mx.stack(list(owners.values())).max(0) >= 0}
    size = max(min(note.read.inputs.chunk_rows for note in notes) // _WIDE_SHARE, 1)
    inputs = Inputs([same], rows, {}, len(taken), size, first.chunk_bytes)
    fn, ones = RowFunction(lambda *_: {}, Kernel(summed)), {"value": mx.array(1.0)}
    whole = Note(Backward(fn, inputs, {}, ones, None, after, False), 0, rows_of, False, None)
    spoiled = sum(note.read.spoiled() for note in notes if note.read.fn.is_users)
    return {k: (g + spoiled).astype(g.dtype) for k, g in whole.gradients(head, names).items()}


def _slots(indices: Arrays, n: int) -> tuple[mx.array, Arrays]:
    """The head's row in each slot, and the slot of each read's rows.

    Reads share the slot of a row. If they have it again, they share another.
    """
    keys = [i + n * mx.subtract(*places(i)).astype(mx.int64) for i in indices]
    own, first = places(mx.concatenate(keys))
    ends = list(itertools.accumulate(map(len, indices)))
    return mx.concatenate(indices)[mx.argsort(own)], list(mx.split(first, ends[:-1]))


def _is_close(a: mx.array, b: mx.array) -> mx.array:
    """But for rounding, which `mx.compile` may do in another order in each pass."""
    if not is_float(b):  # rounding may turn a rare tie
        return (a != b).sum() <= b.size // 100
    tolerance = max(1e-4, 4 * mx.finfo(b.dtype).eps)
    error = mx.where(mx.logical_or(a == b, mx.isnan(b)), 0, mx.abs(a - b))
    return largest(error) <= tolerance * largest(mx.where(mx.isfinite(b), b, 0))
