"""The ops that a `Logits` knows, by the name of their method or their function in `mlx.core`.

A rule gets the op, what MLX made of it, and the op's arguments. It returns a recipe for that
result, an array to take its place, or None to leave it. When unsure, it returns None.
"""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float
from ..compat.autodiff import Arrays
from ..compat.objects import handle
from ..loop.chunks import RowFunction
from . import indexing, reduced
from .loss import mlx_loss
from .reading import map_rows
from .recipe import Node, Operand, Recipe, Step, in_order
from .reduced import reading

Op = Callable[..., Any]

_OPERANDS = mx.array | numbers.Real | None
_TIMES = ("__mul__", "__rmul__", "multiply")
_OVER = ("__truediv__", "divide")
_ELEMENTWISE = """
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __pow__ __rpow__
    __floordiv__ __rfloordiv__ __mod__ __rmod__ __neg__ __abs__ add subtract multiply divide power
    negative abs square sqrt rsqrt reciprocal exp log log1p log2 log10 sin cos round tanh sigmoid
    maximum minimum clip where expm1 logaddexp erf sign floor ceil nan_to_num stop_gradient
    __lt__ __le__ __gt__ __ge__ __eq__ __ne__ __and__ __or__ __invert__ less less_equal greater
    greater_equal equal not_equal logical_and logical_or logical_not isfinite isinf isnan
"""
# Those of them that jump, so that the last bit of an argument can change the result at will.
_DISCONTINUOUS = [
    "__lt__",
    "__le__",
    "__gt__",
    "__ge__",
    "__eq__",
    "__ne__",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
    "__floordiv__",
    "__rfloordiv__",
    "__mod__",
    "__rmod__",
    "round",
    "sign",
    "floor",
    "ceil",
    "logical_and",
    "logical_or",
    "logical_not",
]
# With any other keyword, such as a stream, an op is left to MLX.
_OPTIONS = """
    axis keepdims dtype shape start_axis end_axis indices_or_sections indices k precise targets
    weights label_smoothing reduction
"""
# A step has no keywords.
_BY_PLACE: dict[str, dict[str, Any]] = {
    "clip": {"a_min": None, "a_max": None},
    "nan_to_num": {"nan": 0.0, "posinf": None, "neginf": None},
}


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
        if (found := reading(x)) and found.recipe.shape == x.shape and found.recipe.reads_as(z):
            recipes.append(found.recipe)
            return found.recipe.node
        if _is_logits(x) and x.group is not None:
            return z.operand(x._values())
        return z.operand(handle(x)) if isinstance(x, mx.array) else x

    nodes, name = tuple(map(node, args)), op.__name__
    if z.projections and name in _DISCONTINUOUS and _has_outside_threshold(nodes):
        return None
    factors = args if name in _TIMES else args[1:] if name in _OVER else ()
    for number in (float(x) for x in factors if isinstance(x, numbers.Real)):
        # In half precision MLX rounds the number too.
        factor = number if z.dtype.size > 2 else float(mx.array(number, z.dtype))
        if factor > 0 and real.dtype == z.dtype:
            return z.scaled(Step(op, nodes), factor if name in _TIMES else 1 / factor)
    if name == "tanh" and real.dtype == z.dtype:
        return z.tanh(Step(op, nodes))
    dtypes = [x.dtype for x in args if is_float(x)] + [d for r in recipes for d in r.dtypes]
    return z.using(*dtypes).then(Step(op, nodes, z.row), real.dtype)


def _has_outside_threshold(args: tuple[Any, ...]) -> bool:
    """Whether a comparison has a float for each row that may be one of the logits.

    It would then come from another computation of them, so the comparison has to use the stored
    array. An array that both sides share, such as a temperature, is no threshold.
    """
    is_sign_test = any(isinstance(x, numbers.Real) and x == 0 for x in args)
    sides = [_possible_thresholds(x, is_sign_test) for x in args if isinstance(x, Node)]
    return bool(sides[0] ^ sides[1] if len(sides) == 2 else sides[0])


