"""Builds the passes that some results need, and replays the recorded ops on their outputs.

It runs at two places. `plan_sum` is for wherever rows are summed away, when the mask is known. That
serves evaluation, and whatever an unknown op makes of the sum. `plan_results` is for the end of a
differentiated or compiled function, when the loss and all that is returned beside it are known.

A plan has three parts: which rows are needed (needs.py), which reads share a pass (groups.py), and
whether the rows' cotangents are known during that pass (terms.py).
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.arrays import overwrite
from ..compat.autodiff import Arrays, NamedArrays, float_names, with_vjp
from ..compat.graph_state import is_evaluated
from ..heads import float16
from ..heads.head import PER_ROW
from ..loop.head_call import HeadCall
from ..loop.row_function import GradientRequest
from ..steps import all_in_order
from .counting import Bound, TracedBound, current_counter
from .groups import Group, find_groups, find_series
from .merging import merge_group, merge_series
from .needs import Need, Needs, all_of, any_of
from .nodes import Constant, EarlierPass, Op, RecordedRead, Source, Use, Value
from .recording import Reduced, node_of
from .row_loss import RowLoss, as_matrix, find_row_loss
from .terms import Terms, reached_by_gradient


def plan_sum(op: Op, may_be_loss: bool) -> mx.array | None:
    """Return the values of a sum of rows from a better pass, or None if there is none.

    With `may_be_loss`, a trained head's gradient is precomputed. That is a large guess, which only
    pays where `plan_results` will be able to drop it.
    """
    known = {x: x.array for x in all_in_order([op], _is_planned_sum) if x.is_planned_sum}
    plan = _Plan([op], [op], known)
    groups = [group for group in plan.groups if not _use_earlier_passes(plan, group)]
    for group in groups:
        group.expect_gradients(None)
        if not may_be_loss:
            names = [name for name in group.expected.names if name in PER_ROW]
            group.expected = group.expected._replace(names=names)
    plan.build_passes(groups, may_keep_first=True)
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
    plan = _Plan(nodes, loss_nodes, _values_to_keep(nodes))
    differentiated_names = functools.cache(_differentiated_names)
    for group in plan.groups:
        group.expect_gradients(differentiated_names)
    plan.build_passes(plan.groups, may_keep_first=False)
    for x, node in recorded:
        overwrite(x, plan.loss_value(node) if id(x) in loss_ids else plan.value(node))


def _is_planned_sum(x: Value) -> bool:
    return x.is_planned_sum


def _use_earlier_passes(plan: "_Plan", group: Group) -> bool:
    """Serve a group from passes that will run anyway, if they have all the rows that it needs."""
    if any(_first_pass_is_fixed(read) for read in group.reads):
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
    """Return the nodes whose passes the program holds by some other way, with their values."""

    def is_held(use: Use) -> bool:
        return use.record() is not None or is_evaluated(use.array)

    @functools.cache
    def holds_later_pass(read: RecordedRead) -> bool:
        return read.has_stored_logits() or any(map(is_held, read.later_uses))

    kept: dict[Value, Any] = {}
    behind_later_pass: set[Value] = set()
    for x in all_in_order(results):
        if isinstance(x, Source):
            behind_later_pass.update([x] if holds_later_pass(x.read) else [])
            if x in behind_later_pass or any(map(is_held, x.read.first_uses)):
                kept[x] = x.array
        elif isinstance(x, Op) and not behind_later_pass.isdisjoint(x.inputs):
            behind_later_pass.add(x)
            if x.array is not None:
                kept[x] = x.array
    return kept


def _differentiated_names(call: HeadCall) -> Collection[str]:
    counter = current_counter.get()
    arrays = call.head.arrays
    return [name for name in float_names(arrays) if counter.is_differentiated(arrays[name])]


class _Gradient(NamedTuple):
    """How a pass takes the gradient of a series.

    Attributes:
        terms: Those of each group.
        losses: Each group's loss of those terms, and its arrays.
        root: The scalar that is their weighted sum, or None if each group has one term, with one
            value a row, whose cotangent comes later.
    """

    terms: list[list[Value]]
    losses: list[tuple[RowLoss, NamedArrays]]
    root: Value | None


class _Plan:
    """The passes for some results, of which the `losses` may be differentiated.

    Args:
        known: The values of the nodes that are to stay as they are.
    """

    def __init__(
        self, results: Sequence[Value], losses: Sequence[Value], known: dict[Value, Any]
    ) -> None:
        self._losses = losses
        self._known = known
        self._order = all_in_order(results, known.__contains__)
        self._counter = current_counter.get()
        self._needs = Needs(results, self._order, known, self._counter.can_count)
        sources = [x for x in self._order if isinstance(x, Source) and x not in known]
        self.groups = find_groups(sources, reached_by_gradient(losses, self._order, known))
        self.has_other_pass = False

        self._values = dict(known)
        # A loss gets the gradient of these sources by way of the carriers, and not through them.
        self._stopped: set[Value] = set()
        self._carriers: dict[Value, Arrays] = {}
        self._loss_values: dict[Value, mx.array] = {}

    def needed_rows(self, group: Group, reads: Sequence[RecordedRead]) -> Need:
        """Return the rows (N,) that these reads of a group have to project."""
        sources = [x for x in group.sources if x.read in reads]
        return any_of(all_of([_by_row(self._needs.of[x]), x.read.needed]) for x in sources)

    def use(self, source: Source, values: mx.array) -> None:
        self.has_other_pass |= values is not source.array
        self._values[source] = values.astype(source.dtype).reshape(source.shape)

    def keep_first_passes(self, group: Group) -> None:
        for read in group.reads:
            read.earlier_pass = EarlierPass(read.first_outputs, None)
        for source in group.sources:
            self._values[source] = source.array

    def build_passes(self, groups: Sequence[Group], may_keep_first: bool) -> None:
        """Build the passes without a gradient first, since the others may need their values."""
        all_series = find_series(groups)
        with_gradient = [series for series in all_series if series[0].expected.names]
        without_gradient = [series for series in all_series if not series[0].expected.names]
        group_of = {read: g for series in with_gradient for g in series for read in g.reads}
        self._terms = Terms(self._losses, self._order, self._known, group_of, _is_not_float16)
        for stage in without_gradient, with_gradient:
            last_outputs: Arrays = []  # Each pass waits for the last, so that they share one budget.
            for series in stage:
                last_outputs = self._build_pass(series, may_keep_first, last_outputs)

    def value(self, node: Value) -> mx.array:
        """Return a node's values. A gradient through them is right, but may take another pass."""
        for x in all_in_order([node], self._values.__contains__):
            if x not in self._values:
                self._values[x] = self._replay(x, self.value)
        return self._values[node]

    def loss_value(self, node: Value) -> mx.array:
        """Return the values of a loss, through which the precomputed gradients flow."""
        values = self._loss_values

        def is_done(x: Value) -> bool:
            return x in values or x not in self._terms.varying

        def value_of(x: Value) -> mx.array:
            return values[x] if x in values else self.value(x)

        for x in itertools.filterfalse(is_done, all_in_order([node], is_done)):
            y = self.value(x) if isinstance(x, Source) else self._replay(x, value_of)
            y = mx.stop_gradient(y) if x in self._stopped else y
            values[x] = _with_carriers(y, self._carriers[x]) if x in self._carriers else y
        return value_of(node)

    def _replay(self, x: Value, value_of: Any) -> mx.array:
        if isinstance(x, Constant):
            return x.array
        assert isinstance(x, Op)
        step = self._needs.guarded(x)
        return step.run([value_of(arg) if isinstance(arg, Value) else arg for arg in step.args])

    def _build_pass(self, series: list[Group], may_keep_first: bool, after: Arrays) -> Arrays:
        """Give the series' sources their values, and return what the next pass has to wait for."""
        first = series[0]
        reads = [read for group in series for read in group.reads]
        is_narrowed = any(self._needs.of[x] is not None for g in series for x in g.sources)
        can_keep_first = may_keep_first and len(reads) == 1 and _first_pass_precomputes_all(first)
        bound = self._bound(series) if is_narrowed or not can_keep_first else None
        if may_keep_first and _has_too_many_passes(first, bound):
            can_keep_first, bound = len(series) == 1, None
        if can_keep_first and bound is None:
            self.keep_first_passes(first)
            return after

        gradient = self._find_gradient(series) if first.expected.names else None
        losses = [(None, {})] * len(series) if gradient is None else gradient.losses
        flats = [merge_group(g, *loss) for g, loss in zip(series, losses, strict=True)]
        flat = merge_series(flats)
        root = None if gradient is None else gradient.root
        unit = None
        if root is not None and not _is_not_float16(first):
            unit = _normalize_coefficients(flat.per_row)
        expected = GradientRequest() if gradient is None else first.expected
        outputs = flat.run(expected, bound, total=root is not None, after=after)

        if root is not None:
            total = outputs.pop("value")
            self._carriers.setdefault(root, []).append(total if unit is None else total * unit)
            self._stopped.update(x for group in series for x in group.sources)
        parts = _split_rows(outputs, [group.n_rows for group in series])
        for i, (group, part) in enumerate(zip(series, parts, strict=True)):
            if gradient is not None and root is None:
                self._use_value(group, gradient.terms[i][0], part)
            for source in group.sources:
                self.use(source, part[group.reads.index(source.read), source.name])
        if len(series) == 1:
            _offer_to_later_sums(first, parts[0], bound)
        return list(outputs.values())

    def _use_value(self, group: Group, term: Value, outputs: NamedArrays) -> None:
        """Lead the gradient of a group's one term into the pass's output "value"."""
        value = outputs.pop("value")
        if isinstance(term, Source):
            key = group.reads.index(term.read), term.name
            outputs[key] = value.reshape(outputs[key].shape)
        else:
            self._carriers[term] = [value]
            self._stopped.update(group.sources)

    def _bound(self, series: list[Group]) -> Bound | None:
        needs = [self.needed_rows(group, group.reads) for group in series]
        if all(need is None for need in needs):
            return None
        sizes = [group.n_rows for group in series]
        masks = [mx.ones(n, mx.bool_) if x is None else x for x, n in zip(needs, sizes, strict=True)]
        return self._counter.bound(mx.concatenate(masks))

    def _find_gradient(self, series: list[Group]) -> _Gradient | None:
        """Choose the first of these ways that works. Without any, the gradient takes another pass.

        1. With a frozen head, one output a row needs no cotangent, and keeps its fused kernel.
        2. A weighted sum of terms gives every row's cotangent.
        3. One output a row, or else one term a row, gives the gradient of the hidden states.
        """
        sources: list[list[Value]] = [list(group.differentiated) for group in series]
        terms = [self._terms.of_group[group] for group in series]
        roots = {root for each in terms for term in each for root in self._terms.roots[term]}
        root = next(iter(roots)) if len(roots) == 1 else None

        has_one_source = _is_one_value_a_row(series, sources)
        ways: list[tuple[list[list[Value]], Value | None]] = []
        if root is not None and math.prod(root.shape) == 1 and all(terms):
            if _is_trained(series[0]) or not has_one_source:
                ways.append((terms, root))
        if has_one_source:
            ways.append((sources, None))
        if _is_one_value_a_row(series, terms):
            ways.append((terms, None))
        gradients = (self._gradient_of(series, *way) for way in ways)
        return next((gradient for gradient in gradients if gradient is not None), None)

    def _gradient_of(
        self, series: list[Group], terms: list[list[Value]], root: Value | None
    ) -> _Gradient | None:
        """Return None if the groups' terms are not all made in the same way."""
        is_varying = self._terms.varying.__contains__
        losses = [
            find_row_loss(group, its_terms, is_varying, self._needs, self.value, root is not None)
            for group, its_terms in zip(series, terms, strict=True)
        ]
        if root is not None:
            all_terms = [term for each in terms for term in each]
            coefficients = self._terms.coefficients(root, all_terms, self.value)
            for group, its_terms, (_, arrays) in zip(series, terms, losses, strict=True):
                dtype = group.reads[0].flat.value_dtype
                for i, term in enumerate(its_terms):
                    coefficient = mx.stop_gradient(coefficients[term]).astype(dtype)
                    arrays["coefficient", i] = coefficient.reshape(group.n_rows, -1)
        formulas = {
            (loss.formula(), *((x.shape[1], x.dtype) for x in arrays.values()))
            for loss, arrays in losses
        }
        return _Gradient(terms, losses, root) if len(formulas) == 1 else None


