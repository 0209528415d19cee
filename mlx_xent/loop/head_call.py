"""One call of a head, which any number of reads share, and the selections of its rows.

Autodiff never enters the chunks. In MLX's graph, a call and its reads look like this:

    hidden, weight -> the call's anchor -> each read -> its outputs

The *anchor* is one number that stands for the logits, so that MLX sees a path from the head's
arrays to each read. In the backward pass, a read's vjp only leaves a `PendingGradient`. MLX runs
the anchor's vjp after those of all its reads. It then knows which of the head's arrays are
differentiated, and turns everything that is pending into their gradients.
"""

import functools
import math
import weakref
from collections.abc import Callable, Collection, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import constant
from ..compat.arrays import keep_until_evaluated
from ..compat.autodiff import (
    Arrays,
    NamedArrays,
    float_names,
    not_differentiable,
    refusal,
    stop_gradients,
)
from ..compat.custom_op import custom_op
from ..heads.head import Head
from ..steps import Node
from .backward import PendingGradient, SelectRows
from .joint_backward import joint_gradients, reads_to_join
from .whole_output import Storage, WholeOutput, build_whole_output

FIRST_ORDER_ONLY = (
    "Logits and linear_cross_entropy support first derivatives only. For jvp, vmap or second "
    "order, store the logits: logits.array(), or cross_entropy(head(hidden), ...)."
)

# It takes a pending gradient and the arrays that this depends on, for which a second derivative
# has to raise. It returns the cotangent that the read's vjp must give for the anchor.
DeferGradient = Callable[[PendingGradient, Arrays], mx.array]


@dataclass(eq=False)
class HeadCall:
    """A head with the hidden states of one call, which still have their leading axes."""

    head: Head
    hidden: mx.array  # as the user gave it
    layer: Any  # the module or the weight that the user gave
    will_be_differentiated: bool  # a guess, without which its reads precompute no gradient
    anchor: mx.array
    defer_gradient: DeferGradient
    storage: Storage = field(default_factory=Storage)
    n_reads: int = 0  # how many have been built, including any that the planner has replaced

    @staticmethod
    def create(
        head: Head, hidden: mx.array, layer: Any, will_be_differentiated: bool
    ) -> "HeadCall":
        queue = _GradientQueue()
        arrays = {name: head.arrays[name] for name in float_names(head.arrays)}
        outputs = {"anchor": constant((0,), mx.float32)}
        refuse = refusal(FIRST_ORDER_ONLY)
        vjp = functools.partial(queue.resolve, head)
        anchor = custom_op(lambda _: (outputs, ()), refuse, arrays, vjp, tapped=arrays)["anchor"]
        return HeadCall(head, hidden, layer, will_be_differentiated, anchor, queue.defer)

    @property
    def n_rows(self) -> int:
        return math.prod(self.hidden.shape[:-1])

    def anchor_for_read(self) -> mx.array:
        """Count one more read, and return the anchor for it to take as an input."""
        self.n_reads += 1
        return self.anchor

    def stock_output(self) -> mx.array:
        """Return the output (N, V) as the layer gave it, whatever passes have been built since."""
        projection = Projection(self, self.n_rows)
        self.storage.chunk_size = None
        if self.storage.layer_output is not None:
            projection.set_whole_output(self.storage.layer_output)
        return projection.whole_output()


@dataclass(frozen=True)
class _Deferred:
    pending: PendingGradient
    dependencies: Arrays


class _GradientQueue:
    """The pending gradients of one call's reads.

    MLX's graph holds this object, and Python cannot collect a cycle through that graph. So it must
    not hold the `HeadCall`, nor anything that is made from the anchor, as a cotangent is. Each
    pending gradient is kept alive by the cotangent for the anchor instead, which MLX drops even if
    the backward pass ends in an exception. It does not hold the head either, because the cache of
    a compiled function may keep it.
    """

    def __init__(self) -> None:
        self._deferred: list[weakref.ref[_Deferred]] = []

    def defer(self, pending: PendingGradient, dependencies: Arrays) -> mx.array:
        zero = constant((0,), mx.float32)
        cotangent, reference = keep_until_evaluated(zero, _Deferred(pending, dependencies))
        self._deferred.append(reference)
        return cotangent

    def resolve(
        self, head: Head, arrays: NamedArrays, _: Any, __: NamedArrays, wanted: set[str]
    ) -> NamedArrays:
        """Serve as the anchor's vjp: return the wanted gradients of the head's `arrays`."""
        deferred = [reference() for reference in self._deferred]
        deferred_alive = [each for each in deferred if each is not None]
        self._deferred = []
        head = head.with_arrays(stop_gradients(arrays))
        names = [name for name in arrays if name in wanted]
        grads = _sum_over_reads(head, [each.pending for each in deferred_alive], names)
        dependencies = [x for each in deferred_alive for x in each.dependencies]
        if head.observer is not None:
            dependencies.append(
                head.observer.gate_of_gradients(head.gradients_with_a_matmul(names))
            )
        return not_differentiable(grads, [*arrays.values(), *dependencies], FIRST_ORDER_ONLY)


