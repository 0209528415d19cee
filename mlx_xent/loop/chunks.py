"""One pass over the rows, with only a chunk of their logits alive at a time."""

from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.autodiff import Arrays, NamedArrays
from ..compat.pacing import Pacer, Wait, reached_in_order
from ..heads import float16
from ..heads.head import PER_ROW, Head
from .chunking import ChunkSize, chunk_slices, cut_into_chunks
from .row_function import GradientRequest, RowFunction, kernel_for, run_on_chunk
from .weight_sum import WeightSum


class PassInputs(NamedTuple):
    """All that a pass works on."""

    heads: list[Head]  # each with x (N, H)
    # The row function's arrays (N, ...). Any "valid_rows" (N,) is false where a row is masked.
    per_row: NamedArrays
    shared: NamedArrays  # its arrays that every chunk gets whole
    n_rows: int
    chunk_size: ChunkSize


def chunked_forward_backward(
    fn: RowFunction,
    inputs: PassInputs,
    request: GradientRequest,
    cotangents: NamedArrays,
    after: Arrays,
) -> tuple[NamedArrays, "GradientSums"]:
    """Project each chunk, apply `fn`, and take the requested gradients while the chunk is alive.

    Args:
        cotangents: Those of some outputs of `fn`, each (N, ...).
        after: Nothing for a read's first pass. A later pass starts after these results of the
            last one. It returns no outputs, except for a user's function, which has to be checked.
    """
    inputs = _with_chunk_size_for(request, inputs)
    chunks = chunk_slices(inputs.n_rows, inputs.chunk_size.rows)
    chunk_rows = chunks[0].stop
    ballast = mx.stop_gradient(inputs.heads[0].arrays["weight"]) if inputs.heads else None
    pacer = Pacer(ballast)
    sums = GradientSums(inputs, request, len(chunks), pacer)
    cotangents = sums.scaled_for_float16(fn, cotangents, chunk_rows)
    sparse_share = fn.sparse_share if list(cotangents) == ["value"] else None
    keeps_outputs = not after or fn.is_user_function

    prepared_heads = []
    for head in inputs.heads:
        head = head.with_arrays(pacer.after(head.per_row, after, Wait.NONE))
        prepared_heads.append(head.prepared_for_pass(chunk_rows, inputs.chunk_size.bytes, pacer))
    waits = _choose_waits(prepared_heads, request, sums.weight_sum, chunk_rows, len(chunks))

    chunk_outputs: list[NamedArrays] = []
    milestones: Arrays = []
    work = after  # These are the last results so far, which the next chunk waits for.
    per_row = [inputs.per_row, cotangents, *(head.per_row for head in inputs.heads)]
    for chunk in cut_into_chunks(per_row, chunks):
        # The cotangents wait too: a gather's gradient needs nothing else, not even the logits.
        chunk = pacer.after(chunk, work, waits.before_chunk, waits.last_op_size)
        arrays, chunk_cotangents, *hidden = chunk
        milestones.append(next(x for group in (*hidden, arrays) for x in group.values()))
        heads = [head.with_arrays(x) for head, x in zip(prepared_heads, hidden, strict=True)]
        if request.head is not None:
            heads[request.head] = _with_masked_rows_zeroed(heads[request.head], arrays, request)

        # The first matmul: x @ weight.T.
        is_first_chunk = len(milestones) == 1
        metered = (
            [h.metered(inputs.n_rows, bool(after)) for h in heads] if is_first_chunk else heads
        )
        projected = [head.forward() for head in metered]
        logits = [z for z, _ in projected]  # each (n, V)
        logits = pacer.after(logits, logits, waits.after_logits)

        # The row function, and dlogits (n, V).
        outputs, grads = run_on_chunk(fn, logits, arrays | inputs.shared, request, chunk_cotangents)
        grads = pacer.after(grads, grads.values(), waits.after_dlogits)

        # The second matmul: dx = dlogits @ weight.
        if request.head is not None:
            head = heads[request.head]
            _, product = projected[request.head]
            dlogits = grads.pop("logits")
            if is_first_chunk and head.observer is not None:
                n_matmuls = len(head.gradients_with_a_matmul(request.names))
                is_sparse = sparse_share is not None and "x" in request.names
                dlogits = head.observer.before_gradients(
                    dlogits, n_matmuls * inputs.n_rows, is_sparse
                )
            of_head, dproduct = head.backward(product, dlogits, request.names, sparse_share)
            grads |= of_head
        work = sums.add(grads)
        if keeps_outputs:
            chunk_outputs.append(outputs)
            work += outputs.values()

        # The third matmul, if the weight is trained: dweight += dlogits.T @ x.
        if sums.weight_sum is not None:
            work = sums.weight_sum.add(head.arrays["x"], dproduct, work)

    if len(chunks) > 1:
        sums.reach_in_order(milestones)
    if not keeps_outputs:
        return {}, sums
    joined = {name: mx.concatenate([each[name] for each in chunk_outputs]) for name in outputs}
    # Whichever result is evaluated first, all the chunks are then done with.
    joined = pacer.after(joined, work, Wait.NONE)
    kernel = kernel_for(fn, request, cotangents)
    if joined and kernel is not None:
        joined = kernel.finish(joined, inputs.per_row | inputs.shared)
    if inputs.heads and inputs.heads[0].observer is not None:
        joined = inputs.heads[0].observer.after_pass(joined)
    return joined, sums


