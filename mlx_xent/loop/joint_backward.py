"""One backward pass for several reads of a half-precision head, which sums in float32.

Take `loss = z.logsumexp(-1).sum() - take(z, targets).sum()`, which is two reads, and a row whose
target has a probability of 0.998. The gradients at the target's logit are:

    of the logsumexp    0.998, which bfloat16 rounds to 0.996
    of the gather      -1
    their sum          -0.002, but -0.004 after that rounding

If each read rounds its own gradient and takes its own matmul, little but rounding error is left.
On stored logits that were cast to float32, MLX adds the two before it rounds. This pass does the
same for each chunk: it takes every read's gradient in float32, sums them, and rounds once.

The reads may have different rows of the head, and may have a row twice. So the pass runs over
*slots*. Each slot has one row of the head, and at most one row of each read:

    read 0 has the rows [4, 7]        slots        [4, 7, 4]
    read 1 has the rows [4, 4]        of read 0    [0, 1, none]
                                      of read 1    [0, none, 1]
"""

import itertools
import math
from collections.abc import Collection
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import sort_positions
from ..compat.autodiff import Arrays, NamedArrays
from ..heads.head import Head
from .backward import PendingGradient, ReadBackward
from .chunking import ChunkSize
from .chunks import PassInputs
from .row_function import FusedKernel, GradientRequest, RowFunction, run_on_chunk

_NO_ROW = -1


def reads_to_join(head: Head, pending: list[PendingGradient]) -> list[PendingGradient]:
    """Return the reads whose gradients have to be summed in one pass, which is usually none."""
    joinable = [p for p in pending if p.can_join and p.read.inputs.n_rows]
    may_cancel = any(p.needs_float32_sum for p in joinable)
    return joinable if may_join(head, len(joinable)) and may_cancel else []


def may_join(head: Head, n_reads: int) -> bool:
    """Whether so many reads of this head could lose accuracy by rounding separately."""
    is_half_precision = head.arrays["x"].itemsize <= 2
    return is_half_precision and n_reads > 1


def joint_gradients(
    head: Head, pending: list[PendingGradient], names: Collection[str]
) -> NamedArrays:
    """Return the named gradients of `head`, summed over these reads."""
    n_head_rows = math.prod(head.arrays["x"].shape[:-1])
    slot_rows, rows_of_reads = _assign_slots(head, pending)
    n_slots = n_head_rows if slot_rows is None else len(slot_rows)

    def select_slots(x: mx.array) -> mx.array:
        flat = x.reshape(n_head_rows, -1)
        return flat if slot_rows is None else flat[slot_rows]

    def summed_dlogits(logits: Arrays, chunk: NamedArrays, _: Any) -> tuple[NamedArrays, mx.array]:
        widened = logits[0].astype(mx.float32)  # (n, V)
        total = mx.array(0.0)
        for i, each in enumerate(pending):
            total += _dlogits_of_read(each, widened, chunk[i], names)
        return {}, total.astype(logits[0].dtype)

    # The joint pass is itself a read with no outputs, whose kernel gives the summed gradient.
    first = pending[0]
    head_with_norms = first.read.inputs.heads[first.head_index].with_arrays(head.arrays)
    head_of_slots = head_with_norms.with_rows(select_slots)
    per_slot: NamedArrays = dict(enumerate(rows_of_reads))
    per_slot["valid_rows"] = mx.stack(rows_of_reads).max(0) != _NO_ROW
    chunk_size = ChunkSize.smallest([_chunk_size_of(p.read) for p in pending])
    joint_read = ReadBackward(
        fn=RowFunction(lambda *_: {}, FusedKernel(summed_dlogits)),
        inputs=PassInputs([head_of_slots], per_slot, {}, n_slots, chunk_size),
        outputs={},
        cotangents={"value": mx.array(1.0)},
        precomputed=None,
        last_results=[x for p in pending for x in p.read.last_results],
    )
    of_users = [p.read for p in pending if p.read.fn.is_user_function]
    zero_or_nan = sum(read.nan_if_recompute_differs() for read in of_users)
    grads = PendingGradient(joint_read, 0, select_slots).gradients(head, names)
    return {name: (grad + zero_or_nan).astype(grad.dtype) for name, grad in grads.items()}


