"""Tells the ledger what one call of a head costs, and what it would cost on stock MLX.

Stock MLX takes up to three matmuls of all the call's rows: for the logits, for the gradient of the
hidden states, and for that of the weight. Each is counted once, if its result is ever needed.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from ..compat.autodiff import NamedArrays, with_vjp
from . import ledger
from .places import Place, Stack, caller_of_model, current_stack, innermost_place
from .usage import HeadStats, Omission, StoringOp, Usage, stats_of

_LOGITS = "logits"  # The matmuls of the gradients go by the names of their arrays.

# It returns the names of the arrays whose gradients take a matmul, or None if it cannot tell.
FindGradients = Callable[[], Collection[str] | None]

_warned: set[Place] = set()


@dataclass(eq=False)
class _Call:
    """What has been counted of one call so far."""

    n_rows: int
    stack: Stack
    stock_matmuls: set[str] = field(default_factory=set)
    stored_rows: int = 0
    storing_op: StoringOp | None = None
    result_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Observer:
    """It holds no array, so a compiled function's cache may keep it.

    Attributes:
        calls: One, or several whose rows the planner has put together.
    """

    stats: HeadStats
    row_bytes: int
    calls: Sequence[_Call]

    def for_new_call(self) -> "Observer":
        """Return the observer of a later call of the same trace."""
        return replace(self, calls=[_Call(call.n_rows, call.stack) for call in self.calls])

    def joined_with(self, others: Sequence["Observer"]) -> "Observer":
        return replace(self, calls=[call for each in (self, *others) for call in each.calls])

    def before_projecting(
        self, x: mx.array, n_rows: int, chunk_rows: int, is_repeat: bool
    ) -> mx.array:
        """Return the hidden states of a pass's first chunk, whose use books the whole pass."""
        rows = 0 if is_repeat else n_rows
        usage = Usage(rows=rows, work=n_rows, chunk_bytes=chunk_rows * self.row_bytes)
        return mx.depends(x, [self._gate(usage, [_LOGITS])])

    def before_gradients(self, dlogits: mx.array, work: int, is_sparse: bool) -> mx.array:
        """Return the `dlogits` of a pass's first chunk, whose use books the rest of its matmuls."""
        return mx.depends(dlogits, [self._gate(Usage(work=work, has_unknown_work=is_sparse), [])])

    def after_pass(self, outputs: NamedArrays) -> NamedArrays:
        """Return a pass's outputs (N, ...). A gather of many classes may be as large as logits."""
        wide = {name: y for name, y in outputs.items() if y.ndim > 1}
        n_bytes = sum(y.nbytes for y in wide.values())
        if not n_bytes:
            return outputs

        def cost() -> tuple[HeadStats, Usage]:
            self.calls[0].result_bytes += n_bytes
            return self.stats, Usage(result_bytes=self.calls[0].result_bytes)

        gate = ledger.gate(cost)
        return outputs | {name: mx.depends(y, [gate]) for name, y in wide.items()}

    def gate_of_gradients(self, names: Collection[str]) -> mx.array:
        """Return an array on which the call's gradients have to depend."""
        return self._gate(Usage(), [_LOGITS, *names])

    def note_used(self) -> None:
        """Count stock's logits at once, for a call whose reads are in a compiled function."""
        ledger.Tally([(self.stats, self._of_stock([_LOGITS]))]).book()

    def note_plain_array(self, n_rows: int) -> None:
        """Book `Logits.array()` at once. Every transform has to take it, so it can have no gate."""
        op = StoringOp("Logits.array", innermost_place(current_stack()))
        n_bytes = n_rows * self.row_bytes
        usage = Usage(n_rows, n_rows, stored_bytes=n_bytes, storing_op=op, has_unknown_work=True)
        ledger.Tally([(self.stats, usage.plus(self._of_stock([_LOGITS])))]).book()

    def whole_output(self, logits: mx.array, n_rows: int, find: FindGradients) -> mx.array:
        """Return the logits of some rows, whose use books them as stored."""

        def cost() -> tuple[HeadStats, Usage]:
            call = self.calls[0]
            call.stored_rows = min(call.stored_rows + n_rows, max(call.n_rows, n_rows))
            stored_bytes = call.stored_rows * self.row_bytes
            usage = Usage(n_rows, n_rows, stored_bytes=stored_bytes, storing_op=call.storing_op)
            return self.stats, usage.plus(self._of_stock([_LOGITS]))

        def vjp(inputs: Any, cotangent: mx.array, _: mx.array) -> tuple[mx.array, mx.array]:
            names = find()
            usage = Usage(work=n_rows * len(names or ()), has_unknown_work=names is None)
            gate = self._gate(usage, names or ())
            return with_vjp(_first, _to_first)(cotangent, gate), inputs[1]

        return with_vjp(_first, vjp)(logits, ledger.gate(cost))

    def note_op(self, name: str) -> None:
        """Remember an op that is about to take the logits. Any earlier one has let go of them."""
        self.calls[0].storing_op = StoringOp(name, innermost_place(current_stack()))

    def warn_of_storing(self) -> None:
        call = self.calls[0]
        place = caller_of_model(call.stack)
        if place in _warned:
            return
        _warned.add(place)
        op = call.storing_op
        culprit = "an op that it cannot see" if op is None else f"{op.name} at {op.place}"
        message = (
            f"mlx_xent is storing the logits of the model that is called here: {culprit} has "
            "taken them, and a gradient flows through them. The result is not affected."
        )
        warnings.warn_explicit(message, RuntimeWarning, place.file, place.line)

    def _gate(self, usage: Usage, stock_matmuls: Collection[str]) -> mx.array:
        return ledger.gate(lambda: (self.stats, usage.plus(self._of_stock(stock_matmuls))))

    def _of_stock(self, matmuls: Collection[str]) -> Usage:
        """Return the usage of those of stock's matmuls that have not been counted yet."""
        usage = Usage()
        for call in self.calls:
            new = set(matmuls) - call.stock_matmuls
            call.stock_matmuls |= new
            of_call = Usage(
                stock_rows=call.n_rows if _LOGITS in new else 0,
                stock_work=call.n_rows * len(new),
                whole_bytes=call.n_rows * self.row_bytes,
            )
            usage = usage.plus(of_call)
        return usage


def observe(owner: Any, hidden: mx.array, classes: int, dtype: mx.Dtype) -> Observer | None:
    """Return the observer of a new call of a head, or None without `enable()`."""
    if not ledger.is_on or not hidden.size:
        return None
    ledger.settle_finished()
    stats = stats_of(owner, hidden.shape[-1], classes)
    call = _Call(hidden.size // hidden.shape[-1], current_stack())
    row_bytes = classes * dtype.size
    stats.note_followed(call.stack)
    if ledger.is_in_unseen_trace():
        stats.note_omitted(Omission.UNSEEN, call.n_rows * row_bytes, call.stack)
    return Observer(stats, row_bytes, [call])


def _first(x: mx.array, _: mx.array) -> mx.array:
    return x


def _to_first(inputs: Any, cotangent: mx.array, _: mx.array) -> tuple[mx.array, mx.array]:
    return cotangent, inputs[1]