def _with_chunk_size_for(request: GradientRequest, inputs: PassInputs) -> PassInputs:
    if request.head is None or inputs.heads[request.head].main_parameter not in request.names:
        return inputs
    hidden_size = inputs.heads[request.head].arrays["x"].shape[1]
    return inputs._replace(chunk_size=inputs.chunk_size.for_weight_gradient(hidden_size))


def _with_masked_rows_zeroed(head: Head, arrays: NamedArrays, request: GradientRequest) -> Head:
    """A parameter's gradient sums over rows, where a NaN would get past its row's gradient of 0."""
    has_sum_over_rows = any(name not in PER_ROW for name in request.names)
    if "valid_rows" not in arrays or not has_sum_over_rows:
        return head
    return head.with_rows(lambda x: mx.where(arrays["valid_rows"][:, None], x, 0))


class _Waits(NamedTuple):
    """Where the host waits in each chunk."""

    before_chunk: Wait
    after_logits: Wait = Wait.INSIDE_CHUNK
    after_dlogits: Wait = Wait.INSIDE_CHUNK
    last_op_size: int = 0  # the elements that the last matmuls of a chunk bind


def _choose_waits(
    heads: list[Head],
    request: GradientRequest,
    weight_sum: WeightSum | None,
    chunk_rows: int,
    n_chunks: int,
) -> _Waits:
    """Let the host run ahead by one matmul, unless there is no room for that."""
    if n_chunks == 1:
        return _Waits(Wait.NONE, Wait.NONE, Wait.NONE)
    if not heads:
        return _Waits(Wait.FOR_THIS_WORK)
    if weight_sum is None or request.head is None:
        return _Waits(Wait.FOR_PREVIOUS_CHUNK, last_op_size=chunk_rows * heads[0].classes)
    if weight_sum.is_float32:
        return _Waits(Wait.FOR_THIS_WORK)
    head = heads[request.head]
    if head.is_dequantized:  # The dense copy takes the room of the logits.
        return _Waits(Wait.FOR_THIS_WORK, after_dlogits=Wait.FOR_THIS_WORK)
    # The chunk ends with two matmuls, each of which binds an (n, V) and a (V, H).
    hidden_size = head.arrays["x"].shape[1]
    last_op_size = 2 * (chunk_rows + hidden_size) * head.classes
    return _Waits(Wait.FOR_PREVIOUS_CHUNK, last_op_size=last_op_size)


class GradientSums:
    """Collects the requested gradients over the chunks of one pass.

    An array with a row for each row gets a part from each chunk. Any other gets a sum in float32.
    """

    def __init__(
        self, inputs: PassInputs, request: GradientRequest, n_chunks: int, pacer: Pacer
    ) -> None:
        self.request = request
        self.head = None if request.head is None else inputs.heads[request.head]
        self.weight_sum: WeightSum | None = None
        self._parts: dict[Any, Arrays] = {}
        self._unscale = mx.array(1.0)
        if self.head is None:
            self._arrays = inputs.per_row | inputs.shared
            self._per_row_names = set(inputs.per_row)
        else:
            self._arrays = self.head.arrays | {k: inputs.per_row[k] for k in request.columns}
            self._per_row_names = {*PER_ROW, *request.columns}
            if self.head.main_parameter in request.names:
                self.weight_sum = WeightSum(self.head, n_chunks, inputs.chunk_size.bytes, pacer)

    def scaled_for_float16(
        self, fn: RowFunction, cotangents: NamedArrays, chunk_rows: int
    ) -> NamedArrays:
        """Return the cotangents to use in the pass. `finished` undoes any scaling."""
        head = self.head
        bound = fn.dlogits_bound(self.request.head)
        if head is None or bound is None or head.arrays["x"].dtype != mx.float16:
            return cotangents
        amplification = float16.amplification(head.arrays, head.quantization)
        scale = float16.cotangent_scale(cotangents, bound, amplification, chunk_rows)
        self._unscale = 1 / scale
        return {name: cotangent * scale for name, cotangent in cotangents.items()}

    def add(self, grads: NamedArrays) -> Arrays:
        """Take one chunk's gradients, and return the arrays that hold them."""
        for name, grad in grads.items():
            parts = self._parts.setdefault(name, [])
            if name in self._per_row_names:
                is_of_head = self.head is not None and name in PER_ROW
                # The gradient of a few columns may be a view, which would keep its whole chunk.
                parts.append(grad if is_of_head else mx.contiguous(grad))
            else:
                widened = grad.astype(mx.result_type(grad, mx.float32))
                self._parts[name] = [sum(parts, widened)]
        return [self._parts[name][-1] for name in grads]

    def reach_in_order(self, milestones: Arrays) -> None:
        """Each sum ends a chain through all the chunks. Parts are joined in their order anyway."""
        for name in self._parts.keys() - self._per_row_names:
            self._parts[name] = reached_in_order(self._parts[name], milestones)
        if self.weight_sum is not None:
            self.weight_sum.parts = reached_in_order(self.weight_sum.parts, milestones)

    def finished(self, name: Any, factor: mx.array) -> mx.array:
        """Return a gradient times `factor`, which is a scalar or one for each row, rounded once."""
        factor = factor * self._unscale
        if self.weight_sum is not None and name == self.weight_sum.head.main_parameter:
            return self.weight_sum.finished(factor)
        array = self._arrays[name]
        if factor.ndim:
            factor = factor.reshape(-1, *[1] * (array.ndim - 1))
        parts = self._parts[name]
        grad = mx.concatenate(parts) if array.ndim else parts[0]
        return (grad * factor).astype(array.dtype)
