"""Builds the passes that some results need, and replays the recorded ops on their outputs.

It runs at two places. `plan_sum` is for wherever rows are summed away, when the mask is known. That
serves evaluation, and whatever an unknown op makes of the sum. `plan_results` is for the end of a
differentiated or compiled function, when the loss and all that is returned beside it are known.

Both first decide which of the earlier passes should stay, and leave the rest to a `Plan`.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx

from ..compat.arrays import overwrite
from ..compat.autodiff import float_names
from ..compat.graph_state import is_evaluated
from ..heads.head import PER_ROW
from ..loop.head_call import HeadCall
from ..steps import all_in_order
from .counting import current_counter
from .groups import Group
from .nodes import Op, RecordedRead, Source, Use, Value
from .passes import Plan
from .recording import Reduced, are_rows_taken, node_of


def plan_sum(op: Op, may_be_loss: bool) -> mx.array | None:
    """Return the values of a sum of rows from a better pass, or None if there is none.

    With `may_be_loss`, a trained head's gradient is precomputed. That is a large guess, which only
    pays where `plan_results` will be able to drop it.
    """
    known = {x: x.array for x in all_in_order([op], _is_planned_sum) if x.is_planned_sum}
    plan = Plan([op], [op], known)
    groups = [group for group in plan.groups if not _use_earlier_passes(plan, group)]
    for group in groups:
        # A later sum may share this pass, and be differentiated even if this one is not.
        group.differentiated = group.differentiated or group.values_of_reads()[:1]
        group.expect_gradients(None)
        if not may_be_loss:
            names = [name for name in group.expected.names if name in PER_ROW]
            group.expected = group.expected._replace(names=names)
    plan.build_passes(groups, is_final=False)
    return plan.loss_value(op) if plan.has_other_pass else None


def plan_results(results: Sequence[Reduced], losses: Sequence[Reduced]) -> None:
    """Point all that a function returns to the passes that it needs. Some may be its losses."""
    device = mx.default_device()
    recorded = [(x, node) for x in results if (node := node_of(x)) and node.device == device]
    if not recorded:
        return
    nodes = [node for _, node in recorded]
    loss_ids = {id(x) for x in losses}
    loss_nodes = [node for x, node in recorded if id(x) in loss_ids]

    # Once the results have let go of their passes, any that is still held will run anyway.
    for x, node in recorded:
        overwrite(x, mx.zeros(node.shape, node.dtype))
        x._forget()
    plan = Plan(nodes, loss_nodes, _values_to_keep(nodes))
    differentiated_names = functools.cache(_differentiated_names)
    for group in plan.groups:
        group.expect_gradients(differentiated_names)
    plan.build_passes(plan.groups, is_final=True)
    for x, node in recorded:
        overwrite(x, plan.loss_value(node) if id(x) in loss_ids else plan.value(node))


def _is_planned_sum(x: Value) -> bool:
    return x.is_planned_sum


def _use_earlier_passes(plan: Plan, group: Group) -> bool:
    """Serve a group from passes that will run anyway, if they have all the rows that it needs."""
    if any(_first_pass_is_fixed(read) or are_rows_taken(read) for read in group.reads):
        plan.keep_first_passes(group)
        return True
    for read in group.reads:
        if read.earlier_pass is None:
            return False
        bound = read.earlier_pass.bound
        if bound is not None and not bound.covers(plan.needed_rows(group, [read])):
            return False
    for source in group.sources:
        assert source.read.earlier_pass is not None
        plan.use(source, source.read.earlier_pass.outputs[source.name])
    return True


def _first_pass_is_fixed(read: RecordedRead) -> bool:
    """Stored logits may be compared with its values, which another pass would round differently."""
    return read.has_stored_logits() or any(is_evaluated(use.array) for use in read.first_uses)


def _values_to_keep(results: Sequence[Value]) -> dict[Value, Any]:
    """Return the nodes that need no new pass, with their values.

    The program holds their passes by some other way, or has stored their logits after all.
    """

    def is_held(use: Use) -> bool:
        return use.record() is not None or is_evaluated(use.array)

    @functools.cache
    def uses_stored_logits(read: RecordedRead) -> bool:
        """In half precision, several reads' gradients have to meet in a pass of their own."""
        flat = read.flat
        is_half = any(p.call.head.dtype.size <= 2 for p in flat.projections)
        may_cancel = is_half and (flat.is_float32 or bool(flat.fn.needs_float32_sum))
        is_free = not any(map(is_held, (*read.first_uses, *read.later_uses)))
        is_stored = len(flat.projections) == 1 and read.has_stored_logits()
        return is_stored and is_free and not may_cancel

    of_stored_logits = functools.cache(lambda read: read.flat.of_stored_logits())

    @functools.cache
    def holds_later_pass(read: RecordedRead) -> bool:
        is_fixed_by_storage = read.has_stored_logits() and not uses_stored_logits(read)
        return is_fixed_by_storage or any(map(is_held, read.later_uses))

    kept: dict[Value, Any] = {}
    behind_later_pass: set[Value] = set()
    for x in all_in_order(results):
        if isinstance(x, Source):
            behind_later_pass.update([x] if holds_later_pass(x.read) else [])
            if x in behind_later_pass or any(map(is_held, x.read.first_uses)):
                kept[x] = x.array
            elif uses_stored_logits(x.read):
                kept[x] = of_stored_logits(x.read)[x.name].astype(x.dtype)
        elif isinstance(x, Op) and not behind_later_pass.isdisjoint(x.inputs):
            behind_later_pass.add(x)
            if x.array is not None:
                kept[x] = x.array
    return kept


def _differentiated_names(call: HeadCall) -> Collection[str]:
    counter = current_counter.get()
    arrays = call.head.arrays
    likely = PER_ROW if call.will_be_differentiated else ()
    return [k for k in float_names(arrays) if counter.is_differentiated(arrays[k], k in likely)]
