"""What is left of logits after an op along the classes: a few numbers for each row.

Each comes from a run of the loop, and remembers its recipe too. Where two of the same heads meet,
as in `logsumexp(z) - z[target]`, one run gives the result, and theirs are never evaluated.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float
from ..compat.objects import Subclass, handle, overwrite, until_evaluated
from ..loop.chunks import RowFunction
from .loss import masked_loss, mlx_loss, wrapped
from .patterns import log_probability, take
from .reading import by_chunks, can_agree_with_chunks, map_rows
from .recipe import MAX_STEPS, Operand, Recipe, Step

_SELECTING = "max", "min", "topk", "take", "_as_rows"  # the steps that hand out logits


@dataclass(frozen=True, eq=False)
class Reading:
    recipe: Recipe  # (*leading, K). If K is 1, the array may lack that axis.
    run: object  # of the loop, from which the array comes
    counts: mx.array | None = None  # (rows,): whether its logits have a part in it


class Reduced(Subclass):
    """An array like any other, but for the cost of what is made from it."""

    _reading: Callable[[], Reading | None]

    def __init__(self, value: mx.array, reading: Reading) -> None:
        value, self._reading = until_evaluated(handle(value), reading)
        super().__init__(value)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self._adopt(None)

    def _adopt(self, other: Any) -> None:
        """After an edit in place, which gave the values of `other`."""
        self._reading = lambda: None
        if isinstance(other, Reduced) and (other.shape, other.dtype) == (self.shape, self.dtype):
            overwrite(self, other)
            self._reading = other._reading


def reading(x: Any) -> Reading | None:
    """None for any other array, and once it has been evaluated."""
    return x._reading() if isinstance(x, Reduced) else None


def read(
    recipe: Recipe, real: mx.array, is_loss: bool = False, counts: mx.array | None = None
) -> mx.array | None:
    """`real`, from a run of the loop. Only what may be a loss precomputes its gradient unasked."""
    recipe = recipe.unfused()
    if not is_float(real):
        return by_chunks(recipe).reshape(real.shape)
    if found := log_probability(recipe):
        sign, z, targets, mask = found
        loss = mlx_loss(z, targets) if mask is None else masked_loss(z, targets, mask)
        value = (-loss if sign > 0 else loss).astype(real.dtype)
    elif recipe.node.name in _SELECTING and not can_agree_with_chunks(recipe):  # type: ignore[union-attr]
        return None
    elif recipe.shape[-1] > 1:
        value = by_chunks(recipe, counts)
    else:  # a view would keep its whole chunk
        forward = lambda z, _: {"value": mx.contiguous(z[0].squeeze(1))}  # noqa: E731
        fn = RowFunction(forward, cancels=["value"], fills=True)
        side = recipe if is_loss else recipe.as_metric()
        value = map_rows(fn, [side], {}, counts=counts)["value"]
    return Reduced(value.reshape(real.shape), Reading(recipe, object(), counts))


def combined(op: Callable[..., Any], real: mx.array, args: Sequence[Any]) -> mx.array | None:
    """`real`, which is an element-wise `op` of `args`, some of which have a reading."""
    known = [(x, found) for x in args if (found := reading(x))]
    first = max((found.recipe for _, found in known), key=lambda recipe: len(recipe.projections))
    leading = first.shape[:-1]
    is_flat = real.shape == leading
    for x, found in known:
        is_aligned = leading == (x.shape if is_flat else x.shape[:-1]) == found.recipe.shape[:-1]
        if not is_aligned or not found.recipe.reads_as(first):
            return None
    if not is_flat and real.shape[:-1] != leading:
        return None
    recipe = replace(first, shape=(*leading, 1) if is_flat else real.shape)

    def node(x: Any) -> Any:
        if found := reading(x):
            return found.recipe.node
        if not isinstance(x, mx.array):
            return x
        return recipe.operand(handle(x)[..., None] if is_flat else handle(x))

    step, runs = Step(op, tuple(map(node, args))), {found.run for _, found in known}
    if step.depth > MAX_STEPS:
        return None
    dtypes = [x.dtype for x in args if is_float(x)] + [d for _, r in known for d in r.recipe.dtypes]
    recipe = recipe.using(*dtypes).then(step, real.dtype)
    masks = [found.counts for _, found in known if found.counts is not None]
    counts = functools.reduce(mx.logical_or, masks) if len(masks) == len(known) else None
    if len(runs) > 1:
        return read(recipe, real, is_loss=True, counts=counts)
    return Reduced(real, Reading(recipe, runs.pop(), counts)) if is_float(real) else None


def summed(op: Callable[..., Any], real: mx.array, x: Reduced, axes: list[int]) -> mx.array | None:
    """`real`, which reduces `x` along these axes. One number a row may be a loss."""
    found = reading(x)
    assert found is not None
    recipe = found.recipe
    if recipe.shape != x.shape or x.shape[-1] == 1 or x.ndim - 1 not in axes:
        return None
    if len(axes) > 1 and x.itemsize <= 2:  # it would round twice
        return None
    rows = replace(recipe, shape=(*x.shape[:-1], 1))
    rows = rows.then(Step(op, (recipe.node, -1, True), recipe.row), real.dtype)
    if op.__name__ in ("max", "min"):  # A threshold, such as the least of the top k, is no loss.
        return Reduced(real, replace(found, recipe=rows)) if len(axes) == 1 else None
    if len(axes) == 1:
        return read(rows, real, is_loss=True, counts=found.counts)
    each = read(rows, handle(x)[..., :1], is_loss=True, counts=found.counts)
    return op(handle(each), axes).reshape(real.shape)


def converted(real: mx.array, x: Reduced) -> mx.array | None:
    """`real`, which is `x` in another dtype or shape."""
    found = reading(x)
    assert found is not None
    recipe = found.recipe.cast(real.dtype).unfused()
    if recipe.shape not in (real.shape, (*real.shape, 1)):
        if recipe.shape[-1] > 1 or real.size != x.size:
            return None
        recipe = replace(recipe, shape=real.shape if real.shape[-1:] == (1,) else (*real.shape, 1))
    return Reduced(real, replace(found, recipe=recipe))


def of_loss(value: mx.array, logits: Recipe, targets: mx.array) -> mx.array:
    """`value`, which is the cross-entropy of each row, so that it can meet a z-loss."""
    wide, row = logits.cast(accumulator(logits.dtype)), logits.row
    given = Operand(wrapped(targets, row[-1])[..., None], (*row[:-1], 1))
    parts = (
        Step(mx.array.logsumexp, (wide.node, -1, True), row),
        Step(take, (wide.node, given), row),
    )
    recipe = replace(wide, shape=(*value.shape, 1)).then(Step(mx.array.__sub__, parts), wide.dtype)
    return Reduced(value, Reading(recipe.cast(value.dtype).unfused(), object()))
