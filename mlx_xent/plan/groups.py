"""Sorts reads into passes.

Reads of the same rows of a head form a *group*, which shares each chunk of logits. Groups that
compute the same from other rows of the same weight, as a loop over sequences or slices makes them,
form a *series*. One pass takes the rows of a whole series, one group after another.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from ..compat.graph_walk import are_surely_equal
from ..heads.head import PER_ROW
from ..loop.head_call import HeadCall, Projection
from ..loop.row_function import GradientRequest
from .flat_read import FindDifferentiated
from .nodes import RecordedRead, Source, Value


@dataclass(eq=False)
class Group:
    """Some reads that are connected by the projections that they share.

    Attributes:
        sources: Their outputs that are used.
        differentiated: Those of the sources that get a cotangent.
    """

    sources: list[Source]
    differentiated: list[Source]
    expected: GradientRequest = field(default_factory=GradientRequest)

    @cached_property
    def reads(self) -> list[RecordedRead]:
        """A differentiated read comes first, since a fused kernel serves only the first head."""
        return list(dict.fromkeys(x.read for x in (*self.differentiated, *self.sources)))

    @cached_property
    def projections(self) -> list[Projection]:
        return list(dict.fromkeys(p for read in self.reads for p in read.flat.projections))

    @property
    def n_rows(self) -> int:
        return self.reads[0].flat.n_rows

    @property
    def is_trained(self) -> bool:
        """Whether the gradient of one of a head's parameters is expected."""
        return any(name not in PER_ROW for name in self.expected.names)

    @property
    def is_float16(self) -> bool:
        return any(p.call.head.arrays["x"].dtype == mx.float16 for p in self.projections)

    @property
    def may_cancel(self) -> bool:
        """Whether its gradient should meet those of other reads in float32."""
        is_half = any(p.call.head.arrays["x"].itemsize <= 2 for p in self.projections)
        flats = [(x.read.flat, x.name) for x in self.differentiated]
        return is_half and any(f.is_float32 or name in f.fn.needs_float32_sum for f, name in flats)

    def values_of_reads(self) -> list[Source]:
        """Return the sources whose gradient a first pass can precompute."""
        return [x for x in self.sources if x.name == "value" and x.read.flat.fn.has_value]

    def heads_of(self, read: RecordedRead) -> list[int]:
        """Return where the read's projections are among the group's."""
        return [self.projections.index(projection) for projection in read.flat.projections]

    def expect_gradients(self, find: FindDifferentiated | None) -> None:
        """Set `expected` to the gradients of the first head that one of its reads will ask for."""
        for read in dict.fromkeys(x.read for x in self.differentiated):
            request = read.flat.expected_gradients(find)
            if request.head is not None:
                self.expected = request._replace(head=self.heads_of(read)[request.head])
                return


def find_groups(sources: Sequence[Source], with_cotangent: Collection[Value]) -> list[Group]:
    """Return the groups of these outputs, in the order in which they first come."""
    leader_of: dict[Projection, Projection] = {}

    def leader(projection: Projection) -> Projection:
        while projection in leader_of:
            projection = leader_of[projection]
        return projection

    for source in sources:
        first, *others = dict.fromkeys(map(leader, source.read.flat.projections))
        leader_of |= dict.fromkeys(others, first)
    by_leader: dict[Projection, list[Source]] = defaultdict(list)
    for source in sources:
        by_leader[leader(source.read.flat.projections[0])].append(source)
    return [Group(each, [x for x in each if x in with_cotangent]) for each in by_leader.values()]


def find_series(groups: Sequence[Group]) -> list[list[Group]]:
    """Return the groups, with those that one pass can take in one list."""
    if len(groups) < 2:
        return [[group] for group in groups]
    by_formula: dict[Hashable, list[list[Group]]] = defaultdict(list)
    for group in groups:
        candidates = by_formula[_formula(group)]
        series = next((each for each in candidates if _share_arrays(each[0], group)), None)
        if series is None:
            candidates.append([group])
        else:
            series.append(group)
    return _leaving_joint_gradients([each for found in by_formula.values() for each in found])


def _formula(group: Group) -> Hashable:
    """Return all that has to be equal in a series, but for the arrays that all rows share."""
    of_reads = []
    for read in group.reads:
        formula = read.find_formula()
        if formula is None:
            return group
        flat = read.flat
        per_row = tuple((name, x.shape[1:], x.dtype) for name, x in flat.per_row.items())
        settings = (tuple(flat.stopped), tuple(flat.precompute), flat.is_float32, flat.chunk_size)
        of_reads.append((formula, per_row, tuple(flat.shared), *settings, *group.heads_of(read)))
    differentiated = tuple((group.reads.index(x.read), x.name) for x in group.differentiated)
    return tuple(of_reads), differentiated, group.expected.head, tuple(group.expected.names)


def _share_arrays(first: Group, second: Group) -> bool:
    """Whether two groups with the same formula have the same heads, and the same shared arrays."""
    for a, b in zip(first.projections, second.projections, strict=True):
        if not _have_one_head(a.call, b.call):
            return False
    return all(
        are_surely_equal(x, b.flat.shared[name])
        for a, b in zip(first.reads, second.reads, strict=True)
        for name, x in a.flat.shared.items()
    )


def _have_one_head(first: HeadCall, second: HeadCall) -> bool:
    if first is second:
        return True
    a, b = first.head, second.head
    if (a.arrays.keys(), a.quantization, a.dtype) != (b.arrays.keys(), b.quantization, b.dtype):
        return False
    return all(
        x.dtype == b.arrays[name].dtype if name in PER_ROW else are_surely_equal(x, b.arrays[name])
        for name, x in a.arrays.items()
    )


def _leaving_joint_gradients(all_series: list[list[Group]]) -> list[list[Group]]:
    """Take apart the series whose gradients loop/joint_backward.py will sum with another's.

    That needs each group on its own call of the head, and has no use for a precomputed gradient.
    """
    series_of_call: dict[HeadCall, dict[int, bool]] = defaultdict(dict)
    for i, series in enumerate(all_series):
        for group in series:
            if group.expected.head is not None:
                series_of_call[group.projections[group.expected.head].call][i] = group.may_cancel
    joined = [each for each in series_of_call.values() if len(each) > 1 and any(each.values())]
    to_take_apart = {i for each in joined for i in each}

    result = [series for i, series in enumerate(all_series) if i not in to_take_apart]
    for i in sorted(to_take_apart):
        for group in all_series[i]:
            group.expected = GradientRequest()
            result.append([group])
    return result