def _chunk_size_of(read: ReadBackward) -> ChunkSize:
    if read.fixed_inputs is not None:
        return read.fixed_inputs.chunk_size
    return read.inputs.chunk_size.for_float32()


def _dlogits_of_read(
    pending: PendingGradient, widened: mx.array, rows: mx.array, names: Collection[str]
) -> mx.array:
    """Return one read's float32 gradient (n, V) for a chunk of slots with its `rows` (n,)."""
    read = pending.read
    # A read whose passes round alike has to project its rows itself, as its other passes do.
    shared_index = pending.head_index if read.fixed_inputs is None else None
    logits = [
        widened if i == shared_index else _logits_of_rows(other, rows)
        for i, other in enumerate(read.gradient_inputs.heads)
    ]
    logits[pending.head_index] = logits[pending.head_index].astype(mx.float32)
    arrays = {name: x[rows] for name, x in read.inputs.per_row.items()} | read.inputs.shared
    cotangents = {name: c[rows] for name, c in read.cotangents_per_row().items()}
    request = GradientRequest(pending.head_index, names)
    _, grads = run_on_chunk(read.fn, logits, arrays, request, cotangents)
    return mx.where(rows[:, None] != _NO_ROW, grads["logits"], 0)


def _logits_of_rows(head: Head, rows: mx.array) -> mx.array:
    return head.with_rows(lambda x: x[rows]).metered(len(rows), is_repeat=True).logits()


def _assign_slots(head: Head, pending: list[PendingGradient]) -> tuple[mx.array | None, Arrays]:
    """Return the head's row in each slot, and for each read, its row in each slot.

    The former is None if the slots are simply the head's rows.
    """
    leading = head.arrays["x"].shape[:-1]
    n_head_rows = math.prod(leading)
    numbered = mx.arange(n_head_rows).reshape(*leading, 1)
    head_rows = [p.select_rows(numbered)[:, 0] for p in pending]  # each (N,)
    has_few_rows = sum(map(len, head_rows)) < n_head_rows
    if has_few_rows or any(p.has_repeats for p in pending):
        slot_rows, slots = _share_slots(head_rows, n_head_rows)
        n_slots = len(slot_rows)
    else:
        slot_rows, slots = None, head_rows
        n_slots = n_head_rows

    rows_of_reads = []
    for each, its_slots in zip(pending, slots, strict=True):
        rows = mx.full(n_slots, _NO_ROW)
        rows[its_slots] = mx.arange(len(its_slots))
        valid_rows = each.read.inputs.per_row.get("valid_rows")
        if valid_rows is not None:
            rows = mx.where(valid_rows[rows], rows, _NO_ROW)
        rows_of_reads.append(rows)
    return slot_rows, rows_of_reads


def _share_slots(head_rows: Arrays, n_head_rows: int) -> tuple[mx.array, Arrays]:
    """Return the head's row in each slot, and the slot of each read's rows.

    Reads share the slot of a row. If they have the row again, they share another.
    """
    keys = []
    for rows in head_rows:
        positions, first_positions = sort_positions(rows)
        earlier_uses = (positions - first_positions).astype(mx.int64)
        keys.append(rows + n_head_rows * earlier_uses)
    # In the order of the keys, the first of each run of equal ones is the slot that they share.
    positions, first_positions = sort_positions(mx.concatenate(keys))
    slot_rows = mx.concatenate(head_rows)[mx.argsort(positions)]
    ends = list(itertools.accumulate(map(len, head_rows)))
    return slot_rows, list(mx.split(first_positions, ends[:-1]))
