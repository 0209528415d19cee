"""Runs a compiled function by the trace that projects the fewest rows.

`mx.compile` keeps a trace for each signature: the arguments' shapes, and their other values. We add
one more argument, the name of a *variant*, and so get several traces of each signature:

    all rows    It comes first, and is the one that stock MLX would have made.
    count       It returns only the counts of the masks, so `mx.compile` drops all else.
    bounded     Up to three, each of which projects some eighths of the rows (hooks/bounds.py).

A later call runs the count, and then the lowest variant that has room.

A trace freezes Python's values. So all variants are traced during the call in which stock MLX
traces, from the same random key and the same Python state (hooks/side_effects.py). They are thrown
away if anything about them is unexpected.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from ..compat.autodiff import Arrays
from ..compat.graph_state import is_traced, try_to_evaluate
from ..compat.state import Restore, save_generators, save_random_key, save_tree
from ..compat.trees import leaves_of
from ..plan.counting import PARTS, Trace
from . import side_effects
from .bounds import History, Parts

# Each trace takes time and memory, so a function gets this many beyond those of stock MLX.
MAX_EXTRA_TRACES = 128

_ALL_ROWS = "all rows"
_serial_numbers = itertools.count()

Layout = dict[int, int]  # For each slot in use, by its number, how many rows there are in all.


class State(NamedTuple):
    """The `inputs` and `outputs` that `mx.compile` was given."""

    inputs: Any
    outputs: Any


@dataclass
class Variant:
    """One call of the compiled function, and what its Python has shown if it ran.

    Attributes:
        parts: The bound of each slot, by its number.
        only_counts: Whether the function's results and its changes to the state are left out.
        may_trace: Whether the function's Python may run. If not, the call gives no counts.
        layout: It is None unless the Python ran.
        restore_randomness: It is None unless the Python ran, and can be run again alike.
        watches: Whether a run of the Python should set `find_changes`.
        find_changes: It tells what has changed in Python since before the run.
    """

    name: str
    state: State
    parts: dict[int, int] = field(default_factory=dict)
    only_counts: bool = False
    may_trace: bool = True
    layout: Layout | None = None
    restore_randomness: Restore | None = None
    watches: bool = False
    find_changes: Callable[[], side_effects.Changes] | None = None

    def trace(self, function: Any, run: Callable[[Trace], Any]) -> tuple[Any, Arrays]:
        """Call `run`, which runs `function` for `mx.compile`. Return its result and its counts."""
        if not self.may_trace:
            return None, []
        if self.watches:
            self.find_changes = side_effects.watch(function, self.state)
        restore_state = save_tree(self.state) if self.only_counts else None
        shapes_before = _shapes(self.state.inputs)
        restore_randomness = _save_randomness(self.state.inputs)

        trace = Trace(self.parts)
        result = run(trace)
        slots = trace.slots_in_use()
        self.layout = {number: slot.n_rows for number, slot in slots.items()}
        # An optimizer that sets itself up adds to the state, so this signature will not come again.
        if slots and _shapes(self.state.inputs) == shapes_before:
            self.restore_randomness = restore_randomness
        if restore_state is not None:
            restore_state()
            result = None
        return result, [slot.count for slot in slots.values()]


# This is the call that `mx.compile` is about to make, if it needs a trace.
current_variant: ContextVar[Variant | None] = ContextVar("variant", default=None)

# It calls the compiled function with the name of a variant, and returns the result and the counts.
Call = Callable[[str], tuple[Any, Arrays]]


class _Traces(NamedTuple):
    """The extra variants of one signature."""

    serial_number: int
    layout: Layout
    bounds: list[Parts]

    def counting(self, state: State, may_trace: bool) -> Variant:
        return Variant(f"{self.serial_number} count", state, only_counts=True, may_trace=may_trace)

    def bounded(self, state: State, bound: Parts) -> Variant:
        parts = dict(zip(self.layout, bound, strict=True))
        return Variant(f"{self.serial_number} {bound}", state, parts)

    def with_room_for(self, state: State, counts: Parts) -> Variant | None:
        fitting = (bound for bound in self.bounds if all(map(int.__ge__, bound, counts)))
        return next((self.bounded(state, bound) for bound in fitting), None)


class CountedTraces:
    """The variants of one function.

    Attributes:
        n_extra_traces: How many traces it has made that stock MLX would not have.
    """

    def __init__(self) -> None:
        self.n_extra_traces = 0
        self._history = History()
        self._signatures: dict[Hashable, _Traces | None] = {}  # those whose traces had counts
        self._may_count = True  # Most compiled functions have no head, and must not pay for one.

    def call(self, call: Call, arguments: Any, state: State) -> Any:
        """Return the function's result for these arguments, which `call` passes to it."""
        signature = _signature(arguments) if self._may_count else None
        self._history.note_call(is_new_signature=signature not in self._signatures)
        bounded = self._choose(call, signature, state)
        if bounded is not None:
            return _call(call, bounded)[0]

        is_new = self._may_count and signature not in self._signatures
        restore_state = save_tree(state) if is_new else None
        first = Variant(_ALL_ROWS, state, watches=self._may_count)
        result, counts = _call(call, first)
        if first.layout is not None:
            self._may_count = bool(first.layout or self._signatures)
        if not first.layout:
            return result

        bounded = self._after_new_trace(call, _signature(arguments), first, counts)
        if bounded is None or restore_state is None:
            return result
        restore_state()  # The first result is still lazy, so this call too can drop its rows.
        return _call(call, bounded)[0]

    def _choose(self, call: Call, signature: Hashable, state: State) -> Variant | None:
        """Count, and return the lowest bounded variant that has room."""
        traces = self._signatures.get(signature)
        if traces is None or not self._history.should_count():
            return None
        _, counts = _call(call, traces.counting(state, may_trace=False))
        if not counts:  # MLX has wanted a new trace, since the state or the stream has changed.
            del self._signatures[signature]
            return None
        parts = _in_parts(counts, traces.layout)
        if parts is None:
            return None
        self._history.add(parts)
        bounded = traces.with_room_for(state, parts)
        self._history.note_outcome(has_dropped_rows=bounded is not None)
        return bounded

    def _after_new_trace(
        self, call: Call, signature: Hashable, first: Variant, counts: Arrays
    ) -> Variant | None:
        """Trace the other variants, and return the lowest that has room for these counts."""
        assert first.layout is not None
        self._signatures.pop(signature, None)
        parts = _in_parts(counts, first.layout)
        if parts is None:
            return None
        self._history.add(parts)
        if first.restore_randomness is None or first.find_changes is None:
            return None
        self._signatures[signature] = None
        bounds = self._history.choose_bounds()
        is_within_limit = self.n_extra_traces + 1 + len(bounds) <= MAX_EXTRA_TRACES
        if not bounds or not is_within_limit or not _are_all_inputs(first.state):
            return None
        changes = first.find_changes()
        if not changes.can_be_undone():
            return None
        self.n_extra_traces += 1 + len(bounds)
        traces = _Traces(next(_serial_numbers), first.layout, bounds)
        if not _trace_variants(call, first, traces, changes):
            return None
        self._signatures[signature] = traces
        return traces.with_room_for(first.state, parts)


