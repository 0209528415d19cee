"""The gradients of one read, once its cotangents are known.

If the forward pass has precomputed them, they only need a factor. Otherwise they take another pass.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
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
    fixed_inputs: PassInputs | None = None  # If given, every pass for a gradient takes these.

    def rounding_alike(self, joint_rows: int) -> "ReadBackward":
        """Return a copy whose passes all compute the same bits. kinks.py says why.

        An operand's gradient is taken in float32, on short chunks, so all the others are too. The
        precomputed gradients came from longer chunks, so the copy drops them.

        Args:
            joint_rows: The rows of a joint pass that might take this read, or 0. Such a pass has
                other chunks, so all chunks are then padded to one shape.
        """
        heads = self.inputs.heads
        rows, n_bytes, _ = self.inputs.chunk_size.for_float32()
        if joint_rows:
            rows = min(rows, joint_rows)
            heads = [head.with_fixed_rounding(rows, n_bytes, self.last_results) for head in heads]
        inputs = self.inputs._replace(heads=heads, chunk_size=ChunkSize(rows, n_bytes))
        return replace(self, fn=_in_float32(self.fn), fixed_inputs=inputs, precomputed=None)

    @property
    def gradient_inputs(self) -> PassInputs:
        """What a pass for a gradient works on."""
        return self.fixed_inputs or self.inputs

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
        recomputed = outputs or self._recomputed_outputs
        return user_checks.nan_if_recompute_differs(
            self.fn, self.inputs, self.outputs, recomputed, self.cotangents_per_row()
        )

    @cached_property
    def _recomputed_outputs(self) -> NamedArrays:
        """One pass over the forward pass's chunks serves the checks of all the gradients."""
        request = GradientRequest()
        outputs, _ = chunked_forward_backward(self.fn, self.inputs, request, {}, self.last_results)
        return outputs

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
        fn, inputs = self.fn, self.gradient_inputs
        is_of_operand = any(name in fn.logit_operands for name in request.names)
        if request.head is None and is_of_operand and self.fixed_inputs is None:
            fn = _in_float32(fn)
            inputs = inputs._replace(chunk_size=inputs.chunk_size.for_float32())

        outputs, sums = chunked_forward_backward(
            fn, inputs, request, self.cotangents_per_row(), self.last_results
        )
        chunks = chunk_slices(inputs.n_rows, inputs.chunk_size.rows)
        forward_chunks = chunk_slices(inputs.n_rows, self.inputs.chunk_size.rows)
        has_forward_shapes = chunks == forward_chunks and self.fixed_inputs is None
        comparable_outputs = outputs if has_forward_shapes else None
        factor = 1 + self.nan_if_recompute_differs(comparable_outputs)
        grads = {name: sums.finished(name, factor) for name in request.names}
        self.last_results = list(grads.values())
        return grads


def _in_float32(fn: RowFunction) -> RowFunction:
    """Return the same function of logits that are widened first, without its kernel."""

    def forward(logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        return fn.forward([z.astype(accumulator(z.dtype)) for z in logits], arrays)

    return fn._replace(forward=forward, kernel=None)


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