def _possible_thresholds(node: Node, is_sign_test: bool) -> set[Node]:
    """The floats for each row from which an equal logit would still show in `node`'s value.

    That is not so of a factor, or after a softmax. A divisor gives a 1, which is no matter of sign.
    """
    scalings = (*_TIMES, *_OVER) if is_sign_test else _TIMES
    reached = {node}
    for step in reversed(in_order(node)):
        if step in reached and isinstance(step, Step) and "softmax" not in step.name:
            is_scaling = step.name in scalings
            reached.update(x for x in step.inputs if not (is_scaling and isinstance(x, Operand)))
    return {x for x in reached if isinstance(x, Operand) and x.row and is_float(x.array)}


def _have_the_same_rows(a: Recipe, b: Recipe) -> bool:
    return (a.shape, a.n_rows) == (b.shape, b.n_rows) and a.settings.group is b.settings.group


def _cast(_: Op, real: mx.array, z: Any, *__: Any, **___: Any) -> Recipe | None:
    recipe = z.recipe
    if is_float(z) and not is_float(real) and _has_outside_threshold((recipe.node,)):
        return None
    if recipe.projections or real.dtype == recipe.dtype:
        return recipe.cast(real.dtype)
    stored = Recipe.stored(real, recipe.settings)  # on which the gradients of its reads meet
    return replace(stored, forgotten=recipe.forgotten)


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
    recipe, name, axes = z.recipe.unfused(), op.__name__, _axes(z, axis)
    is_total = len(axes) == z.ndim and name in ("sum", "mean")
    if (
        not recipe.projections
        or z.ndim - 1 not in axes
        or (name == "logsumexp" and not is_float(z))
    ):
        return None
    if len(axes) > 1 and not is_total:
        if name not in ("sum", "mean", "max", "min") or not is_float(z):
            return None
        rows = getattr(z.astype(accumulator(z.dtype)), name)(-1, keepdims=True)
        return op(handle(rows), axes, keepdims).astype(real.dtype)
    # A sum of the logits themselves is a metric, and one of their exponentials a softmax's.
    is_loss = isinstance(z.recipe.base, Step) and z.recipe.base.name != "exp"
    is_loss = is_loss and name in ("sum", "mean")
    if not is_total:
        step = Step(op, (recipe.node, -1, True), recipe.row)
        rows = replace(recipe, shape=(*z.shape[:-1], 1)).then(step, real.dtype)
        return reduced.read(rows, real, is_loss)

    dtype, wide = z.dtype, accumulator(z.dtype) if is_float(z) else mx.int32
    forward = lambda chunks, _: {"value": chunks[0].astype(dtype).astype(wide).sum(-1)}  # noqa: E731
    fn = RowFunction(forward, has_value=is_float(z), cancels=["value"])
    value = map_rows(fn, [recipe if is_loss else recipe.as_metric()], {}, total=True)["value"]
    value = value / float(z.size) if name == "mean" else value
    return value.astype(real.dtype).reshape(real.shape)


def _softmax(op: Op, real: mx.array, z: Any, axis: Any = None, precise: bool = False) -> Any:
    return _along_classes(z, axis, real, _softmax_of_rows, precise)


def _softmax_of_rows(x: mx.array, precise: bool) -> mx.array:
    return mx.softmax(x, -1, precise=precise)


def _log_softmax(op: Op, real: mx.array, z: Any, axis: Any = -1) -> Recipe | None:
    if is_float(z):
        return _along_classes(z, axis, real, op, -1)
    return _along_classes(z, axis, real, _log_softmax_of_mask, op)


def _log_softmax_of_mask(x: mx.array, log_softmax: Op) -> mx.array:
    """A step that is not taken for a log-probability, since the kernels read only floats."""
    return log_softmax(x, -1)


def _topk(op: Op, real: mx.array, z: Any, k: int, axis: int | None = -1) -> mx.array | None:
    recipe = None if axis is None else _along_classes(z, axis, real, op, k, -1)
    return None if recipe is None else reduced.read(recipe, real)


def _along_classes(z: Any, axis: Any, real: mx.array, fn: Op, *args: Any) -> Recipe | None:
    if not z.recipe.projections or not is_float(real) or _axes(z, axis) != [z.ndim - 1]:
        return None
    recipe = z.recipe
    step = Step(fn, (recipe.node, *args), recipe.row)
    return replace(recipe, shape=real.shape).then(step, real.dtype)


