"""The gradients of one read, once its cotangents are known.

If the forward pass has precomputed them, they only need a factor. Otherwise they take another pass.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.autodiff import Arrays, NamedArrays
from ..heads.head import PER_ROW, Head
from . import user_checks
from .chunking import ChunkSize, chunk_slices
from .chunks import GradientSums, PassInputs, chunked_forward_backward
from .row_function import GradientRequest, RowFunction

# It takes an array (..., c) with a row for each of a head's, and returns some of those rows.
SelectRows = Callable[[mx.array], mx.array]


@dataclass
class ReadBackward:
    """A read in the backward pass."""

    fn: RowFunction
    inputs: PassInputs
    outputs: NamedArrays  # of the forward pass
    cotangents: NamedArrays  # each (N, ...), or a scalar for a total
    precomputed: GradientSums | None  # for a cotangent of 1 on each row's "value"
    last_results: Arrays  # The next pass waits for these, so that passes do not overlap.
    has_drawn: bool = False  # whether `fn` drew random numbers in the forward pass
    fixed_chunk_size: ChunkSize | None = None  # If given, every pass takes this one.

    def rounding_alike(self) -> "ReadBackward":
        """Return a copy that takes all its gradients from the same chunks. kinks.py says why.

        An operand's gradient is taken in float32, which needs short chunks. The precomputed
        gradients came from longer ones, so the copy drops them.
        """
        chunk_size = self.inputs.chunk_size.for_float32().fixed()
        return replace(self, fixed_chunk_size=chunk_size, precomputed=None)

    def gradients(self, request: GradientRequest) -> NamedArrays:
        grads = self._from_precomputed(request)
        missing = [name for name in request.names if name not in grads]
        if missing:
            grads |= self._from_another_pass(request._replace(names=missing))
        return grads

    def cotangents_per_row(self) -> NamedArrays:
        """Return the cotangents, with that of a total repeated for every row."""
        shape = (self.inputs.n_rows,)
        return {k: c if c.ndim else mx.broadcast_to(c, shape) for k, c in self.cotangents.items()}

    def nan_if_recompute_differs(self, outputs: NamedArrays | None = None) -> mx.array:
        """Check a user's function by the `outputs` of a later pass, or by a pass of its own.

        A matmul rounds by its shape, so `outputs` have to come from the forward pass's chunks.
        """
        if not self.fn.is_user_function:
            return mx.array(0.0)
        if not outputs:
            outputs, _ = chunked_forward_backward(
                self.fn, self.inputs, GradientRequest(), {}, self.last_results
            )
        return user_checks.nan_if_recompute_differs(
            self.fn, self.inputs, self.outputs, outputs, self.cotangents_per_row()
        )

    def _from_precomputed(self, request: GradientRequest) -> NamedArrays:
        """Return the requested gradients that are the precomputed ones times the cotangent.

        A row's `dx` depends on that row's cotangent alone, so it can take any. A parameter's
        gradient is already summed over the rows, so they must all have the same.
        """
        sums = self.precomputed
        if sums is None or list(self.cotangents) != ["value"]:
            return {}
        cotangent = self.cotangents["value"]
        is_same_for_all_rows = cotangent.ndim == 0
        if request.head == sums.request.head:
            names = [name for name in request.names if name in sums.request.names]
            names = [name for name in names if name in PER_ROW or is_same_for_all_rows]
        else:
            columns = sums.request.columns if request.head is None else ()
            names = [name for name in request.names if name in columns]
        if not names:
            return {}
        # Until they are evaluated, the outputs keep the last chunk's sums alive.
        (factor,) = mx.depends([cotangent], list(self.outputs.values()))
        return {name: sums.finished(name, factor) for name in names}

    def _from_another_pass(self, request: GradientRequest) -> NamedArrays:
        if self.has_drawn:
            user_checks.refuse_second_draw()
        fn, chunk_size = self.fn, self.inputs.chunk_size
        if request.head is None and any(name in fn.logit_operands for name in request.names):
            fn = fn._replace(forward=self._forward_in_float32)
            chunk_size = chunk_size.for_float32()
        inputs = self.inputs._replace(chunk_size=self.fixed_chunk_size or chunk_size)

        outputs, sums = chunked_forward_backward(
            fn, inputs, request, self.cotangents_per_row(), self.last_results
        )
        chunks = chunk_slices(inputs.n_rows, inputs.chunk_size.rows)
        forward_chunks = chunk_slices(inputs.n_rows, self.inputs.chunk_size.rows)
        comparable_outputs = outputs if chunks == forward_chunks else None
        factor = 1 + self.nan_if_recompute_differs(comparable_outputs)
        grads = {name: sums.finished(name, factor) for name in request.names}
        self.last_results = list(grads.values())
        return grads

    def _forward_in_float32(self, logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        return self.fn.forward([z.astype(accumulator(z.dtype)) for z in logits], arrays)


class PendingGradient(NamedTuple):
    """A read's cotangents for one of its heads, kept until every read of that head has run its vjp.

    Attributes:
        head_index: Which of the read's heads it is.
        select_rows: It takes the read's rows (N, c) from all of the head's (..., c).
        has_repeats: Whether the read may have one of the head's rows twice.
        can_join: Whether its gradient may be summed with others in loop/joint_backward.py.
        needs_float32_sum: Whether it should be, because another read's may all but cancel it.
    """

    read: ReadBackward
    head_index: int
    select_rows: SelectRows = lambda x: x
    has_repeats: bool = False
    can_join: bool = False
    needs_float32_sum: bool = False

    def gradients(self, head: Head, names: Collection[str]) -> NamedArrays:
        """Return this read's share of the named gradients, shaped like the arrays of `head`."""
        grads = self.read.gradients(GradientRequest(self.head_index, names))
        for name in grads.keys() & PER_ROW:
            _, (scattered,) = mx.vjp(self.select_rows, [head.arrays[name]], [grads[name]])
            grads[name] = scattered
        return grads
