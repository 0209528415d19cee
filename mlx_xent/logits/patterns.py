"""Recognises a target's log-probability, however it is written, so that the kernels can take it.

    take_along_axis(log_softmax(y), t)      take_along_axis(y - lse(y), t)
    take_along_axis(y, t) - lse(y)          and its negative, lse(y) - take_along_axis(y, t)

`lse(y)` is `logsumexp(y)`, or `log(exp(y).sum())` if `y` is `z - max(z)`. A cast to float32 may
stand anywhere. If `y` is `where(mask, z, 0)` with a mask of whole rows, the kernels get `z`.
What is not matched is computed as it is written.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from ..loop.head_call import Projection
from ..steps import Node, Step, leaves, reached
from .recipe import Operand, Recipe, Shape, cast_float

MULTIPLY = ("__mul__", "__rmul__", "multiply")
DIVIDE = ("__truediv__", "divide")
_SUBTRACT = ("subtract", "__sub__")
_KEEP_ZEROS = ("cast_float", "negative", "__neg__", "sum", "mean")


class LogProbability(NamedTuple):
    """The parts of a recipe that has been recognised as a target's log-probability."""

    is_negated: bool
    logits: Recipe  # (*leading, classes)
    targets: mx.array  # (*leading)
    mask: mx.array | None  # (*leading), and false where the logits are to be taken as 0


def gather(x: mx.array, indices: mx.array) -> mx.array:
    """The step that gathers along the classes."""
    return mx.take_along_axis(x, mx.stop_gradient(indices), -1)


def match_log_probability(recipe: Recipe) -> LogProbability | None:
    """Return what `recipe`, which is shaped `(*leading, 1)`, is the log-probability of."""
    if recipe.shape[-1] != 1 or mx.float64 in recipe.dtypes:
        return None
    left, right = _args_of(recipe.node, _SUBTRACT) or (recipe.node, None)
    for is_negated, gathered, other in (False, left, right), (True, right, left):
        gather_args = _args_of(gathered, ["gather"])
        if not gather_args:
            continue
        y, indices = _without_casts(gather_args[0]), gather_args[1]
        row_shape = _without_casts(gathered).row_shape
        if other is None:
            y = _before_log_softmax(y, row_shape)
        elif not _is_logsumexp(other, y, row_shape):
            continue
        if y is None or not isinstance(indices, Operand):
            continue

        leading = recipe.shape[:-1]
        y, mask = _before_row_mask(_before_shift(y, row_shape) or y, row_shape)
        if mask is not None:
            mask = mask.astype(mx.bool_).reshape(leading)
        logits = replace(recipe, node=y, shape=(*leading, row_shape[-1]), dtype=mx.float32)
        return LogProbability(
            is_negated, logits.with_scale_and_cap_applied(), indices.array.reshape(leading), mask
        )
    return None


def row_masks(recipe: Recipe) -> list[mx.array]:
    """Return arrays shaped `leading`, such that a row of the recipe is 0 wherever one of them is.

    They are the masks that are applied before the sum along the classes, as in
    `(p * log_q * mask[..., None]).sum(-1)`.
    """
    leading = recipe.shape[:-1]
    one_value_a_row = (*recipe.row_shape[:-1], 1)
    factors = reached(recipe.node, _inputs_whose_zeros_stay)
    operands = [x for x in leaves(recipe.node) if x in factors and isinstance(x, Operand)]
    return [x.array.reshape(leading) for x in operands if x.row_shape == one_value_a_row]


def _inputs_whose_zeros_stay(step: Step) -> list[Node]:
    """Return the inputs in which a row of zeros gives a row of zeros."""
    if step.name in (*MULTIPLY, *_KEEP_ZEROS):
        return step.inputs
    is_where_or_zero = step.name == "where" and isinstance(step.args[2], int | float)
    if step.name in DIVIDE or (is_where_or_zero and step.args[2] == 0):
        return [x for x in step.args[:1] if isinstance(x, Node)]
    return []


def _before_log_softmax(node: Node, row_shape: Shape) -> Node | None:
    """Return `y`, if `node` is `log_softmax(y)` or `y - lse(y)`."""
    args = _args_of(node, ["log_softmax"], row_shape)
    if args:
        return _without_casts(args[0])
    args = _args_of(node, _SUBTRACT)
    if not args:
        return None
    y = _without_casts(args[0])
    return y if _is_logsumexp(args[1], y, row_shape) else None


def _is_logsumexp(node: Any, y: Node, row_shape: Shape) -> bool:
    if _input_of(node, "logsumexp", row_shape) is y:
        return True
    total = _input_of(node, "log")
    exponentials = _input_of(total, "sum", row_shape)
    # Without the shift, the sum may overflow on stock MLX, and has to here too.
    return _input_of(exponentials, "exp") is y and _before_shift(y, row_shape) is not None


def _before_shift(y: Node, row_shape: Shape) -> Node | None:
    """Return `z`, if `y` is `z - max(z)`, with any stop_gradient before or after the `max`."""
    args = _args_of(y, _SUBTRACT)
    if not args:
        return None
    z = _without_casts(args[0])
    maximum = _input_of(args[1], "stop_gradient") or args[1]
    maximized = _input_of(maximum, "max", row_shape)
    maximized = _input_of(maximized, "stop_gradient") or maximized
    return z if maximized is z else None


def _before_row_mask(y: Node, row_shape: Shape) -> tuple[Node, mx.array | None]:
    """Return `z` and the mask if `y` is `z` with whole rows set to 0, and else `y` and None."""
    args = _args_of(y, ["where"], row_shape)
    if not args:
        return y, None
    mask, z, fill = args
    z = _without_casts(z)
    masks_whole_rows = isinstance(mask, Operand) and mask.row_shape == (*row_shape[:-1], 1)
    # A fill of 0.0 would also give floats if `z` were booleans, which the kernels cannot take.
    is_z_float = type(fill) is int or isinstance(z, Projection)
    if masks_whole_rows and is_z_float and fill == 0:
        return z, mask.array
    return y, None


def _input_of(node: Any, name: str, row_shape: Shape | None = None) -> Any:
    """Return the first argument of a step with this name, or None for any other node."""
    args = _args_of(node, [name], row_shape)
    return _without_casts(args[0]) if args else None


def _args_of(node: Any, names: Collection[str], row_shape: Shape | None = None) -> tuple[Any, ...]:
    """Return the arguments of a step with one of these names and this row shape, or else none."""
    node = _without_casts(node)
    if isinstance(node, Step) and node.name in names and row_shape in (None, node.row_shape):
        return node.args
    return ()


def _without_casts(node: Any) -> Any:
    """Skip the casts to float32 at the end of a recipe."""
    while isinstance(node, Step) and node.fn is cast_float and node.args[1] == mx.float32:
        node = node.args[0]
    return node