def _by_row(need: Need) -> Need:
    return need if need is None or need.ndim == 1 else as_matrix(need).any(1)


def _is_trained(group: Group) -> bool:
    return any(name not in PER_ROW for name in group.expected.names)


def _first_pass_precomputes_all(group: Group) -> bool:
    """Whether the first pass of a group's one read has all the gradients that are expected."""
    is_of_value = [x.name for x in group.differentiated] == ["value"]
    has_them = is_of_value and group.reads[0].flat.fn.has_value and not _is_trained(group)
    return has_them or not group.expected.names


def _is_not_float16(group: Group) -> bool:
    """In float16 a gradient needs a bound (heads/float16.py), which a term's own steps lack."""
    return all(p.call.head.arrays["x"].dtype != mx.float16 for p in group.projections)


def _is_one_value_a_row(series: list[Group], nodes: list[list[Value]]) -> bool:
    pairs = zip(series, nodes, strict=True)
    return all(len(each) == 1 and math.prod(each[0].shape) == g.n_rows for g, each in pairs)


def _has_too_many_passes(group: Group, bound: Bound | None) -> bool:
    """Whether one more pass would bring the sums of a read past the rows of its first pass."""
    if isinstance(bound, TracedBound):  # A plan must be the same for each bound of a trace.
        return False
    n_rows = group.n_rows if bound is None else bound.n_rows
    return any(0 < read.rows_projected > group.n_rows - n_rows for read in group.reads)


