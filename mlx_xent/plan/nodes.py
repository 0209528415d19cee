"""The record of the small ops that follow some reads.

For `(cross_entropy(logits, targets) * mask).sum() / n`, it is this graph:

    Source -> reshape -> multiply -> sum -> divide
                 Constant(mask) -^   Constant(n) -^

The program gets real arrays all along, made from each read's *first pass*. The planner may replay
the graph on the outputs of better passes, and the first ones are then never evaluated.
"""

import enum
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ..compat.autodiff import NamedArrays
from ..compat.graph_state import is_evaluated
from ..steps import Node, Step, all_in_order
from .counting import Bound
from .flat_read import FlatRead


@dataclass(eq=False)
class EarlierPass:
    """A pass that is likely to be evaluated, so that a later sum had better share it."""

    outputs: NamedArrays  # each (N, ...)
    bound: Bound | None


# This is a weak reference to the record of an array that a pass has given to the program. It gives
# None once that is evaluated, or the program has nothing that is made from it.
Use = Callable[[], Any]


@dataclass(eq=False)
class RecordedRead:
    """A read, and what has become of it so far.

    MLX's graph holds this object, and Python cannot collect a cycle through that graph. So it holds
    no array that may have been made from its own outputs, except by a weak reference.

    Attributes:
        n_first_rows: How many rows its first pass projects, as far as that is known.
        needed: If given, the rows (N,) outside which all outputs are 0 and may be left out.
        find_formula: It returns the `formula` of its function with the steps of its recipes.
        has_stored_logits: It tells whether the program has taken one of its heads' outputs.
        of_whole_logits: It returns the outputs without a pass: see `WithSteps.of_whole_logits`.
        first_outputs: Those of the first pass, each (N, ...). A total's "value" is not among them.
        first_uses: Those outputs, as the program got them.
        later_uses: The sums and other results of it for which a pass was built.
        leases: Weak references to those of the arrays that have its rows (recording.py).
        rows_projected: By the passes for those sums, as far as that is known.
        sources: Weak references to the nodes of its outputs.
    """

    flat: FlatRead
    n_first_rows: int
    needed: mx.array | None
    find_formula: Callable[[], Hashable]
    has_stored_logits: Callable[[], bool]
    of_whole_logits: Callable[..., NamedArrays]
    first_outputs: NamedArrays
    earlier_pass: Callable[[], EarlierPass | None] = lambda: None
    first_uses: list[Use] = field(default_factory=list)
    later_uses: list[Use] = field(default_factory=list)
    leases: list[Any] = field(default_factory=list)
    rows_projected: int = 0
    sources: list["weakref.ref[Value]"] = field(default_factory=list)

    def is_first_pass_fixed(self) -> bool:
        """Whether it has run, or stored logits may be compared with the values that it gives."""
        return self.has_stored_logits() or any(map(is_evaluated, self.first_outputs.values()))


class Kind(enum.Enum):
    """What the planner needs to know of an op."""

    ADD = "is element-wise, and linear in all of its arguments together"
    MULTIPLY = "is element-wise, linear in each argument, and 0 where either is"
    DIVIDE = "is element-wise, and linear in its first argument"
    WHERE = "takes each element from its second argument or its third"
    CAST = "gives the same elements, perhaps negated or in another dtype"
    STOP_GRADIENT = "gives the same elements, and no gradient"
    ELEMENTWISE = "is any other continuous element-wise op"
    COMPARISON = "is element-wise, and jumps"
    RESHAPE = "gives the same elements in their order"
    REARRANGE = "gives some elements of its first argument, which the others choose"
    JOIN = "puts several arrays together"
    SUM = "is a sum or a mean"
    REDUCTION = "is any other op with the arguments of a sum"
    OTHER = "may need every element of its arguments"
    UNKNOWN = "may need every element of its arguments, and may jump"


ELEMENTWISE_KINDS = frozenset(
    [
        *(Kind.ADD, Kind.MULTIPLY, Kind.DIVIDE, Kind.WHERE),
        *(Kind.CAST, Kind.STOP_GRADIENT, Kind.ELEMENTWISE, Kind.COMPARISON),
    ]
)


