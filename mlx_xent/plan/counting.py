"""Turns a mask into a bound on the rows that a pass has to project.

No op of MLX skips rows, so the host has to know their number. Outside `mx.compile` we evaluate the
mask and count. Inside, the mask has no values yet. Each count then becomes a `Slot` of the trace,
and hooks/counted_traces.py makes a few traces with different bounds, and picks one for each call.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import ceildiv, is_float
from ..compat.arrays import keep_until_evaluated
from ..compat.graph_state import is_evaluated, is_traced, try_to_evaluate
from ..compat.graph_walk import Graph
from ..compat.trees import leaves_of

PARTS = 8  # In a trace, a bound is a whole number of these parts of the rows.

# A mask is counted only if it is made by these ops. Any other may be a part of the model, which
# must not run twice, or a collective, which all ranks have to reach in the same order.
_CHEAP_OP_NAMES = """
    Abs Add Subtract Multiply Divide DivMod Remainder Negative Sign Power Square Sqrt Rsqrt Exp
    Expm1 Log Log2 Log10 Log1p LogAddExp Sigmoid Tanh Sin Cos Erf ErfInv Ceil Floor Round Maximum
    Minimum Select Equal NotEqual NaNEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr
    LogicalNot BitwiseAnd BitwiseOr BitwiseXor BitwiseInvert LeftShift RightShift Arange Full
    RandomBits AsType View Copy Contiguous StopGradient Depends CustomTransforms Reshape Flatten
    Unflatten ExpandDims Squeeze Transpose Broadcast AsStrided Slice SliceUpdate DynamicSlice
    DynamicSliceUpdate Split Concatenate Pad Gather GatherAxis Scatter ScatterAxis MaskedScatter Sum
    Prod Min Max And Or CumSum CumProd CumMax CumMin ArgReduce Sort ArgSort Partition ArgPartition
"""
_CHEAP_OPS = frozenset(_CHEAP_OP_NAMES.split())


@dataclass(eq=False)
class Bound:
    """How many rows a pass projects. Those that count come first, and any others fill it up."""

    counted: mx.array  # (N,) booleans
    n_rows: int

    @property
    def known_rows(self) -> int | None:
        """The `n_rows` on which a plan may depend."""
        return self.n_rows

    def covers(self, needed: mx.array | None) -> bool:
        """Whether the pass has these rows (N,) too, or all rows if that is None."""
        if needed is None:
            return False
        is_missing = mx.logical_and(needed, ~self.counted).any()
        return try_to_evaluate(is_missing) and not is_missing.item()


@dataclass(eq=False)
class Slot:
    """A count in a trace."""

    count: mx.array  # a scalar
    n_rows: int  # of all rows
    marker: "weakref.ref[Any]"  # It dies once the graph has no pass that relies on this count.


@dataclass(eq=False)
class TracedBound(Bound):
    """A bound that was chosen without seeing the mask's values."""

    slot: Slot

    @property
    def known_rows(self) -> None:
        """Every trace has to make the same plan, whatever its bounds."""
        return None

    def overflow(self) -> mx.array:
        """Return whether more rows count than fit, which the choice of the trace rules out."""
        return self.counted.sum() > self.n_rows

    def covers(self, needed: mx.array | None) -> bool:
        """Make it so: if a row is missing, the count asks for the trace that has every row."""
        if needed is None:
            self.slot.count = mx.array(self.slot.n_rows, mx.int32)
        else:
            is_missing = mx.logical_and(needed, ~self.counted).any()
            self.slot.count = mx.where(is_missing, self.slot.n_rows, self.slot.count)
        return True


class _Marker:
    """An object that only a pass's graph keeps alive."""


@dataclass
class Trace:
    """One run of a compiled function's Python.

    Attributes:
        parts: For some slots, by their number, the parts of the rows to project. Others get all.
    """

    parts: Mapping[int, int] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)

    def bound(self, counted: mx.array) -> Bound:
        n_rows = len(counted)
        n_kept = rows_in(self.parts.get(len(self.slots), PARTS), n_rows)
        count = counted.sum().astype(mx.int32)
        counted, marker = keep_until_evaluated(counted, _Marker())
        self.slots.append(Slot(count, n_rows, marker))
        return TracedBound(counted, n_kept, self.slots[-1])

    def slots_in_use(self) -> dict[int, Slot]:
        """Return the slots by their number, but for those of passes that a later plan replaced."""
        return {i: slot for i, slot in enumerate(self.slots) if slot.marker() is not None}


