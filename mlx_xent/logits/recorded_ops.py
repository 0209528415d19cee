"""The table of the ops that are recorded on a `Reduced` array, for the planner.

MLX's own op gives the result. Under `enable()`, any other function of `mx` that gives one array is
recorded too, as one of which nothing is known. What is not recorded costs nothing more, but its
result keeps the passes that its arguments had: all rows, unless they had been summed before.
"""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..plan.nodes import Constant, Kind, Op, Source, Value
from ..plan.planner import plan_sum
from ..plan.recording import Reduced, from_pass, record_of, record_op
from ..steps import all_in_order
from . import indexing, ops, patterns
from .reduced import Provenance
from .scope import current_scope

_NAMES_OF_KIND = {
    Kind.ELEMENTWISE: ops.CONTINUOUS_OPS,
    Kind.COMPARISON: ops.DISCONTINUOUS_OPS,
    # The kinds below say more about some of those ops.
    Kind.ADD: "__add__ __radd__ __sub__ __rsub__ add subtract",
    Kind.MULTIPLY: "__mul__ __rmul__ multiply __and__ logical_and",
    Kind.DIVIDE: "__truediv__ divide",
    Kind.WHERE: "where",
    Kind.CAST: "astype asarray contiguous __neg__ negative",
    Kind.STOP_GRADIENT: "stop_gradient",
    Kind.RESHAPE: "reshape flatten unflatten squeeze expand_dims",
    Kind.REARRANGE: "__getitem__ take take_along_axis transpose swapaxes broadcast_to",
    Kind.JOIN: "stack concatenate",
    Kind.SUM: "sum mean",
    Kind.REDUCTION: "max min logsumexp argmax argmin all any prod std var",
    Kind.OTHER: "softmax log_softmax topk cross_entropy cumsum pad",
    Kind.UNKNOWN: "sort argsort partition argpartition put_along_axis",
}
KINDS = {name: kind for kind, names in _NAMES_OF_KIND.items() for name in names.split()}

# A `Logits` does not know these ops.
ONLY_RECORDED = [name for name in KINDS if name not in ops.RULES]


def recorded(
    name: str,
    op: Callable[..., Any],
    result: Any,
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """Return `result`, which is `op(*args, **options)`, with a node if the op can be replayed.

    A sum of rows comes from the planner.
    """
    if not isinstance(result, mx.array) or current_scope.get().is_plain:
        return result
    node = _record(KINDS.get(name, Kind.UNKNOWN), op, result, args, options)
    if node is None:
        return result
    record = record_of(result)
    if record is not None and record.node is not None:  # The op's rule has made a new read.
        if _is_better_planned(node, record.provenance):
            return from_pass(result, node, record.provenance)
        return result

    if node.kind is Kind.SUM and node.inputs[0].reads_of_rows:
        planned = plan_sum(node, may_be_loss=current_scope.get().is_in_derivative)
        if planned is not None:
            return from_pass(planned, node)
    return Reduced(result, node, None if record is None else record.provenance)


def _is_better_planned(node: Op, provenance: Provenance | None) -> bool:
    """Whether the planner should see the reads that an op has joined, in place of the new one.

    The new read would hide their masks in its recipe. It would also lose their fused kernels,
    unless it is a log-probability.
    """
    if provenance is None or not node.is_row_wise or provenance.recipe.shape[-1] > 1:
        return False
    if patterns.match_log_probability(provenance.recipe) is not None:
        return False
    return any(_has_kernel(x) or _may_apply_mask(x) for x in all_in_order([node]))


def _has_kernel(node: Value) -> bool:
    return isinstance(node, Source) and node.read.flat.fn.kernel is not None


def _may_apply_mask(node: Value) -> bool:
    if not isinstance(node, Op) or node.kind not in (Kind.MULTIPLY, Kind.WHERE):
        return False
    return any(isinstance(x, Constant) and x.array.size > 1 for x in node.inputs)


def _record(
    kind: Kind,
    op: Callable[..., Any],
    real: mx.array,
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> Op | None:
    """Bring all arrays to the top of the arguments, where a step has its nodes."""
    if kind is Kind.JOIN:
        arrays, *others = args
        options = options | dict(zip(["axis"], others, strict=False))
        return record_op(kind, functools.partial(_join, op), arrays, options, real)
    if op.__name__ == "__getitem__":
        x, index = args
        items = index if isinstance(index, tuple) else (index,)
        items = tuple(mx.array(item) if isinstance(item, list) else item for item in items)
        is_reshape = real.size == x.size and indexing.keeps_the_order(items)
        return record_op(Kind.RESHAPE if is_reshape else kind, _get, (x, *items), {}, real)
    return record_op(kind, op, args, options, real)


# These are the functions of steps.


def _join(op: Callable[..., mx.array], *arrays: mx.array, **options: Any) -> mx.array:
    return op(list(arrays), **options)


def _get(x: mx.array, *items: Any) -> mx.array:
    return x[items]
