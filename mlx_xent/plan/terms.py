"""Finds out whether each row's cotangent is known while its chunk is at hand.

It is if a scalar, the *root*, is a weighted sum of *terms*, each of which is a function of one row:

    root = sum(coefficient[row] * term[row] for each term and row) + what has no gradient

A term is an output of a read, or what element-wise ops make of the outputs of one pass. In
`(ce * mask).sum() / n + 1e-4 * (lse**2).mean()` the terms are `ce` and `lse**2`, and the root is
the loss. In DPO's `-log_sigmoid(scores.sum(-1) - ...)` the root has a value for each sequence, so
it is no scalar, and no cotangent is known before all rows are.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from ..compat.autodiff import NamedArrays, named_vjp
from ..steps import Node, all_in_order
from .nodes import ELEMENTWISE_KINDS, Kind, Op, RecordedRead, Source, Value

_ALWAYS_LINEAR = (Kind.ADD, Kind.RESHAPE, Kind.JOIN, Kind.SUM)
_SCALING_KINDS = (Kind.MULTIPLY, Kind.DIVIDE, Kind.CAST)


def reached_by_gradient(
    losses: Sequence[Value], order: Sequence[Value], known: Container[Value]
) -> set[Value]:
    """Return the nodes that get a cotangent. `order` has all nodes, each after its inputs."""
    reached = {x for x in losses if x.is_float}
    for op in reversed(order):
        if op in reached and isinstance(op, Op) and op not in known and _passes_gradient(op):
            reached.update(x for x in op.inputs if x.is_float)
    return reached


class Terms:
    """The terms and roots of some losses.

    Args:
        group_of: For each read that gets a gradient, or shares a pass with one, that group.
        can_fold: It tells whether a term of a group may be more than a bare output.

    Attributes:
        varying: The nodes that are not known before those reads are.
        of_group: Each group's terms.
        roots: For each term, the nodes that are linear in it, through which all its gradient goes.
    """

    def __init__(
        self,
        losses: Sequence[Value],
        order: Sequence[Value],
        known: Container[Value],
        group_of: Mapping[RecordedRead, Hashable],
        can_fold: Callable[[Any], bool],
    ) -> None:
        self.varying: set[Value] = set()
        self._with_gradient: set[Value] = set()
        self._linear: set[Value] = set()
        # These nodes have the same elements for each row of a group, and the rows in order.
        self._row_wise: dict[Value, tuple[Hashable, int]] = {}  # the group and its number of rows
        for x in order:
            if isinstance(x, Source) and x.read in group_of:
                self.varying.add(x)
                self._with_gradient.update([x] if x.is_float else [])
                self._row_wise[x] = group_of[x.read], x.shape[0]
            elif isinstance(x, Op) and x not in known and not self.varying.isdisjoint(x.inputs):
                self._classify(x, can_fold)

        self.of_group: dict[Hashable, list[Value]] = defaultdict(list)
        self.roots: dict[Value, set[Value]] = defaultdict(set)
        for loss in self._with_gradient.intersection(losses):
            self.roots[loss].add(loss)
        for x in reversed(order):
            if x in self.roots:
                self._pass_roots_on(x)

    def coefficients(
        self, root: Value, terms: Sequence[Value], value_of: Callable[[Value], mx.array]
    ) -> NamedArrays:
        """Return the coefficient of each term in `root`, shaped like that term."""
        wanted = set(terms)
        order = all_in_order([root], lambda x: x not in self._linear)
        leaves = [x for x in order if x not in self._linear]
        # A linear function has the same gradient everywhere, so zeros can stand for what varies.
        inputs = {
            x: mx.zeros(x.shape, x.dtype) if x in self.varying else mx.stop_gradient(value_of(x))
            for x in leaves
        }

        def replay(values: NamedArrays) -> NamedArrays:
            values = dict(values)
            for op in order:
                if isinstance(op, Op) and op in self._linear:
                    values[op] = op.run([values[x] if isinstance(x, Node) else x for x in op.args])
            return {root: values[root]}

        ones = {root: mx.ones(root.shape, root.dtype)}
        return named_vjp(replay, inputs, wanted, ones, is_inner=True)

    def _classify(self, op: Op, can_fold: Callable[[Any], bool]) -> None:
        self.varying.add(op)
        if op.is_float and _passes_gradient(op) and not self._with_gradient.isdisjoint(op.inputs):
            self._with_gradient.add(op)
            if _is_linear(op, [isinstance(x, Node) and x in self.varying for x in op.args]):
                self._linear.add(op)

        inputs = [x for x in op.inputs if x in self.varying]
        rows = {self._row_wise.get(x) for x in inputs}
        if len(rows) > 1 or None in rows:
            return
        group, n_rows = self._row_wise[inputs[0]]
        keeps_rows = op.kind is Kind.RESHAPE or (
            op.kind in ELEMENTWISE_KINDS and all(_has_rows_of(op, x, n_rows) for x in inputs)
        )
        if keeps_rows and can_fold(group):
            self._row_wise[op] = group, n_rows

    def _pass_roots_on(self, x: Value) -> None:
        if x not in self._linear and x in self._row_wise:
            group, _ = self._row_wise[x]
            self.of_group[group].append(x)
            return
        assert isinstance(x, Op)
        if len(self.roots[x]) > 1 and math.prod(x.shape) == 1:  # All of them come through here.
            self.roots[x] = {x}
        # A factor of the whole root, such as one over the tokens of all ranks, can come afterwards.
        only_scales = x.kind in _SCALING_KINDS and self.roots[x] == {x} and math.prod(x.shape) == 1
        is_inside_root = x in self._linear and not only_scales
        for each in self._with_gradient.intersection(x.inputs):
            self.roots[each] |= self.roots[x] if is_inside_root else {each}


def _passes_gradient(op: Op) -> bool:
    return op.kind is not Kind.STOP_GRADIENT


def _is_linear(op: Op, varies: list[bool]) -> bool:
    """Whether it is linear in those of its arguments that vary, but for a constant."""
    if op.kind is Kind.MULTIPLY:
        return sum(varies) == 1
    if op.kind in (Kind.DIVIDE, Kind.REARRANGE, Kind.CAST):
        return not any(varies[1:])
    if op.kind is Kind.WHERE:
        return not varies[0]
    return op.kind in _ALWAYS_LINEAR


def _has_rows_of(op: Op, x: Value, n_rows: int) -> bool:
    """Whether an element-wise op broadcasts `x` at most along the values of each row."""
    has_one_value_a_row = x.shape == (*op.shape[:-1], 1) and math.prod(x.shape) == n_rows
    return x.shape == op.shape or has_one_value_a_row
