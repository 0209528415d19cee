"""A read: a row function of some projections, as one differentiable op in MLX's graph."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import accurate_sum
from ..compat.autodiff import (
    Arrays,
    NamedArrays,
    float_names,
    not_differentiable,
    prefixed,
    refusal,
    stop_gradients,
    unprefixed,
)
from ..compat.custom_op import custom_op
from ..compat.graph_state import untraced
from ..compat.pacing import Pacer, Wait
from ..compat.random_state import random_key
from . import user_checks
from .backward import PendingGradient, ReadBackward
from .chunks import GradientSums, PassInputs, chunked_forward_backward
from .head_call import FIRST_ORDER_ONLY, Projection
from .joint_backward import may_join
from .row_function import GradientRequest, RowFunction


@dataclass(frozen=True)
class Read:
    """`fn` of the rows of some projections, whose heads are in `inputs`.

    Attributes:
        stopped: The indices of the projections that no gradient reaches.
        can_join: Whether loop/joint_backward.py may take its gradient. It may not with a group.
        is_float32: Whether stored logits would get this read's gradient in float32.
    """

    fn: RowFunction
    projections: list[Projection]
    inputs: PassInputs
    stopped: Collection[int]
    can_join: bool
    is_float32: bool

    def run(
        self, precompute: GradientRequest, value_dtype: mx.Dtype, total: bool, after: Arrays
    ) -> NamedArrays:
        """Return the outputs (N, ...), from a forward pass. If `total`, "value" is summed.

        The pass also takes the gradients in `precompute`, for a cotangent of 1 on each row's value.
        It starts when the arrays `after` have been computed, and their chunks freed.
        """
        inputs = _waiting_for(after, self._constant_inputs())
        ones = {"value": mx.ones(inputs.n_rows, value_dtype)} if precompute.names else {}
        has_drawn = False
        if self.fn.is_user_function:
            key = random_key()
            with user_checks.inputs_stay_traced(inputs):
                outputs, sums = chunked_forward_backward(self.fn, inputs, precompute, ones, [])
            has_drawn = random_key() is not key
        else:
            outputs, sums = chunked_forward_backward(self.fn, inputs, precompute, ones, [])
        if total:
            outputs["value"] = accurate_sum(outputs["value"])
        return self._attach_vjp(outputs, _ReadVjp(replace(self, inputs=inputs), sums, has_drawn))

    def attach_to(self, outputs: NamedArrays) -> NamedArrays:
        """Return outputs that were computed without the loop, but get their gradient from it."""
        constant_read = replace(self, inputs=self._constant_inputs())
        return self._attach_vjp(stop_gradients(outputs), _ReadVjp(constant_read, None, False))

    def passes_may_disagree(self, n_heads: int, names: Collection[Any]) -> bool:
        """Whether the gradients of some heads and named arrays could take two sides of a kink."""
        n_passes = n_heads + bool(names)
        if not self.fn.has_kinks or n_passes < 2:
            return False
        if not self.fn.is_user_function:
            return True
        # All passes of a user's function have the same chunks, except for those in float32.
        has_operand_pass = any(name in self.fn.logit_operands for name in names)
        return has_operand_pass or self.rows_of_joint_pass() > 0

    def rows_of_joint_pass(self) -> int:
        """Return the most rows of a head whose joint pass might take this read, or 0 if none."""
        calls = [projection.call for projection in self.projections if self.can_join]
        rows = [call.n_rows for call in calls if may_join(call.head, call.n_reads)]
        return max(rows, default=0)

    def _constant_inputs(self) -> PassInputs:
        """Cut the inputs off from autodiff, so that MLX never differentiates the chunks."""
        inputs = self.inputs
        groups = [inputs.per_row, inputs.shared, *(head.arrays for head in inputs.heads)]
        groups = [stop_gradients(arrays) for arrays in groups]
        groups = not_differentiable(groups, [], FIRST_ORDER_ONLY)
        if not self.fn.is_user_function:  # user_checks.py needs the marks of tracing.
            # If a loss is evaluated inside a derivative, MLX keeps every array that is traced.
            groups = [untraced(arrays) for arrays in groups]
        per_row, shared, *of_heads = groups
        heads = [head.with_arrays(x) for head, x in zip(inputs.heads, of_heads, strict=True)]
        return inputs._replace(heads=heads, per_row=per_row, shared=shared)

    def _attach_vjp(self, outputs: NamedArrays, vjp: "_ReadVjp") -> NamedArrays:
        """Pass the outputs through an op whose other inputs are all that can have a gradient."""
        arguments = self.inputs.per_row | self.inputs.shared
        arguments = {name: arguments[name] for name in float_names(arguments)}
        anchors = {
            i: projection.call.anchor_for_read() for i, projection in enumerate(self.projections)
        }
        anchors |= stop_gradients({i: anchors[i] for i in self.stopped})
        tapped = prefixed("argument", arguments) | prefixed("anchor", anchors)

        def identity(arrays: NamedArrays) -> tuple[NamedArrays, Any]:
            return unprefixed("output", arrays), ()

        arrays = tapped | prefixed("output", outputs)
        return custom_op(identity, refusal(FIRST_ORDER_ONLY), arrays, vjp, tapped)


def _waiting_for(work: Arrays, inputs: PassInputs) -> PassInputs:
    if not work:
        return inputs
    pacer = Pacer(inputs.heads[0].arrays["weight"])
    work = list(untraced(dict(enumerate(work))).values())
    hidden = pacer.after([head.per_row for head in inputs.heads], work, Wait.FOR_THIS_WORK)
    heads = [head.with_arrays(x) for head, x in zip(inputs.heads, hidden, strict=True)]
    return inputs._replace(heads=heads)


@dataclass
class _ReadVjp:
    """The vjp of a read. It gives the row function's own gradients, and defers those of heads."""

    read: Read  # with constant inputs
    precomputed: GradientSums | None
    has_drawn: bool

    def __call__(
        self, arrays: NamedArrays, _: Any, cotangents: NamedArrays, wanted: set[Any]
    ) -> NamedArrays:
        read = self.read
        backward = self._start_backward(unprefixed("output", arrays), cotangents)
        dependencies = [*arrays.values(), *cotangents.values()]
        names = [name for name in unprefixed("argument", arrays) if ("argument", name) in wanted]

        n_heads = sum(("anchor", i) in wanted for i in range(len(read.projections)))
        if read.passes_may_disagree(n_heads, names):
            backward = backward.rounding_alike(read.rows_of_joint_pass())

        may_cancel = any(name in read.fn.needs_float32_sum for name in cotangents)
        of_anchors = {}
        for i, projection in enumerate(read.projections):
            if ("anchor", i) in wanted:
                pending = PendingGradient(
                    backward,
                    head_index=i,
                    can_join=read.can_join and not self.has_drawn,
                    needs_float32_sum=read.is_float32 or may_cancel,
                )
                of_anchors[i] = projection.gradient_deferrer()(pending, dependencies)

        grads = prefixed("argument", backward.gradients(GradientRequest(None, names)))
        # The outputs pass their cotangents on, to whatever a user's function has captured.
        grads |= prefixed("output", cotangents)
        grads = not_differentiable(grads, dependencies, FIRST_ORDER_ONLY)
        return grads | prefixed("anchor", of_anchors)

    def _start_backward(self, outputs: NamedArrays, cotangents: NamedArrays) -> ReadBackward:
        fn, inputs = self.read.fn, self.read.inputs
        outputs = stop_gradients(outputs)
        cotangents = stop_gradients(cotangents)
        valid_rows = inputs.per_row.get("valid_rows")
        if valid_rows is not None and not fn.writes_masked_rows:
            # The cotangent of a masked row may be anything, even NaN.
            for name, cotangent in cotangents.items():
                if cotangent.ndim == 1:
                    cotangents[name] = mx.where(valid_rows, cotangent, 0)

        # The graph holds this object, and must not keep the sums alive after the backward pass.
        precomputed, self.precomputed = self.precomputed, None
        last_results = list(outputs.values())
        return ReadBackward(
            fn, inputs, outputs, cotangents, precomputed, last_results, self.has_drawn
        )
