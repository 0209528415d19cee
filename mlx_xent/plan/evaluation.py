"""Plans the arrays that a program evaluates outside any transform, as a scoring loop does.

On stock MLX the first evaluation stores the logits, and every other result uses those. Ours are
gone after each pass. So one pass has to serve all that is evaluated now, and also the results of
the same rows that the program still holds:

    loss = cross_entropy(z[:, :-1], targets).mean()
    accuracy = (z.argmax(-1)[:, :-1] == targets).mean()
    print(loss.item(), accuracy.item())  # The first `item` computes both.
"""

import functools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..compat.autodiff import NamedArrays
from ..compat.graph_state import is_evaluated
from ..loop.head_call import HeadCall, Projection
from ..loop.row_function import GradientRequest
from ..steps import all_in_order
from .counting import Counter, counting_by, current_counter
from .groups import Group, find_groups, find_series
from .nodes import RecordedRead, Source, Value, reads_behind
from .planner import plan_results
from .recording import Reduced, arrays_made_from, from_pass, node_of, reads_of_call
from .release import Released


def plan_evaluation(arrays: Sequence[Reduced]) -> None:
    """Call this before the program evaluates these arrays."""
    wanted = _unevaluated(arrays)
    calls = {p.call for read in _reads_behind(wanted) for p in read.flat.projections}
    if all(len(reads_of_call(call)) < 2 for call in calls):
        return
    companions = _companions(wanted, calls)
    _move_to_all_rows(_reads_behind([*wanted, *companions]))

    wanted_reads = _reads_behind(wanted)
    groups = [g for g in _groups([*wanted, *companions]) if not wanted_reads.isdisjoint(g.reads)]
    in_groups = {read for group in groups for read in group.reads}
    arrays = [*wanted, *(x for x in companions if _reads_behind([x]) <= in_groups)]
    with_other_chunks = _reads_whose_chunks_would_change(groups)
    arrays = [x for x in arrays if with_other_chunks.isdisjoint(_reads_of_thresholds(x))]
    groups = _groups(arrays)
    if all(len(group.reads) == 1 for group in groups):
        return

    # The program's other arrays are not being evaluated, so the passes that they hold need not run.
    others = Released.of_reads({read for group in groups for read in group.reads}, kept=arrays)
    counter = _CounterOfAllRows() if any(map(_reads_of_thresholds, arrays)) else None

    def plan() -> None:
        with counting_by(counter or current_counter.get()):
            plan_results(arrays, losses=[])
        others.restore()

    others.meanwhile(plan)


def _unevaluated(arrays: Any) -> list[Reduced]:
    return [x for x in arrays if node_of(x) and not is_evaluated(x)]


def _nodes(arrays: Sequence[Reduced]) -> list[Value]:
    return [node for node in map(node_of, arrays) if node is not None]


def _sources(arrays: Sequence[Reduced]) -> list[Source]:
    return [x for x in all_in_order(_nodes(arrays)) if isinstance(x, Source)]


def _reads_behind(arrays: Sequence[Reduced]) -> set[RecordedRead]:
    return reads_behind(_nodes(arrays))


def _groups(arrays: Sequence[Reduced]) -> list[Group]:
    return find_groups(_sources(arrays), with_cotangent=())


def _companions(wanted: Sequence[Reduced], calls: Collection[HeadCall]) -> list[Reduced]:
    """Return the program's other results of these calls, which it is likely to evaluate next.

    Beside a sum, an array of rows is mostly a mere step towards it, and would need all the rows.
    """
    wanted_ids = {id(x) for x in wanted}
    wants_rows = any(node.reads_of_rows for node in _nodes(wanted))

    @functools.cache
    def can_run_now(read: RecordedRead) -> bool:
        is_of_calls = all(p.call in calls for p in read.flat.projections)
        return is_of_calls and not read.flat.follows_a_collective([])

    return [
        x
        for x in arrays_made_from(read for call in calls for read in reads_of_call(call))
        if id(x) not in wanted_ids
        if wants_rows or not _nodes([x])[0].reads_of_rows
        if all(map(can_run_now, _reads_behind([x])))
    ]


