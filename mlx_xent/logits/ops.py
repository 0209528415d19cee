"""The ops that a `Logits` knows, by the name of their method or their function in `mlx.core`.

A rule gets the op, what MLX made of it, and the op's arguments. It returns a recipe for that
result, an array to take its place, or None to leave it. When unsure, it returns None.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float
from ..compat.autodiff import Arrays, Named
from ..compat.objects import handle
from ..loop.chunks import RowFunction
from . import indexing
from .reading import map_rows
from .recipe import Node, Operand, Recipe, Step

Op = Callable[..., Any]

_OPERANDS = mx.array | numbers.Real | None
_TIMES = ("__mul__", "__rmul__", "multiply")
_OVER = ("__truediv__", "divide")
_ELEMENTWISE = """
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __pow__ __rpow__
    __floordiv__ __rfloordiv__ __mod__ __rmod__ __neg__ __abs__ add subtract multiply divide power
    negative abs square sqrt rsqrt reciprocal exp log log1p log2 log10 sin cos round tanh sigmoid
    maximum minimum clip where
"""


def _elementwise(op: Op, real: mx.array, *args: Any, **options: Any) -> Recipe | None:
    recipes = [x.recipe for x in args if _is_logits(x) and x.shape == real.shape]
    if options or not recipes or not all(isinstance(x, _OPERANDS) for x in args):
        return None
    z = next((recipe for recipe in recipes if recipe.projections), recipes[0])

    def node(x: Any) -> Any:
        if _is_logits(x) and (other := x.recipe) is z:
            return z.node
        if _is_logits(x) and other.projections and _have_the_same_rows(z, other):
            return other.node
        return _operand(z, handle(x)) if isinstance(x, mx.array) else x

    nodes, name = tuple(map(node, args)), op.__name__
    factors = args if name in _TIMES else args[1:] if name in _OVER else ()
    for number in (float(x) for x in factors if isinstance(x, numbers.Real)):
        # In half precision MLX rounds the number too.
        factor = number if z.dtype.size > 2 else float(mx.array(number, z.dtype))
        if factor > 0 and real.dtype == z.dtype:
            return z.scaled(Step(op, nodes), factor if name in _TIMES else 1 / factor)
    if name == "tanh":
        return z.tanh(Step(op, nodes))
    dtypes = [x.dtype for x in args if is_float(x)] + [d for r in recipes for d in r.dtypes]
    return z.using(*dtypes).then(Step(op, nodes, z.row), real.dtype)


def _operand(z: Recipe, x: mx.array) -> Node:
    """`x`, which broadcasts to the logits, for a chunk shaped `(n, *z.row)`."""
    shape = (1,) * (len(z.shape) - x.ndim) + x.shape
    row, dtype, n = (*z.row[:-1], shape[-1]), x.dtype, math.prod(shape[:-1])
    x = x.astype(accumulator(dtype)) if is_float(x) else x
    if n == 1:
        return Operand(x.reshape(shape[-1]), None, dtype)
    if shape[-1] > 1 and n < math.prod(z.shape[:-1]):  # rows or codebooks share its parts
        table = Operand(x.reshape(n, shape[-1]), None, dtype)
        ids = mx.broadcast_to(mx.arange(n).reshape(*shape[:-1], 1), (*z.shape[:-1], 1))
        look_up = lambda table, ids: table[mx.stop_gradient(ids[..., 0])]  # noqa: E731
        return Step(look_up, (table, Operand(ids, (*row[:-1], 1))))
    return Operand(mx.broadcast_to(x, (*z.shape[:-1], shape[-1])), row, dtype)


def _have_the_same_rows(a: Recipe, b: Recipe) -> bool:
    return (a.shape, a.n_rows) == (b.shape, b.n_rows) and a.settings.group is b.settings.group


def _cast(_: Op, real: mx.array, z: Any, *__: Any, **___: Any) -> Recipe:
    recipe = z.recipe
    if recipe.projections or real.dtype == recipe.dtype:
        return recipe.cast(real.dtype)
    return Recipe.stored(real, recipe.settings)  # on which the gradients of its reads meet


def _reshape(_: Op, real: mx.array, z: Any, *__: Any, **___: Any) -> Recipe | None:
    recipe, shape = z.recipe, real.shape
    if not recipe.projections:
        return indexing.of_stored(recipe, lambda x: x.reshape(shape), real)
    return replace(recipe, shape=shape) if shape and recipe.width % shape[-1] == 0 else None


def _split(_: Op, parts: Arrays, z: Any, indices_or_sections: Any, axis: int = 0) -> Arrays | None:
    if sum(part.shape[axis] for part in parts) != z.shape[axis]:  # they overlap
        return None
    start, before = 0, [slice(None)] * (axis % z.ndim)
    return [z[(*before, slice(start, start := start + part.shape[axis]))] for part in parts]


def _reduce(op: Op, real: mx.array, z: Any, axis: Any = None, keepdims: bool = False) -> Any:
    recipe, dtype = z.recipe.unfused(), z.dtype
    axes = range(z.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = sorted(int(a) % z.ndim for a in axes)
    is_total = len(axes) == z.ndim and op.__name__ in ("sum", "mean")
    if not recipe.projections or not (is_total or axes == [z.ndim - 1]):
        return None

    def forward(logits: Arrays, _: Named) -> Named:
        chunk = logits[0].astype(dtype)
        return {"value": chunk.astype(accumulator(dtype)).sum(-1) if is_total else op(chunk, -1)}

    fn = RowFunction(forward, has_value=is_float(real), cancels=["value"])
    value = map_rows(fn, [recipe], {}, total=is_total)["value"]
    if is_total and op.__name__ == "mean":
        value = value / float(z.size)
    return value.astype(real.dtype).reshape(real.shape)


def _is_logits(x: Any) -> bool:
    return isinstance(x, mx.array) and hasattr(type(x), "recipe")


# Only an element-wise op takes a `Logits` after its first argument.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(["reshape", "flatten", "unflatten", "squeeze", "expand_dims"], _reshape),
    **dict.fromkeys(["sum", "mean", "max", "min", "logsumexp", "argmax", "argmin"], _reduce),
    "astype": _cast,
    "split": _split,
    "__getitem__": indexing.get,
}


def follow(name: str, op: Op, real: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What the rule for `name` makes of `real`, which is `op(*args, **options)`."""
    rule = RULES[name]
    if "stream" in options or not (rule is _elementwise or _is_logits(args[0])):
        return None
    if isinstance(real, mx.array):
        has_heads = any(_is_logits(x) and x.recipe.projections for x in args)
        if (has_heads and not real.size) or not (is_float(real) or rule is _reduce):
            return None
    elif rule is not _split:  # NotImplemented
        return None
    return rule(op, real, *args, **options)
