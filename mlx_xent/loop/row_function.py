"""What a pass computes from each chunk of logits, and the gradient of that for one chunk."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.autodiff import Arrays, NamedArrays, named_vjp
from ..heads.float16 import Bound

# It takes a chunk of each of its logits (n, V), and its other arrays. It returns arrays (n, ...).
Forward = Callable[[Arrays, NamedArrays], NamedArrays]


class FusedKernel(NamedTuple):
    """A quicker form of a row function, which goes over a chunk's memory only once.

    Attributes:
        run: It takes what `Forward` takes, and either None or the cotangent (n,) of "value". It
            returns some statistics (n,), and with a cotangent the gradient of its first logits.
        finish: It turns the statistics and other arrays of all N rows into the outputs, so that
            these small ops are not repeated for every chunk.
    """

    run: Callable[[Arrays, NamedArrays, mx.array | None], tuple[NamedArrays, Any]]
    finish: Callable[[NamedArrays, NamedArrays], NamedArrays] = lambda statistics, _: statistics


class RowFunction(NamedTuple):
    """A function that treats each row of some logits on its own. Only `forward` is required.

    Attributes:
        forward: The function. The output named "value" is the loss of each row, and the only one
            whose gradient can be precomputed. Unless it is a user's function, it must get all its
            arrays as arguments: `named_vjp` in compat/autodiff.py says why.
        kernel: A quicker form, for the outputs and for the gradient of "value".
        dlogits_bounds: For each of its logits, a bound on their gradient, or None. Only float16
            needs one: see heads/float16.py.
        has_value: Whether there is an output "value", with one float for each row.
        needs_float32_sum: The outputs whose gradient another read's may all but cancel, as those
            of a logsumexp and a gather do. See loop/joint_backward.py.
        logit_operands: The names of its arrays that go into the logits, as a learned temperature
            does. Their gradients may cancel too, and are taken in float32.
        columns: The names of those that are the logits of a few more classes. They have a row for
            each row, and their gradients are precomputed together with a head's.
        has_kinks: Whether its gradient can jump, as that of a `max` does. See loop/kinks.py.
        writes_masked_rows: Whether a row that is not valid still gets outputs, from the other
            arrays alone. Otherwise its outputs are 0.
        is_user_function: Whether it comes from `map_logits`, and needs loop/user_checks.py.
        sparse_share: If the gradient of "value" may be sparse, the share of exact classes.
        formula: If given, a promise that any function with an equal one computes the same from the
            same arguments. The planner can then take both functions' rows in one pass.
    """

    forward: Forward
    kernel: FusedKernel | None = None
    dlogits_bounds: Sequence[Bound | None] = ()
    has_value: bool = True
    needs_float32_sum: Collection[str] = ()
    logit_operands: Collection[Any] = ()
    columns: Collection[Any] = ()
    has_kinks: bool = False
    writes_masked_rows: bool = False
    is_user_function: bool = False
    sparse_share: float | None = None
    formula: Hashable = None

    def dlogits_bound(self, index: int | None) -> Bound | None:
        """Return the bound for the logits with this index, if there is one."""
        if index is None or index >= len(self.dlogits_bounds):
            return None
        return self.dlogits_bounds[index]


class GradientRequest(NamedTuple):
    """The gradients that one pass takes. By default there are none.

    They are those of the named arrays of one head, or with no head, of the row function's own.
    Some of the row function's `columns` may come with those of a head.
    """

    head: int | None = None
    names: Collection[Any] = ()
    columns: Collection[Any] = ()


def kernel_for(
    fn: RowFunction, request: GradientRequest, cotangents: NamedArrays
) -> FusedKernel | None:
    """Return the function's kernel, if it has one that can serve this request."""
    is_of_first_value = request.head == 0 and list(cotangents) == ["value"]
    can_serve = not request.names or (is_of_first_value and not request.columns)
    return fn.kernel if can_serve else None


def run_on_chunk(
    fn: RowFunction,
    logits: Arrays,
    arrays: NamedArrays,
    request: GradientRequest,
    cotangents: NamedArrays,
) -> tuple[NamedArrays, NamedArrays]:
    """Return a chunk's outputs, or its kernel's statistics, and the gradients of `chunk_vjp`."""
    kernel = kernel_for(fn, request, cotangents)
    if kernel is not None:
        statistics, dlogits = kernel.run(logits, arrays, cotangents.get("value"))
        return statistics, {"logits": dlogits} if request.names else {}
    if not request.names:
        return fn.forward(logits, arrays), {}
    outputs = {}

    def forward_and_keep(logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        if request.columns:  # The gradients of `logit_operands` are taken in float32.
            logits = [z.astype(mx.result_type(z, mx.float32)) for z in logits]
        outputs.update(fn.forward(logits, arrays))
        return outputs

    grads = chunk_vjp(forward_and_keep, logits, arrays, request, cotangents)
    return outputs, grads


def chunk_vjp(
    forward: Forward,
    logits: Arrays,
    arrays: NamedArrays,
    request: GradientRequest,
    cotangents: NamedArrays,
) -> NamedArrays:
    """Return the gradients of a head's "logits" and any columns, or else of the named arrays."""
    logits_keys = ["logits" if i == request.head else ("logits", i) for i in range(len(logits))]

    def of_inputs(inputs: NamedArrays) -> NamedArrays:
        return forward([inputs[key] for key in logits_keys], {k: inputs[k] for k in arrays})

    inputs = arrays | dict(zip(logits_keys, logits, strict=True))
    wanted = request.names if request.head is None else ["logits", *request.columns]
    return named_vjp(of_inputs, inputs, wanted, cotangents, is_inner=True)
