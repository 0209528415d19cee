"""`Reduced`, the array that a read gives, and the recording of ops on such arrays."""

import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..compat.arrays import ArraySubclass, LiveArrays, keep_until_evaluated, overwrite, plain_array
from ..compat.graph_state import is_evaluated
from ..loop.head_call import HeadCall
from ..steps import all_in_order
from .nodes import Constant, Kind, Op, RecordedRead, Source, Value, nodes_made_from

_PLAIN_TYPES = (numbers.Real, str, type(None), type(...), mx.Dtype)

live_reduced_arrays = LiveArrays()  # those that may have a node


@dataclass(eq=False)
class Record:
    """What a `Reduced` array knows. Only the graph of its array keeps this alive.

    Attributes:
        node: How it is made from reads, for the planner.
        provenance: How it is made from a head's output, for logits/reduced.py.
    """

    node: Value | None
    provenance: Any = None


class Reduced(ArraySubclass):
    """An array like any other, except for the cost of what is made from it.

    logits/dispatch.py adds its operators and methods.
    """

    _record: Callable[[], Record | None]
    _unleased: mx.array | None  # the same values, for the ops that are recorded

    def __init__(self, values: mx.array, node: Value | None = None, provenance: Any = None) -> None:
        unleased, record = keep_until_evaluated(values_of(values), Record(node, provenance))
        super().__init__(unleased)
        self._become(unleased, record)

    def __copy__(self) -> "Reduced":
        copy = Reduced.__new__(Reduced)
        ArraySubclass.__init__(copy, values_of(self))
        copy._become(values_of(self), self._record)
        return copy

    def _become(self, unleased: mx.array, record: Callable[[], Record | None]) -> None:
        """Stand for `unleased`, behind a new lease if it has the rows of any read."""
        self._record = record
        self._unleased = unleased
        node = node_of(self)
        if node is not None:
            live_reduced_arrays.add(self)
            node.holders[id(self)] = weakref.ref(self)
        if node is None or not node.reads_of_rows:
            overwrite(self, unleased)
            return
        leased, lease = keep_until_evaluated(unleased, _Lease(weakref.ref(self)))
        overwrite(self, leased)
        for read in node.reads_of_rows:
            read.leases.append(lease)

    def _forget(self) -> None:
        self._record = lambda: None
        self._unleased = None
        live_reduced_arrays.discard(self)

    def _take_over(self, other: "Reduced") -> None:
        """Become `other`, which has the values that an edit in place has given this array."""
        self._become(values_of(other), other._record)


@dataclass(eq=False)
class _Lease:
    """Shows whether an unknown op has taken an array, as the `Lease` of a `Logits` does."""

    owner: "weakref.ref[Reduced]"


def are_rows_taken(read: RecordedRead) -> bool:
    """Whether an op that is not recorded has any values of the read's first pass."""
    leases, read.leases = read.leases, []
    for lease in leases:
        owner = _owner(lease)
        if owner is not None and record_of(owner) is not None:
            owner._become(values_of(owner), owner._record)  # It lets go of the old lease.
    still_held = [lease for lease in leases if lease() is not None]
    read.leases += still_held
    return bool(still_held)


def _owner(reference: "weakref.ref[_Lease]") -> Reduced | None:
    lease = reference()
    return None if lease is None else lease.owner()


def values_of(x: Any) -> Any:
    """Return a plain array for an op that is recorded, which must not seem to have taken `x`."""
    return plain_array(x if record_of(x) is None else x._unleased)


def record_of(x: Any) -> Record | None:
    """Return None for anything but a `Reduced` array that has not been evaluated."""
    return x._record() if isinstance(x, Reduced) else None


def node_of(x: Any) -> Value | None:
    record = record_of(x)
    return None if record is None else record.node


def reads_of_call(call: HeadCall) -> list[RecordedRead]:
    """Return those that the program may still evaluate."""
    return [read for reference in call.storage.reads if (read := reference()) is not None]


def arrays_made_from(reads: Iterable[RecordedRead]) -> list[Reduced]:
    """Return this thread's unevaluated arrays that have any of these reads behind them."""
    held = [(x(), node) for node in nodes_made_from(reads) for x in list(node.holders.values())]
    return [
        x
        for x, node in held
        if x is not None and x in live_reduced_arrays
        if node_of(x) is node and not is_evaluated(x)
    ]


def from_pass(array: mx.array, node: Value, provenance: Any = None) -> Reduced:
    """Return an array that a pass has just given for `node`, and tell the reads behind it."""
    array = node.array = values_of(array)
    result = Reduced(array, node, provenance)
    behind = all_in_order([node], lambda x: x is not node and x.is_planned_sum)
    for read in {x.read for x in behind if isinstance(x, Source)}:
        uses = read.first_uses if isinstance(node, Source) else read.later_uses
        uses.append(result._record)
    return result


def record_op(
    kind: Kind,
    fn: Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, Any],
    real: mx.array,
) -> Op | None:
    """Return the node for `real`, which is `fn(*args, **options)`, or None if we are unsure."""
    device = mx.default_device()
    nodes = [node for node in map(node_of, args) if node is not None]
    if not nodes or any(node.device != device for node in nodes) or not real.size:
        return None
    step_args = tuple(map(_as_step_argument, args))
    options = {name: _as_step_argument(x) for name, x in options.items()}
    is_unknown = any(x is NotImplemented for x in (*step_args, *options.values()))
    if is_unknown or any(isinstance(x, Value) for x in options.values()):
        return None
    op = Op(kind, fn, step_args, options, real)
    # Passes over other rows round in another way, which would decide a tie between equal logits.
    turns_into_integers = kind is Kind.CAST and not op.is_float
    may_jump = kind in (Kind.COMPARISON, Kind.UNKNOWN) or turns_into_integers
    return None if op.may_tie and may_jump else op


def _as_step_argument(x: Any) -> Any:
    """Return what later edits do not reach, or NotImplemented for an unknown kind of argument."""
    if isinstance(x, np.ndarray):
        x = mx.array(x)
    if isinstance(x, mx.array):
        return node_of(x) or Constant(plain_array(x))
    if isinstance(x, slice):
        return x if _are_plain([x.start, x.stop, x.step]) else NotImplemented
    if type(x) in (list, tuple):
        return type(x)(map(_as_step_argument, x)) if _are_plain(x) else NotImplemented
    return x if isinstance(x, _PLAIN_TYPES) else NotImplemented


def _are_plain(items: Sequence[Any]) -> bool:
    return all(
        _are_plain(x) if type(x) in (list, tuple) else isinstance(x, _PLAIN_TYPES) for x in items
    )
