"""A read before it is settled which rows it projects, and which gradients it precomputes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import mlx.core as mx

from ..compat.arithmetic import is_float, nan_where
from ..compat.autodiff import Arrays, NamedArrays, float_names, opaque_identity
from ..compat.graph_walk import has_collective
from ..heads import float16
from ..heads.head import PER_ROW
from ..loop import user_checks
from ..loop.chunking import ChunkSize
from ..loop.chunks import PassInputs
from ..loop.head_call import HeadCall, Projection
from ..loop.read import Read
from ..loop.row_function import GradientRequest, RowFunction
from .counting import Bound, TracedBound

# It takes a call of a head, and returns the names of its arrays that are being differentiated.
FindDifferentiated = Callable[[HeadCall], Collection[str]]


@dataclass(frozen=True)
class FlatRead:
    """`fn` of all N rows of some projections. loop/read.py explains most of the attributes.

    Attributes:
        precompute: For each projection, the user's choice of that name, or None.
        is_metric: Whether people mostly log such a read, and do not differentiate it.
    """

    fn: RowFunction
    projections: list[Projection]
    per_row: NamedArrays
    shared: NamedArrays
    n_rows: int
    chunk_size: ChunkSize
    stopped: Collection[int]
    can_join: bool
    is_float32: bool
    value_dtype: mx.Dtype
    precompute: list[str | None]
    is_metric: bool = False

    def expected_gradients(self, find: FindDifferentiated | None = None) -> GradientRequest:
        """Return the gradients that the backward pass is likely to ask for.

        They are of one head at most: the first that is told to precompute, or else the first that
        is differentiated. Without `find`, that is a guess.
        """
        told = [i for i, level in enumerate(self.precompute) if level is not None]
        others = [i for i, level in enumerate(self.precompute) if level is None]
        for i in (*told, *others):
            call = self.projections[i].call
            level = self.precompute[i]
            if level == "none" or i in self.stopped:
                continue
            if find is not None:
                names = find(call)
            elif level is not None or (call.will_be_differentiated and not self.is_metric):
                names = [*PER_ROW, *call.head.trainable]
            else:
                continue
            names = [name for name in float_names(call.head.arrays) if name in names]
            names = [name for name in names if name in PER_ROW or level != "hidden"]
            if names:
                return GradientRequest(i, names)
        return GradientRequest()

    def run(
        self, expected: GradientRequest, bound: Bound | None, total: bool, after: Arrays
    ) -> NamedArrays:
        """Return the outputs (N, ...), with 0 in rows that are left out.

        If `total`, "value" is summed. The pass precomputes what it can of the `expected` gradients,
        and starts when the arrays `after` have been computed.
        """
        if bound is None:
            return self._run_on_all_rows(expected, total, after)
        if bound.n_rows == self.n_rows:
            # Any input of a pass stays in its graph, which tells a trace that the count is in use.
            marked = replace(self, shared=self.shared | {"counted": bound.counted})
            return marked._run_on_all_rows(expected, total, after)

        # Other passes may select the same rows, and mx.compile can fail to merge equal chains.
        is_left_out = ~opaque_identity(bound.counted)
        order = mx.stop_gradient(mx.argsort(is_left_out.astype(mx.int32)))  # (N,)
        outputs = self._with_rows(order[: bound.n_rows])._run_on_all_rows(expected, total, after)

        positions = mx.stop_gradient(mx.argsort(order))
        outputs = {name: _put_back(y, positions) for name, y in outputs.items()}
        if not isinstance(bound, TracedBound):
            return outputs
        overflow = bound.overflow()
        return {name: invalid_if(overflow, y) for name, y in outputs.items()}

    def of_stored_logits(self) -> NamedArrays:
        """Return the outputs (N, ...) from its heads' whole outputs, which takes no pass."""
        logits = [projection.whole_output() for projection in self.projections]
        return self.fn.forward(logits, self.per_row | self.shared)

    def follows_a_collective(self, other_inputs: Arrays) -> bool:
        """Whether one of its inputs waits for other ranks, so that it must not drop any row.

        MLX orders independent collectives by the shape of the graph between them and the results.
        If one rank had fewer chunks there than another, they could meet in different collectives.
        """
        of_heads = [x for each in self.projections for x in each.call.head.arrays.values()]
        inputs = [*of_heads, *self.per_row.values(), *self.shared.values(), *other_inputs]
        return has_collective(inputs)

    def as_read(self) -> Read:
        heads = [projection.head(self.chunk_size.bytes) for projection in self.projections]
        inputs = PassInputs(heads, self.per_row, self.shared, self.n_rows, self.chunk_size)
        return Read(self.fn, self.projections, inputs, self.stopped, self.can_join, self.is_float32)

    def _run_on_all_rows(
        self, expected: GradientRequest, total: bool, after: Arrays
    ) -> NamedArrays:
        read = self.as_read()
        return read.run(_to_precompute(read, expected, total), self.value_dtype, total, after)

    def _with_rows(self, rows: mx.array) -> "FlatRead":
        n_rows = self.n_rows

        def select(x: mx.array) -> mx.array:
            return x.reshape(n_rows, x.shape[-1])[rows]

        return replace(
            self,
            projections=[projection.select(select, len(rows)) for projection in self.projections],
            per_row={name: x[rows] for name, x in self.per_row.items()},
            n_rows=len(rows),
        )


def invalid_if(condition: mx.array, y: mx.array) -> mx.array:
    """Return NaN in place of floats, and -1 in place of integers, if the condition holds."""
    if is_float(y):
        return y * (1 + nan_where(condition, y.dtype))  # As a factor, it reaches the gradient too.
    return mx.where(condition, mx.array(-1).astype(y.dtype), y)


def _to_precompute(read: Read, expected: GradientRequest, total: bool) -> GradientRequest:
    """Return those of the expected gradients that a forward pass can take."""
    fn = read.fn
    if expected.head is None or not fn.has_value:
        return GradientRequest()
    dtype = read.inputs.heads[expected.head].arrays["x"].dtype
    if not float16.can_precompute(dtype, fn.dlogits_bound(expected.head)):
        return GradientRequest()
    if fn.is_user_function and not user_checks.can_precompute(fn, read.inputs):
        return GradientRequest()
    # A parameter's gradient sums over the rows, so it needs one cotangent for them all.
    names = [name for name in expected.names if total or name in PER_ROW]
    return GradientRequest(expected.head, names, fn.columns) if names else GradientRequest()


def _put_back(y: mx.array, positions: mx.array) -> mx.array:
    """Return all rows (N, ...) from those that were projected. A total stays as it is."""
    if not y.ndim:
        return y
    zeros = mx.zeros((len(positions) - len(y), *y.shape[1:]), y.dtype)
    return mx.concatenate([y, zeros])[positions]
