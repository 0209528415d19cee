"""A target's log-probability, however people write it, so that the fused kernels can take it.

    take_along_axis(log_softmax(y), t)      take_along_axis(y - lse(y), t)
    take_along_axis(y, t) - lse(y)          and its negative, lse(y) - take_along_axis(y, t)

`lse(y)` is `logsumexp(y)`, or `log(exp(y).sum())` if `y` is `z - max(z)`. A cast to float32 may
stand anywhere. If `y` is `where(mask, z, 0)` with a mask of whole rows, the kernels read `z`.
What is not matched is computed as it is written.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from ..loop.read import Projection
from .recipe import Node, Operand, Recipe, Shape, Step

_MINUS = "subtract", "__sub__"


class LogProbability(NamedTuple):
    sign: int
    logits: Recipe  # (*leading, classes)
    targets: mx.array  # (*leading)
    mask: mx.array | None  # (*leading): false where the logits are to be taken as 0


def take(x: mx.array, indices: mx.array) -> mx.array:
    """The step that gathers along the classes."""
    return mx.take_along_axis(x, indices, -1)


def log_probability(recipe: Recipe) -> LogProbability | None:
    """What `recipe`, which is shaped `(*leading, 1)`, is the log-probability of."""
    if recipe.shape[-1] != 1 or mx.float64 in recipe.dtypes:
        return None
    a, b = _args(recipe.node, _MINUS) or (recipe.node, None)
    for sign, gather, other in (1, _bare(a), b), (-1, _bare(b), a):
        if not (args := _args(gather, ["take"])):
            continue
        y, index, row = _bare(args[0]), args[1], gather.row
        y = _normalized(y, row) if other is None else y if _is_lse(other, y, row) else None
        if y is not None and isinstance(index, Operand):
            leading, (y, mask) = recipe.shape[:-1], _row_mask(_unshifted(y, row) or y, row)
            logits = replace(recipe, node=y, shape=(*leading, row[-1]), dtype=mx.float32)
            mask = None if mask is None else mask.astype(mx.bool_).reshape(leading)
            return LogProbability(sign, logits.unfused(), index.array.reshape(leading), mask)
    return None


def _normalized(node: Node, row: Shape) -> Node | None:
    """`y`, if `node` is its log-softmax."""
    if args := _args(node, ["log_softmax"], row):
        return _bare(args[0])
    args = _args(node, _MINUS)
    return _bare(args[0]) if args and _is_lse(args[1], _bare(args[0]), row) else None


def _is_lse(node: Any, y: Node, row: Shape) -> bool:
    if args := _args(node, ["logsumexp"], row):
        return _bare(args[0]) is y
    for name, along in ("log", None), ("sum", row), ("exp", None):
        node, *_ = _args(node, [name], along) or [None]
    return _bare(node) is y and _unshifted(y, row) is not None  # or the sum may overflow


def _unshifted(y: Node, row: Shape) -> Node | None:
    """`z`, if `y` is `z - max(z)`."""
    z, shift = _args(y, _MINUS) or (None, None)
    args = _args((_args(shift, ["stop_gradient"]) or [shift])[0], ["max"], row)
    of = args and (_args(args[0], ["stop_gradient"]) or args)[0]
    return _bare(z) if args and _bare(of) is _bare(z) else None


def _row_mask(y: Node, row: Shape) -> tuple[Node, mx.array | None]:
    """`z` and the mask, if `y` is `z` with whole rows set to 0."""
    mask, z, fill = _args(y, ["where"], row) or (None, None, None)
    is_of_rows = isinstance(mask, Operand) and mask.row == (*row[:-1], 1)
    is_float = type(fill) is int or isinstance(_bare(z), Projection)  # 0.0 promotes a bool
    return (_bare(z), mask.array) if is_of_rows and is_float and fill == 0 else (y, None)


def _args(node: Any, names: Any, row: Shape | None = None) -> tuple[Any, ...]:
    """Those of a step with one of these names, along these rows. Otherwise none."""
    node = _bare(node)
    is_it = isinstance(node, Step) and node.name in names and row in (None, node.row)
    return node.args if is_it else ()


def _bare(node: Any) -> Any:
    """Without its casts to float32."""
    while isinstance(node, Step) and node.name == "_cast" and node.args[1] == mx.float32:
        node = node.args[0]
    return node
