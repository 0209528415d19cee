"""Finds the elements that some results need, and replays ops without the others.

A *need* is an array of booleans shaped like its node, or None for every element. It goes from the
results back to the reads. A product with a mask narrows it, and so do `where` and an index:

    loss = (losses * mask)[:, 1:].sum()     needs losses[i, j] where mask[i, j] != 0 and j >= 1

A row that nothing needs is not projected, and a 0 stands in for its values. Ops may make anything
of that, as `exp(0 - old)` may overflow, so `Needs.guarded` keeps it out of results and gradients.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import is_float
from ..compat.autodiff import opaque_identity
from ..steps import Step
from .nodes import ELEMENTWISE_KINDS, Constant, Kind, Op, Source, Value

Need = mx.array | None

# These ops have a finite derivative wherever their arguments are.
_HARMLESS_KINDS = (Kind.ADD, Kind.WHERE, Kind.CAST, Kind.STOP_GRADIENT, Kind.COMPARISON)
_KEEPS_ZEROS = (Kind.CAST, Kind.STOP_GRADIENT, Kind.RESHAPE)


class Needs:
    """The need of each node, for the sake of some results.

    Args:
        order: The results and all that they are made from, each after its inputs.
        known: The nodes that are not replayed.
        can_count: It tells whether an array may serve as a mask.
    """

    def __init__(
        self,
        results: Iterable[Value],
        order: Sequence[Value],
        known: Container[Value],
        can_count: Callable[[mx.array], bool],
    ) -> None:
        self._can_count = can_count
        self._masks: dict[Value, mx.array | None] = {}
        self._supports: dict[Value, mx.array | None] = {}
        ops = [x for x in order if isinstance(x, Op) and x not in known]
        for op in ops:
            self._supports[op] = self._find_support(op)

        self.of: dict[Value, Need] = dict.fromkeys(results)
        for op in reversed(ops):
            for x, need in self._needs_of_inputs(op, self.of[op]):
                self.of[x] = any_of([self.of[x], need]) if x in self.of else need

    def guarded(self, op: Op) -> Step:
        """Return the op as a step that can take anything in the elements that are not needed."""
        if op.kind not in ELEMENTWISE_KINDS or op.kind in _HARMLESS_KINDS:
            return op
        supports: list[Any] = [None, None]
        if op.kind is Kind.MULTIPLY:
            for i, x in enumerate(op.args):
                if isinstance(x, Op | Source) and x.is_float:
                    supports[i] = self._support(op.args[1 - i])
        guards = [None if x is None else Constant(x) for x in (self.of[op], *supports)]
        if not any(guards):
            return op
        return Step(_run_guarded, (op.fn, *guards, *op.args), None, op.options)

    def _needs_of_inputs(self, op: Op, need: Need) -> list[tuple[Value, Need]]:
        recorded: list[tuple[int, Value]]
        recorded = [(i, x) for i, x in enumerate(op.args) if isinstance(x, Op | Source)]
        if op.kind in ELEMENTWISE_KINDS:
            narrowed = [(x, all_of([need, self._mask_for_argument(op, i)])) for i, x in recorded]
            return [(x, _unbroadcast(each, op.shape, x.shape)) for x, each in narrowed]

        is_of_first_alone = [i for i, _ in recorded] == [0]
        if op.kind is Kind.REARRANGE and is_of_first_alone:
            return self._picked(op, need, op.inputs[:1])
        if need is None:
            return [(x, None) for _, x in recorded]
        if op.kind is Kind.RESHAPE:
            return [(x, need.reshape(x.shape)) for _, x in recorded]
        if op.kind is Kind.JOIN:
            return self._picked(op, need, op.inputs)
        if op.kind in (Kind.SUM, Kind.REDUCTION):
            return [(x, _unreduce(need, op, x.shape)) for _, x in recorded]
        return [(x, None) for _, x in recorded]

    def _mask_for_argument(self, op: Op, position: int) -> mx.array | None:
        """Return where an element-wise op uses this argument, or None for everywhere."""
        if op.kind is Kind.MULTIPLY:
            return self._support(op.args[1 - position])
        condition = self._mask(op.args[0]) if op.kind is Kind.WHERE and position else None
        return condition if condition is None or position == 1 else ~condition

    def _picked(self, op: Op, need: Need, picked_from: list[Value]) -> list[tuple[Value, Need]]:
        """Run an op that only picks elements on their numbers, to see which it picks."""
        indices = [x for x in op.inputs if x not in picked_from]
        if not all(self._can_count(x.array) for x in indices):
            return [(x, None) for x in picked_from]
        values = {x: x.array for x in indices}
        ranges: dict[Value, slice] = {}
        n_elements = 0
        for x in dict.fromkeys(picked_from):
            ranges[x] = slice(n_elements, n_elements + math.prod(x.shape))
            n_elements = ranges[x].stop
            values[x] = mx.arange(ranges[x].start, n_elements).reshape(x.shape)

        numbers = op.run([values[x] if isinstance(x, Value) else x for x in op.args])
        numbers = mx.clip(numbers, 0, n_elements - 1)  # An index that is out of range gives any.
        times = 1 if need is None else need.astype(mx.int32)
        is_needed = mx.zeros(n_elements, mx.int32).at[numbers].add(times) != 0
        return [(x, is_needed[ranges[x]].reshape(x.shape)) for x in ranges]

    def _support(self, x: Any) -> mx.array | None:
        """Return where `x` may be other than 0, whatever the reads give, or None for everywhere."""
        return self._supports.get(x) if isinstance(x, Op) else self._mask(x)

    def _find_support(self, op: Op) -> mx.array | None:
        if op.kind is Kind.MULTIPLY:
            support = all_of(map(self._support, op.args))
        elif op.kind is Kind.WHERE and isinstance(op.args[2], int | float) and op.args[2] == 0:
            support = self._mask(op.args[0])
        elif op.kind in _KEEPS_ZEROS and isinstance(op.args[0], Op):
            support = self._support(op.args[0])
            return None if support is None else support.reshape(op.shape)
        else:
            support = None
        return None if support is None else mx.broadcast_to(support, op.shape)

    def _mask(self, x: Any) -> mx.array | None:
        """Return where a constant is not 0, if it can be counted. A single number is no mask."""
        if not isinstance(x, Constant) or x.array.size == 1:
            return None
        if x not in self._masks:
            self._masks[x] = nonzero(x.array) if self._can_count(x.array) else None
        return self._masks[x]


def _run_guarded(
    fn: Callable[..., mx.array], need: Need, first: Need, second: Need, *args: Any, **options: Any
) -> mx.array:
    """Call `fn`, with its first and second argument set to 0 outside those masks."""
    masked = list(args)
    for i, mask in enumerate([first, second]):
        if mask is not None:
            masked[i] = mx.where(mask, args[i], 0)
    if need is not None:  # A cotangent of 0 times an infinite derivative would be NaN.
        masked = [mx.where(need, x, mx.stop_gradient(x)) if is_float(x) else x for x in masked]
    return fn(*masked, **options)


def nonzero(mask: mx.array) -> mx.array:
    """A mask is often used many times, and mx.compile can fail to merge equal chains of ops."""
    return mx.stop_gradient(opaque_identity(mask) != 0)


def any_of(needs: Iterable[Need]) -> Need:
    """Return the union of some needs."""
    needs = list(needs)
    arrays = [need for need in needs if need is not None]
    return functools.reduce(mx.logical_or, arrays) if len(arrays) == len(needs) else None


def all_of(needs: Iterable[Need]) -> Need:
    """Return the intersection of some needs."""
    arrays = [need for need in needs if need is not None]
    return functools.reduce(mx.logical_and, arrays) if arrays else None


def _unbroadcast(need: Need, of_result: tuple[int, ...], shape: tuple[int, ...]) -> Need:
    if need is None:
        return None
    padded = (1,) * (len(of_result) - len(shape)) + shape
    axes = [i for i, n in enumerate(padded) if n != of_result[i]]
    need = mx.broadcast_to(need, of_result)
    return (need.any(axes, keepdims=True) if axes else need).reshape(shape)


def _unreduce(need: mx.array, op: Op, shape: tuple[int, ...]) -> mx.array:
    """Every element of a reduction needs all that it is reduced from."""
    axis = op.args[1] if len(op.args) > 1 else op.options.get("axis")
    axes = range(len(shape)) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    reduced = {each % len(shape) for each in axes} if shape else set()
    kept = [1 if i in reduced else n for i, n in enumerate(shape)]
    return mx.broadcast_to(need.reshape(kept), shape)