def _trace_variants(
    call: Call, first: Variant, traces: _Traces, changes: side_effects.Changes
) -> bool:
    """Make the extra traces and leave all as it was. Return whether they agree with the first."""
    assert first.restore_randomness is not None
    state = first.state
    restore_afterwards = [save_tree(state), save_random_key(), save_generators(), changes.redo]
    variants = [traces.counting(state, may_trace=True)]
    variants += [traces.bounded(state, bound) for bound in traces.bounds]
    all_counts = []
    for variant in variants:
        try:
            first.restore_randomness()
            changes.undo()
            _, counts = _call(call, variant)
            all_counts.append([count.item() for count in counts])
        except Exception:  # The function cannot be run again, which stock MLX does not ask of it.
            return False
        finally:
            for restore in restore_afterwards:
                restore()
    has_one_layout = all(variant.layout == traces.layout for variant in variants)
    return has_one_layout and all(counts == all_counts[0] for counts in all_counts)


def _call(call: Call, variant: Variant) -> tuple[Any, Arrays]:
    outer_variant = current_variant.set(variant)
    try:
        return call(variant.name)
    finally:
        current_variant.reset(outer_variant)


def _in_parts(counts: Arrays, layout: Layout) -> Parts | None:
    """Return the counts in eighths of their rows, or None inside a transform without hooks."""
    stacked = mx.stack(counts)
    if is_traced(stacked) or not try_to_evaluate(stacked):
        return None
    values: Any = stacked.tolist()
    pairs = zip(values, layout.values(), strict=True)
    return tuple(max(ceildiv(PARTS * count, n_rows), 1) for count, n_rows in pairs)


def _save_randomness(inputs: Any) -> Restore:
    """MLX's key is an input of each trace, or else a constant that all have to share."""
    restores = [save_generators()]
    if not any(leaf is mx.random.state for leaf in leaves_of(inputs)):
        restores.append(save_random_key())
    return functools.partial(_call_each, restores)


def _call_each(functions: list[Restore]) -> None:
    for function in functions:
        function()


def _are_all_inputs(state: State) -> bool:
    """An output that is no input is a constant, which the first call has changed."""
    inputs = {id(leaf) for leaf in leaves_of(state.inputs)}
    outputs = leaves_of(state.outputs)
    return all(id(x) in inputs for x in outputs if isinstance(x, mx.array) or x is mx.random.state)


def _signature(arguments: Any) -> Hashable:
    """It need not be as fine as MLX's own, since the count notices if MLX wants a new trace."""
    return tuple((x.shape, x.dtype) if isinstance(x, mx.array) else x for x in leaves_of(arguments))


def _shapes(inputs: Any) -> list[Any]:
    """Return the shapes and dtypes of the state's arrays, and its numbers."""
    leaves = [x for x in leaves_of(inputs) if isinstance(x, mx.array | int | float)]
    return [(x.shape, x.dtype) if isinstance(x, mx.array) else repr(x) for x in leaves]
