"""Books the cost of some ops once they have really run.

Most of the passes that we build are dropped unevaluated, so building one must not count. Each cost
gets a *probe* instead: a tiny lazy array on which those ops depend.

- Outside `mx.compile`, the cost is booked if its probe has been evaluated.
- A trace is never evaluated itself. Its `Tally` has the costs whose probes lead to its results, and
  is booked at each call.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import mlx.core as mx

from ..compat.arithmetic import constant
from ..compat.arrays import keep_until_evaluated
from ..compat.graph_state import is_evaluated
from ..compat.graph_walk import are_behind
from .usage import HeadStats, Usage

Cost = Callable[[], tuple[HeadStats, Usage]]


@dataclass(eq=False)
class _Entry:
    probe: mx.array
    cost: Cost


class _Marker:
    """An object that dies when the op after a probe is evaluated or dropped."""


@dataclass
class Tally:
    """The costs of one call of a compiled function. MLX hands it back with each call's results."""

    costs: list[tuple[HeadStats, Usage]] = field(default_factory=list)

    def book(self) -> None:
        """Inside another trace, it becomes a part of that one."""
        trace = _current_trace.get()
        if trace is not None:
            trace.inner_costs += self.costs
            return
        with _lock:
            for stats, usage in self.costs:
                stats.usage = stats.usage.plus(usage)


@dataclass
class TraceEntries:
    """The costs that come up while a compiled function's Python runs."""

    is_seen: bool = True  # whether the hooks will see the function's calls
    entries: list[tuple[_Entry, "weakref.ref[_Marker]"]] = field(default_factory=list)
    inner_costs: list[tuple[HeadStats, Usage]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.entries or self.inner_costs)

    def tally(self, results: Sequence[mx.array]) -> Tally:
        entries = [entry for entry, _ in self.entries]
        are_used = are_behind([entry.probe for entry in entries], results) if entries else []
        used = [entry for entry, is_used in zip(entries, are_used, strict=True) if is_used]
        return Tally([*self.inner_costs, *(entry.cost() for entry in used)])

    def pass_to_caller(self) -> None:
        """Use this in place of `tally` if MLX has only run the Python, and made no trace."""
        Tally(self.inner_costs).book()
        for entry, marker in self.entries:
            _enter(entry, marker)


is_on = False  # `enable()` and `disable()` set this.

_current_trace: ContextVar[TraceEntries | None] = ContextVar("trace entries", default=None)
_lock = threading.RLock()
_waiting: dict[_Entry, "weakref.ref[_Marker]"] = {}
_finished: dict[_Entry, object] = {}  # whose markers have died


def gate(cost: Cost) -> mx.array:
    """Return a tiny array. The cost is booked if anything that depends on it is evaluated."""
    entry = _Entry(mx.stop_gradient(constant((0,), mx.float32)), cost)
    array, marker = keep_until_evaluated(entry.probe, _Marker())
    _enter(entry, marker)
    return array


@contextlib.contextmanager
def tracing(is_seen: bool = True) -> Iterator[TraceEntries]:
    trace = TraceEntries(is_seen)
    outer_trace = _current_trace.set(trace)
    try:
        yield trace
    finally:
        _current_trace.reset(outer_trace)


def is_in_unseen_trace() -> bool:
    trace = _current_trace.get()
    return trace is not None and not trace.is_seen


def settle_finished() -> None:
    """Book or forget the entries whose graphs are gone, so that they do not pile up."""
    with _lock:
        while _finished:
            entry, _ = _finished.popitem()
            if _waiting.pop(entry, None) is not None and is_evaluated(entry.probe):
                _book(entry)


def settle_all() -> None:
    """Book all that has run so far. An evaluation inside a derivative leaves its graph alive."""
    with _lock:
        settle_finished()
        for entry in list(_waiting):
            if is_evaluated(entry.probe):
                del _waiting[entry]
                _book(entry)


def _enter(entry: _Entry, marker: "weakref.ref[_Marker]") -> None:
    trace = _current_trace.get()
    if trace is not None:
        trace.entries.append((entry, marker))
    elif (alive := marker()) is not None:
        # The callback may run in the middle of an evaluation, where it must not call MLX.
        _waiting[entry] = weakref.ref(alive, functools.partial(_finished.__setitem__, entry))
    elif is_evaluated(entry.probe):
        _book(entry)


def _book(entry: _Entry) -> None:
    stats, usage = entry.cost()
    with _lock:
        stats.usage = stats.usage.plus(usage)