def rows_in(parts: int, n_rows: int) -> int:
    return ceildiv(parts * n_rows, PARTS)


@dataclass
class Counter:
    """What a thread may count, given the transforms that it is inside.

    Attributes:
        find_trace: It returns the trace that `mx.compile` is making under the hooks, if any.
        differentiated: A tree of the arguments that are being differentiated, or None if there may
            be a derivative that the hooks have not seen.
        has_lost_marks: Whether an inner derivative may have cleared their marks of tracing.
    """

    find_trace: Callable[[], Trace | None] = lambda: None
    differentiated: Any = None
    has_lost_marks: bool = False

    def inside_derivative(self, arguments: Any) -> "Counter":
        is_known = self is OUTSIDE_TRANSFORMS or self.differentiated is not None
        differentiated = (self.differentiated, arguments) if is_known else None
        return Counter(self.find_trace, differentiated, self.has_lost_marks)

    def can_count(self, mask: mx.array) -> bool:
        """Whether rows may be dropped where `mask` is 0.

        They may not if it is differentiated, since the gradient of a 0 is that row's loss. Nor if
        it has lost its mark, since evaluating it would then cut the derivative's graph.
        """
        may_be_differentiated = self.has_lost_marks or (is_float(mask) and is_traced(mask))
        if may_be_differentiated and self.differentiated is None:
            return False
        if not may_be_differentiated and not is_traced(mask) and is_evaluated(mask):
            return True
        graph = Graph(mask, self._differentiated_arrays if may_be_differentiated else ())
        is_cheap = all(name in _CHEAP_OPS or _is_fused(name) for name in graph.op_names())
        return is_cheap and not graph.has_marked()

    def is_differentiated(self, x: mx.array, is_likely: bool) -> bool:
        """Whether the gradient of `x` will be wanted. A wrong answer costs only time.

        Every argument of a derivative is traced, so only the graph can tell. Outside a trace,
        reading a model's whole graph in every step is not worth it for what `is_likely` anyway.
        """
        if not is_traced(x):
            return False
        if self.differentiated is None or (is_likely and self.find_trace() is None):
            return True
        return Graph(x, self._differentiated_arrays).has_marked(unless_behind=["StopGradient"])

    def differentiated_among(self, arrays: Mapping[str, mx.array]) -> list[str] | None:
        """Return the names of those that a gradient reaches, or None if that cannot be seen."""
        if self.differentiated is None:
            return None
        graphs = {name: Graph(x, self._differentiated_arrays) for name, x in arrays.items()}
        return [name for name in arrays if graphs[name].has_marked(unless_behind=["StopGradient"])]

    def bound(self, counted: mx.array) -> Bound | None:
        """Return a bound for these rows (N,), or None for all. They must be fit for `can_count`."""
        counted = mx.stop_gradient(counted)
        count = counted.sum()
        if try_to_evaluate(count):
            n_kept = max(int(count), 1)
            return Bound(counted, n_kept) if n_kept < len(counted) else None
        trace = self.find_trace()
        return None if trace is None else trace.bound(counted)

    @functools.cached_property
    def _differentiated_arrays(self) -> list[mx.array]:
        return [x for x in leaves_of(self.differentiated) if isinstance(x, mx.array)]


def _is_fused(op_name: str) -> bool:
    """`mx.compile` fuses only element-wise ops, and scatters show their reduction."""
    return op_name.startswith(("Compiled", "Scatter"))


OUTSIDE_TRANSFORMS = Counter()
current_counter: ContextVar[Counter] = ContextVar("counter", default=OUTSIDE_TRANSFORMS)


@contextlib.contextmanager
def counting_by(counter: Counter) -> Iterator[None]:
    outer_counter = current_counter.set(counter)
    try:
        yield
    finally:
        current_counter.reset(outer_counter)