def _offer_to_later_sums(group: Group, outputs: NamedArrays, bound: Bound | None) -> None:
    for i, read in enumerate(group.reads):
        its_outputs = {name: y for (number, name), y in outputs.items() if number == i}
        read.earlier_pass = EarlierPass(its_outputs, bound)
        if bound is not None and not isinstance(bound, TracedBound):
            read.rows_projected += bound.n_rows


def _normalize_coefficients(per_row: NamedArrays) -> mx.array:
    """Divide the coefficients by the power of two that brings them below 1, and return that."""
    names = [name for name in per_row if name[0] == "coefficient"]
    finite = [mx.where(mx.isfinite(per_row[name]), per_row[name], 0) for name in names]
    unit = float16.unit_above(functools.reduce(mx.maximum, map(float16.largest, finite)))
    per_row |= {name: per_row[name] / unit for name in names}
    return unit


def _split_rows(outputs: NamedArrays, sizes: list[int]) -> list[NamedArrays]:
    if len(sizes) == 1:
        return [dict(outputs)]
    starts = list(itertools.accumulate(sizes[:-1]))
    parts = {name: mx.split(y, starts) for name, y in outputs.items()}
    return [{name: parts[name][i] for name in outputs} for i in range(len(sizes))]


def _with_carriers(y: mx.array, carriers: Arrays) -> mx.array:
    """Return `y`, whose cotangent also goes to each of the carriers, which have its size."""

    def vjp(inputs: Any, cotangent: mx.array, _: mx.array) -> Arrays:
        return [cotangent.astype(x.dtype).reshape(x.shape) for x in inputs]

    return with_vjp(lambda y, *_: y, vjp)(y, *carriers)