class Value(Node):
    """A node of this graph.

    Attributes:
        device: The default device when it was made, on which alone it is replayed.
        reads_of_rows: The reads from whose rows it is made by ops that are no sums.
        is_row_wise: Whether it is made from them by element-wise ops and reshapes alone.
        may_be_logits: Whether some of its elements may be logits themselves, as a maximum is.
        may_tie: Whether those may have met the same logits from another computation.
        array: Its values, if a pass was built for this very node.
        passes: Those passes, for as long as later sums may share them.
        users: Weak references to the ops that take it.
        holders: Weak references to the program's arrays that have stood for it, by their ids.
    """

    reads_of_rows: frozenset[RecordedRead] = frozenset()
    is_row_wise = False
    may_be_logits = False
    may_tie = False
    array: mx.array | None = None
    passes: Sequence[EarlierPass] = ()

    def __init__(self, shape: tuple[int, ...], dtype: mx.Dtype) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = mx.default_device()
        self.users: list[weakref.ref[Value]] = []
        self.holders: dict[int, weakref.ref[Any]] = {}

    @property
    def is_float(self) -> bool:
        return mx.issubdtype(self.dtype, mx.floating)

    @property
    def is_planned_sum(self) -> bool:
        return isinstance(self, Op) and self.kind is Kind.SUM and self.array is not None


class Constant(Value):
    """Any array that is not recorded. It may still be differentiated, or be made from a read."""

    array: mx.array

    def __init__(self, array: mx.array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array


class Source(Value):
    """One output of a read, shaped (N, ...)."""

    is_row_wise = True

    def __init__(
        self, read: RecordedRead, name: Any, shape: tuple[int, ...], dtype: mx.Dtype
    ) -> None:
        super().__init__(shape, dtype)
        self.read = read
        self.reads_of_rows = frozenset([read])
        self.name = name
        self.array = read.first_outputs.get(name)
        self.may_be_logits = self.is_float and read.flat.fn.kernel is None
        read.sources.append(weakref.ref(self))


class Op(Step, Value):
    """A recorded op, whose result is like `real`."""

    inputs: list[Any]  # each a `Value`

    def __init__(
        self,
        kind: Kind,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        options: Mapping[str, Any],
        real: mx.array,
    ) -> None:
        Step.__init__(self, fn, args, None, options)
        Value.__init__(self, real.shape, real.dtype)
        self.kind = kind
        for x in self.inputs:
            x.users.append(weakref.ref(self))
        if kind is Kind.SUM:
            return
        self.reads_of_rows = frozenset().union(*(x.reads_of_rows for x in self.inputs))
        if kind in ELEMENTWISE_KINDS or kind is Kind.RESHAPE:
            self.is_row_wise = all(x.is_row_wise or isinstance(x, Constant) for x in self.inputs)
        self.may_be_logits = self.is_float and any(x.may_be_logits for x in self.inputs)
        self.may_tie = any(x.may_tie for x in self.inputs) or self._meets_other_logits()

    def _meets_other_logits(self) -> bool:
        if self.kind in (Kind.MULTIPLY, Kind.WHERE):  # No exact tie survives a factor.
            return False
        of_reads = [x for x in self.inputs if x.may_be_logits]
        from_outside = [x for x in self.inputs if isinstance(x, Constant) and x.is_float]
        from_outside = [x for x in from_outside if x.array.size > 1]
        return bool(of_reads) and len(of_reads) + len(from_outside) > 1


def reads_behind(nodes: Iterable[Value]) -> set[RecordedRead]:
    return {x.read for x in all_in_order(nodes) if isinstance(x, Source)}


def nodes_made_from(reads: Iterable[RecordedRead]) -> list[Value]:
    """Return the outputs of these reads, and every op that has one of them behind it."""
    found: dict[Value, None] = {}
    references = [source for read in reads for source in read.sources]
    for reference in references:  # The list grows as the loop goes.
        node = reference()
        if node is not None and node not in found:
            found[node] = None
            references += node.users
    return list(found)