def _sum_over_reads(
    head: Head, pending: list[PendingGradient], names: Collection[str]
) -> NamedArrays:
    joined = reads_to_join(head, pending)
    joined_ids = {id(each) for each in joined}
    shares = [each.gradients(head, names) for each in pending if id(each) not in joined_ids]
    if joined:
        shares.append(joint_gradients(head, joined, names))
    if not shares:
        return {}
    first, *others = shares
    return {name: sum((share[name] for share in others), first[name]) for name in names}


@dataclass(frozen=True, eq=False)
class Projection(Node):
    """The head's output for some rows of one call. It is a leaf of a recipe.

    `logits[:, :-1]` is a projection of the same call as `logits`, with one more selection.
    """

    call: HeadCall
    n_rows: int
    selections: tuple[SelectRows, ...] = ()
    has_repeats: bool = False  # whether it may have one of the call's rows twice
    parent: "Projection | None" = None  # the one from which its last selection takes rows
    output: WholeOutput = field(default_factory=WholeOutput)
    _by_key: MutableMapping[Any, "Projection"] = field(default_factory=weakref.WeakValueDictionary)

    def select(
        self, selection: SelectRows, n_rows: int, may_repeat: bool = False, key: Any = None
    ) -> "Projection":
        """Return the projection of some of its rows.

        Equal keys promise the same rows and give the same object, so that reads of those can merge.
        """
        selections = (*self.selections, selection)
        has_repeats = self.has_repeats or may_repeat
        selected = Projection(self.call, n_rows, selections, has_repeats, parent=self)
        return selected if key is None else self._by_key.setdefault(key, selected)

    def rows_of(self, x: mx.array) -> mx.array:
        """Take these rows (N, c) from an array (..., c) that has all of the call's."""
        return _select(self.selections, self.n_rows, x)

    def head(self, max_bytes: int | None = None) -> Head:
        """Return the head with these rows. DoRA's norms take up to `max_bytes` to compute."""
        return self.call.head.with_rows(self.rows_of).with_dora_norms(max_bytes)

    def gradient_deferrer(self) -> DeferGradient:
        """Return the call's `defer_gradient`, for a read whose rows are counted among these.

        It does not hold the projection, so a compiled function's cache may keep it.
        """
        selections = self.selections
        n_rows = self.n_rows
        has_repeats = self.has_repeats
        defer_to_call = self.call.defer_gradient

        def defer(pending: PendingGradient, dependencies: Arrays) -> mx.array:
            of_call = pending._replace(
                select_rows=lambda x: pending.select_rows(_select(selections, n_rows, x)),
                has_repeats=has_repeats or pending.has_repeats,
            )
            return defer_to_call(of_call, dependencies)

        return defer

    def whole_output(self) -> mx.array:
        """Return the output (N, V) as one array, which is the same for all who ask."""
        if self.output.array is None:
            chunk_size = self.call.storage.chunk_size
            head = self.head(None if chunk_size is None else chunk_size.bytes)
            self.set_whole_output(build_whole_output(head, chunk_size))
        assert self.output.array is not None
        return self.output.array.reshape(self.n_rows, self.call.head.classes)

    def set_whole_output(self, logits: mx.array) -> None:
        observer = self.call.head.observer
        if observer is not None:
            logits = observer.whole_output(logits, self.n_rows, self.call.storage.find_gradients)
        self.output.array = logits
        self.call.storage.projections.append(weakref.ref(self))


def _select(selections: tuple[SelectRows, ...], n_rows: int, x: mx.array) -> mx.array:
    for selection in selections:
        x = selection(x)
    return x.reshape(n_rows, x.shape[-1])