def _cross_entropy(
    op: Op,
    real: mx.array,
    z: Any,
    targets: Any,
    weights: Any = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: str = "none",
) -> mx.array | None:
    """That of `nn.losses` or of `mx.fast`."""
    if not z.recipe.projections or not is_float(z) or axis % z.ndim != z.ndim - 1:
        return None
    if not isinstance(targets, mx.array) or not isinstance(label_smoothing, numbers.Real):
        return None
    if targets.shape == z.shape:  # probabilities, for which it is written in ops that are known
        return op(z, targets, weights, axis, label_smoothing, reduction)
    if not mx.issubdtype(targets.dtype, mx.integer) or not isinstance(weights, mx.array | None):
        return None
    options = {"label_smoothing": float(label_smoothing), "reduction": reduction}
    loss = mlx_loss(z.recipe, targets, weights, **options).astype(real.dtype)
    is_bare = weights is None and not label_smoothing and reduction == "none"
    return reduced.of_loss(loss, z.recipe, targets) if is_bare else loss


def _axes(z: mx.array, axis: Any) -> list[int]:
    axes = range(z.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    return sorted(int(a) % z.ndim for a in axes)


def _is_logits(x: Any) -> bool:
    return isinstance(x, mx.array) and hasattr(type(x), "recipe")


# Only an element-wise op takes a `Logits` after its first argument.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(["reshape", "flatten", "unflatten", "squeeze", "expand_dims"], _reshape),
    **dict.fromkeys(["sum", "mean", "max", "min", "logsumexp", "argmax", "argmin"], _reduce),
    **dict.fromkeys(["all", "any"], _reduce),
    **dict.fromkeys(["astype", "asarray", "contiguous"], _cast),
    "split": _split,
    "__getitem__": indexing.get,
    "take_along_axis": indexing.take,
    "take": indexing.take_from,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "topk": _topk,
    "cross_entropy": _cross_entropy,
}


def keeps_classes_apart(name: str) -> bool:
    """Whether the op can make sense on a shard of the classes."""
    return RULES[name] not in (_reduce, _softmax, _log_softmax, _topk, _cross_entropy)


def follow(name: str, op: Op, real: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What the rule for `name` makes of `real`, which is `op(*args, **options)`."""
    rule = RULES[name]
    options = {k: x for k, x in options.items() if k != "stream" or x is not None}
    for key, default in list(_BY_PLACE.get(name, {}).items())[len(args) - 1 :]:
        args += (options.pop(key, default),)
    if options and not options.keys() <= set(_OPTIONS.split()):
        return None
    if not isinstance(real, mx.array):  # NotImplemented, or the parts of a split
        return rule(op, real, *args, **options) if rule is _split and _is_logits(args[0]) else None
    if not any(map(_is_logits, args if rule is _elementwise else args[:1])):
        is_known = real.size and (is_float(real) or name in _DISCONTINUOUS)
        return _of_reduced(rule, op, real, args, options) if is_known else None
    if any(_is_logits(x) and x.recipe.projections for x in args):
        is_known = real.size and (is_float(real) or real.dtype == mx.bool_ or rule is _reduce)
    else:
        is_known = is_float(real)
    return rule(op, real, *args, **options) if is_known else None


def _of_reduced(rule: Op, op: Op, real: mx.array, args: Any, options: Any) -> mx.array | None:
    if rule is _elementwise:
        is_known = not options and all(isinstance(x, _OPERANDS) for x in args)
        return reduced.combined(op, real, args) if is_known and any(map(reading, args)) else None
    if rule is _reduce and reading(args[0]):
        axis = args[1] if len(args) > 1 else options.get("axis")
        return reduced.summed(op, real, args[0], _axes(args[0], axis))
    if rule is indexing.get and reading(args[0]) and real.size < args[0].size:
        return indexing.columns(real, *args)
    is_same = indexing.moves_nothing(args[1]) if rule is indexing.get else rule in (_cast, _reshape)
    return reduced.converted(real, args[0]) if is_same and reading(args[0]) else None
