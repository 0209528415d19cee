"""Builds the passes that some results need, and replays the recorded ops on their outputs.

It runs at two places. `plan_sum` is for wherever rows are summed away, when the mask is known.
That serves evaluation, and whatever an unknown op makes of the sum. `plan_results` is for the end
of a differentiated or compiled function, when the loss and all that is returned with it are known.
Outside any transform, evaluation.py calls that for what the program evaluates.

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
from .nodes import Op, RecordedRead, Source, Use, Value, reads_behind
from .passes import Plan
from .recording import Reduced, are_rows_taken, node_of
from .release import Released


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
    op.passes = plan.new_passes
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

    def point_to_new_passes() -> None:
        plan = Plan(nodes, loss_nodes, _values_to_keep(nodes))
        differentiated_names = functools.cache(_differentiated_names)
        for group in plan.groups:
            group.expect_gradients(differentiated_names)
        plan.build_passes(plan.groups, is_final=True)
        for x, node in recorded:
            overwrite(x, plan.loss_value(node) if id(x) in loss_ids else plan.value(node))

    # Once the results have let go of their passes, any that is still held will run anyway.
    Released(x for x, _ in recorded).meanwhile(point_to_new_passes)


def _is_planned_sum(x: Value) -> bool:
    return x.is_planned_sum


def _use_earlier_passes(plan: Plan, group: Group) -> bool:
    """Serve a group from passes that will run anyway, if they have all the rows that it needs."""
    if any(read.is_first_pass_fixed() or are_rows_taken(read) for read in group.reads):
        plan.keep_first_passes(group)
        return True
    outputs_of = {}
    for read in group.reads:
        earlier = read.earlier_pass()
        if earlier is None:
            return False
        if earlier.bound is not None and not earlier.bound.covers(plan.needed_rows(group, [read])):
            return False
        outputs_of[read] = earlier.outputs
    for source in group.sources:
        plan.use(source, outputs_of[source.read][source.name])
    return True


def _values_to_keep(results: Sequence[Value]) -> dict[Value, Any]:
    """Return the nodes that need no new pass, with their values.

    The program holds their passes by some other way, or has stored their logits after all.
    """
    order = all_in_order(results)
    built = [x for x in order if isinstance(x, Op) and x.array is not None]
    evaluated = [x for x in built if x.array is not None and is_evaluated(x.array)]
    in_evaluated = reads_behind(evaluated)

    kept: dict[Value, Any] = {}
    behind_later_pass: set[Value] = set()
    of_stored_logits = functools.cache(lambda read: read.flat.of_stored_logits())
    for x in order:
        if isinstance(x, Source):
            read = x.read
            holds_later = read in in_evaluated or _is_any_alive(read.later_uses)
            is_first_evaluated = any(map(is_evaluated, read.first_outputs.values()))
            holds_first = is_first_evaluated or _is_any_alive(read.first_uses)
            is_stored = read.has_stored_logits()
            if is_stored and not (holds_later or holds_first) and _can_use_stored_logits(read):
                kept[x] = of_stored_logits(read)[x.name].astype(x.dtype)
            elif is_stored or holds_later:
                kept[x] = x.array
                behind_later_pass.add(x)
            elif holds_first:
                kept[x] = x.array
        elif isinstance(x, Op) and not behind_later_pass.isdisjoint(x.inputs):
            behind_later_pass.add(x)
            if x.array is not None:
                kept[x] = x.array
    return kept


def _is_any_alive(uses: Sequence[Use]) -> bool:
    return any(use() is not None for use in uses)


def _can_use_stored_logits(read: RecordedRead) -> bool:
    """In half precision, gradients that may cancel have to meet in a pass of their own."""
    flat = read.flat
    is_half = any(projection.call.head.dtype.size <= 2 for projection in flat.projections)
    may_cancel = is_half and (flat.is_float32 or bool(flat.fn.needs_float32_sum))
    return len(flat.projections) == 1 and not may_cancel


def _differentiated_names(call: HeadCall) -> Collection[str]:
    counter = current_counter.get()
    arrays = call.head.arrays
    likely = PER_ROW if call.will_be_differentiated else ()
    return [k for k in float_names(arrays) if counter.is_differentiated(arrays[k], k in likely)]
