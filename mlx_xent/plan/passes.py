"""A `Plan` builds the passes for some results, and replays the recorded ops on their outputs.

It has three parts: which rows are needed (needs.py), which reads share a pass (groups.py), and how
that pass can take its gradient before the backward pass has given any cotangent (gradients.py).
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..compat.autodiff import Arrays, NamedArrays, opaque_identity, with_vjp
from ..heads.head import PER_ROW
from ..loop.row_function import GradientRequest
from ..steps import all_in_order
from .counting import Bound, current_counter
from .gradients import find_gradient, normalize_coefficients
from .groups import Group, find_groups, find_series
from .merging import merge_group, merge_series
from .needs import Need, Needs, all_of, any_of
from .nodes import Constant, EarlierPass, Op, RecordedRead, Source, Value
from .row_loss import as_matrix
from .terms import Terms, reached_by_gradient


class Plan:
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
        self.new_passes: list[EarlierPass] = []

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
            read.earlier_pass = _holding(EarlierPass(read.first_outputs, None))
        for source in group.sources:
            self._values[source] = source.array

    def build_passes(self, groups: Sequence[Group], is_final: bool) -> None:
        """Build the passes without a gradient first, since the others may need their values."""
        all_series = find_series(groups)
        with_gradient = [series for series in all_series if series[0].expected.names]
        without_gradient = [series for series in all_series if not series[0].expected.names]
        group_of = {read: g for series in with_gradient for g in series for read in g.reads}
        self._terms = Terms(self._losses, self._order, self._known, group_of, _can_fold)
        for stage in without_gradient, with_gradient:
            last_outputs: Arrays = []  # Each pass waits for the last, whose chunks are then free.
            for series in stage:
                last_outputs = self._build_pass(series, is_final, last_outputs)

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

        def argument(arg: Any) -> Any:
            # An op may be replayed several times, and mx.compile can fail to merge equal chains.
            if isinstance(arg, Source):
                return opaque_identity(value_of(arg))
            return value_of(arg) if isinstance(arg, Value) else arg

        return step.run(list(map(argument, step.args)))

    def _build_pass(self, series: list[Group], is_final: bool, after: Arrays) -> Arrays:
        """Give the series' sources their values, and return what the next pass has to wait for."""
        first = series[0]
        reads = [read for group in series for read in group.reads]
        is_narrowed = any(self._needs.of[x] is not None for g in series for x in g.sources)
        can_keep_first = len(reads) == 1 and _first_pass_has_the_gradients(first)
        bound = self._bound(series) if is_narrowed or not can_keep_first else None
        if not is_final and _has_too_many_passes(first, bound):
            can_keep_first, bound = len(series) == 1, None
        drops_no_more = bound is None or bound.known_rows == reads[0].n_first_rows
        if can_keep_first and drops_no_more:
            self.keep_first_passes(first)
            return after

        gradient = find_gradient(series, self._terms, self._needs, self.value)
        losses: list[Any] = [(None, {})] * len(series) if gradient is None else gradient.losses
        flats = [merge_group(g, *loss) for g, loss in zip(series, losses, strict=True)]
        flat = merge_series(flats)
        root = None if gradient is None else gradient.root
        unit = None
        if root is not None and first.is_float16:
            unit = normalize_coefficients(flat.per_row)
        # If the gradient needs another pass, any constant may come before that.
        is_all_precomputed = root is not None or (gradient is not None and not first.is_trained)
        constants = [] if is_all_precomputed or not first.differentiated else self._constants()
        if bound is not None and flat.follows_a_collective(constants):
            bound = None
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
            has_constants = bool(after) or any(arrays for _, arrays in losses)
            self._offer_to_later_sums(first, parts[0], bound, has_constants)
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

    def _offer_to_later_sums(
        self, group: Group, outputs: NamedArrays, bound: Bound | None, has_constants: bool
    ) -> None:
        """A constant may be made from a read's own outputs, so the read cannot hold such a pass."""
        for i, read in enumerate(group.reads):
            its_outputs = {name: y for (number, name), y in outputs.items() if number == i}
            new_pass = EarlierPass(its_outputs, bound)
            self.new_passes.append(new_pass)
            read.earlier_pass = weakref.ref(new_pass) if has_constants else _holding(new_pass)
            read.rows_projected += (bound and bound.known_rows) or 0

    def _constants(self) -> Arrays:
        return [x.array for x in self._order if isinstance(x, Constant)]

    def _bound(self, series: list[Group]) -> Bound | None:
        needs = [self.needed_rows(group, group.reads) for group in series]
        if all(need is None for need in needs):
            return None
        pairs = zip(series, needs, strict=True)
        masks = [mx.ones(group.n_rows, mx.bool_) if need is None else need for group, need in pairs]
        return self._counter.bound(mx.concatenate(masks))


def _can_fold(group: Group) -> bool:
    """In float16 a gradient needs a bound (heads/float16.py), which a term's own steps lack."""
    return not group.is_float16


def _by_row(need: Need) -> Need:
    return need if need is None or need.ndim == 1 else as_matrix(need).any(1)


def _first_pass_has_the_gradients(group: Group) -> bool:
    """Whether the first pass of a group's one read has precomputed just what is expected."""
    (read,) = group.reads
    if any(x.array is None for x in group.sources):  # It has given only their total.
        return False
    of_first_pass = read.flat.expected_gradients()
    names = {name for name in of_first_pass.names if name in PER_ROW and read.flat.fn.has_value}
    if not group.expected.names:
        return not names
    is_of_value = group.differentiated == group.values_of_reads()
    is_of_same_head = group.expected.head == of_first_pass.head
    return is_of_value and is_of_same_head and set(group.expected.names) == names


def _has_too_many_passes(group: Group, bound: Bound | None) -> bool:
    """Whether one more pass would bring the sums of a read past the rows of its first pass."""
    n_rows = group.n_rows if bound is None else bound.known_rows or 0
    return any(0 < read.rows_projected > group.n_rows - n_rows for read in group.reads)


def _holding(earlier_pass: EarlierPass) -> Callable[[], EarlierPass]:
    return lambda: earlier_pass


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