# An array with some of the logits may yet be compared with the stored ones, which are put together
# from the chunks of its first pass (logits/storage.py). Any other pass has to have the same chunks.


def _reads_of_thresholds(x: Reduced) -> Collection[RecordedRead]:
    node = node_of(x)
    return node.reads_of_rows if node is not None and node.may_be_logits else ()


def _reads_whose_chunks_would_change(groups: Sequence[Group]) -> set[RecordedRead]:
    changed = set()
    for series in find_series(groups):
        reads = [read for group in series for read in group.reads]
        chunk_rows = min(read.flat.chunk_size.rows for read in reads)
        changed |= {x for x in reads if len(series) > 1 or x.flat.chunk_size.rows != chunk_rows}
    return changed


class _CounterOfAllRows(Counter):
    def bound(self, counted: mx.array) -> None:
        return None


def _move_to_all_rows(reads: Collection[RecordedRead]) -> None:
    """Let a loss of most rows, such as `z[:, :-1]`, join the reads of all rows of its heads."""
    projections = [p for read in reads for p in read.flat.projections]
    whole = {p.call: p for p in projections if not p.selections}
    for read in reads:
        rows = _rows_to_move(read, whole)
        if rows is not None:
            outputs = _outputs_by_all_rows(read, rows, whole)
            released = Released.of_reads({read})
            released.meanwhile(functools.partial(released.restore, {read: outputs}.__getitem__))


def _rows_to_move(read: RecordedRead, whole: dict[HeadCall, Projection]) -> mx.array | None:
    """Return the numbers (n,) of its rows among all, or None if it has to stay as it is."""
    flat = read.flat
    may_give_logits = flat.fn.kernel is None
    if may_give_logits or read.is_first_pass_fixed():
        return None
    numbers = []
    for projection in flat.projections:
        call = projection.call
        is_most = bool(projection.selections) and call.n_rows <= 2 * projection.n_rows
        if not is_most or projection.has_repeats or call not in whole:
            return None
        all_numbers = mx.arange(call.n_rows).reshape(*call.hidden.shape[:-1], 1)
        numbers.append(projection.rows_of(all_numbers).squeeze(1))
    has_one_size = len({p.call.n_rows for p in flat.projections}) == 1
    are_alike = has_one_size and all(mx.array_equal(x, numbers[0]) for x in numbers[1:])
    return numbers[0] if are_alike else None


def _outputs_by_all_rows(
    read: RecordedRead, rows: mx.array, whole: dict[HeadCall, Projection]
) -> NamedArrays:
    """Return its outputs (n, ...) from a new read of all N rows."""
    projections = [whole[p.call] for p in read.flat.projections]
    n_rows = projections[0].n_rows
    # Any other row gets the arrays of the first. Its outputs are not used.
    positions = mx.zeros(n_rows, mx.int32).at[rows].add(mx.arange(len(rows)))  # (N,)

    def spread(arrays: NamedArrays) -> NamedArrays:
        return {name: x[positions] for name, x in arrays.items()}

    flat = replace(read.flat, projections=projections, per_row=spread(read.flat.per_row))
    flat = replace(flat, n_rows=n_rows)
    of_whole_logits = read.of_whole_logits
    outputs = flat.run(GradientRequest(), None, total=False, after=[])
    moved = RecordedRead(
        flat=flat,
        n_first_rows=n_rows,
        needed=None if read.needed is None else read.needed[positions],
        find_formula=lambda: None,
        has_stored_logits=read.has_stored_logits,
        of_whole_logits=lambda *values_of: spread(of_whole_logits(*values_of)),
        first_outputs=outputs,
    )
    for projection in projections:
        projection.call.storage.reads.append(weakref.ref(moved))
    sources = {name: Source(moved, name, y.shape, y.dtype) for name, y in outputs.items()}
    return {name: from_pass(outputs[name], source)[rows] for name, source in sources.items()}
