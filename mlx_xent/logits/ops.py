"""The table of the ops that a `Logits` knows, and their rules.

A rule is called as `rule(op, real, *args, **options)`. `op` is MLX's own function or method, and
`real` is the lazy array that it has given for these arguments. The rule returns one of:

- a `Recipe` for `real`, if that is still as wide as logits are;
- an array to take its place, if it has a few values for each row, from `reduced.from_recipe`;
- None, when it is unsure. `real` is then the result, which stores the logits but cannot be wrong.

docs/architecture.md shows how to add an op.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import is_float
from ..compat.arrays import plain_array
from ..compat.autodiff import Arrays, NamedArrays
from ..loop.row_function import RowFunction
from ..steps import Node, Step, reached
from . import indexing, patterns, reduced
from .array import Logits, has_head
from .loss import mlx_loss
from .map_rows import map_rows
from .patterns import DIVIDE, MULTIPLY
from .recipe import Operand, Recipe
from .reduced import provenance_of
from .step_arguments import broadcast_argument, row_argument, with_dtypes_of

Op = Callable[..., Any]

# An op goes by the name of its method, or of its function in mlx.core, mlx.nn or mlx.nn.losses.
CONTINUOUS_OPS = """
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __pow__ __rpow__
    __neg__ __abs__ add subtract multiply divide power negative abs square sqrt rsqrt reciprocal
    exp expm1 log log1p log2 log10 logaddexp sin cos tanh sigmoid erf maximum minimum clip where
    nan_to_num stop_gradient __and__ __or__ __invert__ isfinite isinf isnan
"""
# These element-wise ops jump, so the last bit of an argument can change their result at will.
DISCONTINUOUS_OPS = """
    __lt__ __le__ __gt__ __ge__ __eq__ __ne__ less less_equal greater greater_equal equal not_equal
    __floordiv__ __rfloordiv__ __mod__ __rmod__ round sign floor ceil logical_and logical_or
    logical_not
"""
_DISCONTINUOUS = frozenset(DISCONTINUOUS_OPS.split())
# These use only the shape and the dtype of their argument, and so store nothing.
SHAPE_ONLY_OPS = ("zeros_like", "ones_like", "full_like", "empty_like", "result_type", "can_cast")

# The element-wise rule takes no keywords, so these become positional, with these defaults.
_ELEMENTWISE_KEYWORDS: dict[str, dict[str, Any]] = {
    "clip": {"a_min": None, "a_max": None},
    "nan_to_num": {"nan": 0.0, "posinf": None, "neginf": None},
}


def _elementwise(op: Op, real: mx.array, *args: Any, **options: Any) -> Recipe | None:
    """A `Logits` may be any of the arguments."""
    recipes = [x.recipe for x in args if isinstance(x, Logits) and x.shape == real.shape]
    if options or not recipes or not _are_operands(args):
        return None
    recipe = next((each for each in recipes if each.projections), recipes[0])
    step_args = tuple(broadcast_argument(x, recipe) for x in args)
    name = op.__name__
    if recipe.projections and name in _DISCONTINUOUS and _has_outside_threshold(step_args):
        return None

    # The kernels can take over a positive scale and a tanh, which make a temperature or a cap.
    if real.dtype == recipe.dtype and is_float(real):
        factor = _positive_factor(name, args, recipe.dtype)
        if factor is not None:
            return recipe.scaled(Step(op, step_args), factor)
        if name == "tanh":
            return recipe.tanh(Step(op, step_args))

    recipe = with_dtypes_of(args, recipe).with_dtypes(*(x for r in recipes for x in r.dtypes))
    return recipe.then(Step(op, step_args, recipe.row_shape), real.dtype)


def _zeros_like(op: Op, real: mx.array, z: Logits) -> Recipe | None:
    """Follow it for indices, where it starts the inverse of an order. Other zeros need no head."""
    return _elementwise(op, real, z) if mx.issubdtype(z.dtype, mx.integer) else None


def concatenated(*arrays: mx.array, axis: int | None = 0) -> mx.array:
    """This is `mx.concatenate`, with its arrays where an op has its arguments."""
    return mx.concatenate([plain_array(x) for x in arrays], axis)


def _concatenate(op: Op, real: mx.array, *arrays: mx.array, axis: int | None = 0) -> Recipe | None:
    """Follow a join along the classes, as of a head and the logits of some added tokens."""
    recipes = [x.recipe for x in arrays if isinstance(x, Logits) and has_head(x)]
    if not recipes or axis is None or axis % real.ndim != real.ndim - 1:
        return None
    recipe = max(recipes, key=lambda each: each.shape[-1])
    if not all(x.size for x in arrays):
        return None
    step = Step(op, tuple(row_argument(x, recipe) for x in arrays), options={"axis": -1})
    return replace(with_dtypes_of(arrays, recipe), shape=real.shape).then(step, real.dtype)


def _are_operands(args: Sequence[Any]) -> bool:
    return all(isinstance(x, mx.array | numbers.Real | None) for x in args)


def _positive_factor(name: str, args: Sequence[Any], dtype: mx.Dtype) -> float | None:
    """Return the factor, if the op multiplies or divides by a positive Python number."""
    if name not in (*MULTIPLY, *DIVIDE):
        return None
    for x in args if name in MULTIPLY else args[1:]:
        if isinstance(x, numbers.Real):
            # In half precision MLX rounds the number too.
            number = float(x) if dtype.size > 2 else float(mx.array(float(x), dtype))
            if number > 0:
                return number if name in MULTIPLY else 1 / number
    return None


def _has_outside_threshold(step_args: tuple[Any, ...]) -> bool:
    """Whether a comparison has a float for each row that may be one of the logits.

    It would then come from another computation of them, so the comparison has to use the stored
    array: storage.py says why. An array that both sides share, such as a temperature, is none.
    """
    is_sign_test = any(isinstance(x, numbers.Real) and x == 0 for x in step_args)
    sides = [_possible_thresholds(x, is_sign_test) for x in step_args if isinstance(x, Node)]
    return bool(sides[0] ^ sides[1] if len(sides) == 2 else sides[0])


def _possible_thresholds(node: Node, is_sign_test: bool) -> set[Node]:
    """Return the operands of `node` that could be one of the logits, and be compared exactly.

    Those have a float for each row, as `kth` has in `z - kth >= 0` or in `z / kth >= 1`. But no
    exact tie survives a multiplication or a softmax, and a division does not matter to `> 0`.
    """
    scalings = (*MULTIPLY, *DIVIDE) if is_sign_test else MULTIPLY

    def inputs_that_show(step: Step) -> list[Node]:
        if "softmax" in step.name:
            return []
        if step.name in scalings:
            return [x for x in step.inputs if not isinstance(x, Operand)]
        return step.inputs

    operands = [x for x in reached(node, inputs_that_show) if isinstance(x, Operand)]
    return {x for x in operands if x.row_shape and is_float(x.array)}


def _cast(_: Op, real: mx.array, z: Logits, *__: Any, **___: Any) -> Recipe | None:
    recipe = z.recipe
    is_comparison_with_zero = is_float(z) and not is_float(real)
    if is_comparison_with_zero and _has_outside_threshold((recipe.node,)):
        return None
    if recipe.projections or real.dtype == recipe.dtype:
        return recipe.cast(real.dtype)
    # The cast of stored logits is stored too, so that the gradients of its reads meet in its dtype.
    return replace(Recipe.of_stored(real, recipe.settings), forgotten=recipe.forgotten)


def _reshape(_: Op, real: mx.array, z: Logits, *__: Any, **___: Any) -> Recipe | None:
    recipe = z.recipe
    if not recipe.projections:
        return indexing.rearrange_stored(recipe, lambda x: x.reshape(real.shape), real)
    keeps_rows_apart = real.ndim > 0 and recipe.row_size % real.shape[-1] == 0
    return replace(recipe, shape=real.shape) if keeps_rows_apart else None


def _split(
    _: Op, real_parts: Arrays, z: Logits, indices_or_sections: Any, axis: int = 0
) -> Arrays | None:
    sizes = [part.shape[axis] for part in real_parts]
    if sum(sizes) != z.shape[axis]:  # The parts overlap.
        return None
    earlier_axes = [slice(None)] * (axis % z.ndim)
    parts, start = [], 0
    for size in sizes:
        parts.append(z[(*earlier_axes, slice(start, start + size))])
        start += size
    return parts


def _reduce(
    op: Op, real: mx.array, z: Logits, axis: Any = None, keepdims: bool = False
) -> mx.array | None:
    name = op.__name__
    axes = _axes(z, axis)
    if not z.recipe.projections or z.ndim - 1 not in axes:
        return None
    if name == "logsumexp" and not is_float(z):
        return None
    is_sum = name in ("sum", "mean")
    # People differentiate a sum over the classes of something like `p * log(q)`. A sum of the bare
    # logits is usually a metric, and one of `exp(z)` merges into a later read as part of a softmax.
    base = z.recipe.base
    expects_gradient = is_sum and isinstance(base, Step) and base.name != "exp"
    if is_sum and len(axes) == z.ndim:
        total = _sum_of_everything(z, expects_gradient)
        total = total / float(z.size) if name == "mean" else total
        return total.astype(real.dtype).reshape(real.shape)

    if len(axes) > 1:  # The classes go first, and MLX reduces what is left.
        if name not in ("sum", "mean", "max", "min") or not is_float(z):
            return None
        per_row = getattr(z.astype(accumulator(z.dtype)), name)(-1, keepdims=True)
        return getattr(per_row, name)(axes, keepdims).astype(real.dtype)

    return _reduce_along_classes(z, axis, real, op, expects_gradient=expects_gradient)


def _reduce_along_classes(
    z: Logits, axis: Any, real: mx.array, fn: Op, expects_gradient: bool = False, **options: Any
) -> mx.array | None:
    """Return one value a row, from a read of `fn(chunk, axis=-1, keepdims=True, **options)`.

    `real` may have that last axis or not. `reduced.from_recipe` explains `expects_gradient`.
    """
    recipe = z.recipe
    if not recipe.projections or _axes(z, axis) != [z.ndim - 1]:
        return None
    step = Step(fn, (recipe.node,), recipe.row_shape, {"axis": -1, "keepdims": True} | options)
    recipe = replace(recipe, shape=(*z.shape[:-1], 1)).then(step, real.dtype)
    return reduced.from_recipe(recipe, real, expects_gradient)


def _sum_of_everything(z: Logits, expects_gradient: bool) -> mx.array:
    """Return `z.sum()` from one read. As a total, it can precompute a trained head's gradient."""
    dtype = z.dtype
    sum_dtype = accumulator(dtype) if is_float(z) else mx.int32

    def forward(logits: Arrays, _: NamedArrays) -> NamedArrays:
        return {"value": logits[0].astype(dtype).astype(sum_dtype).sum(-1)}

    fn = RowFunction(
        forward, has_value=is_float(z), needs_float32_sum=["value"], formula=("sum", dtype)
    )
    recipe = z.recipe.with_scale_and_cap_applied()
    masks = patterns.row_masks(recipe)
    outputs = map_rows(fn, [recipe], {}, masks=masks, total=True, is_metric=not expects_gradient)
    return outputs["value"]


def _softmax(
    op: Op, real: mx.array, z: Logits, axis: Any = None, precise: bool = False
) -> Recipe | None:
    return _step_along_classes(z, axis, real, op, axis=-1, precise=precise)


def _log_softmax(op: Op, real: mx.array, z: Logits, axis: Any = -1) -> Recipe | None:
    if is_float(z):
        return _step_along_classes(z, axis, real, op, -1)
    return _step_along_classes(z, axis, real, _log_softmax_of_mask, op)


def _log_softmax_of_mask(x: mx.array, log_softmax: Op) -> mx.array:
    """patterns.py does not take this step for a log-probability, since kernels need floats."""
    return log_softmax(x, -1)


def _topk(op: Op, real: mx.array, z: Logits, k: int, axis: int | None = -1) -> mx.array | None:
    can_follow = axis is not None and is_float(z)
    recipe = _step_along_classes(z, axis, real, op, k, -1) if can_follow else None
    return None if recipe is None else reduced.from_recipe(recipe, real)


def _sort(op: Op, real: mx.array, z: Logits, axis: int | None = -1) -> Recipe | None:
    return None if axis is None else _step_along_classes(z, axis, real, op, -1)


def _partition(op: Op, real: mx.array, z: Logits, kth: int, axis: int | None = -1) -> Recipe | None:
    return None if axis is None else _step_along_classes(z, axis, real, op, int(kth), -1)


def _scan(
    op: Op,
    real: mx.array,
    z: Logits,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
) -> Recipe | None:
    if axis is None:
        return None
    return _step_along_classes(z, axis, real, op, -1, reverse=reverse, inclusive=inclusive)


def _step_along_classes(
    z: Logits, axis_of_z: Any, real: mx.array, fn: Op, /, *args: Any, **options: Any
) -> Recipe | None:
    """Return the recipe with the step `fn(chunk, *args, **options)`, if it is along the classes.

    A chunk has other axes than `z`, so the arguments have to tell `fn` to work on the last one.
    The step has to keep that axis: for one value a row, use `_reduce_along_classes`.
    """
    recipe = z.recipe
    if not recipe.projections or _axes(z, axis_of_z) != [z.ndim - 1]:
        return None
    step = Step(fn, (recipe.node, *args), recipe.row_shape, options)
    return replace(recipe, shape=real.shape).then(step, real.dtype)


def _cross_entropy(
    op: Op,
    real: mx.array,
    z: Logits,
    targets: Any,
    weights: Any = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: str = "none",
) -> mx.array | None:
    """Follow `nn.losses.cross_entropy` or `mx.fast.cross_entropy`."""
    if not z.recipe.projections or not is_float(z) or axis % z.ndim != z.ndim - 1:
        return None
    if not isinstance(targets, mx.array) or not isinstance(label_smoothing, numbers.Real):
        return None
    if targets.shape == z.shape:  # For probabilities, MLX's own Python uses only known ops.
        return op(z, targets, weights, axis, label_smoothing, reduction)
    if not mx.issubdtype(targets.dtype, mx.integer) or not isinstance(weights, mx.array | None):
        return None
    options = {"label_smoothing": float(label_smoothing), "reduction": reduction}
    loss = mlx_loss(z.recipe, targets, weights, **options).astype(real.dtype)
    is_plain_loss = weights is None and not label_smoothing and reduction == "none"
    return reduced.from_loss(loss, z.recipe, targets) if is_plain_loss else loss


def _axes(x: mx.array, axis: Any) -> list[int]:
    """Return the axes that an `axis` argument names, in order and not negative."""
    if axis is None:
        return list(range(x.ndim))
    axes = axis if isinstance(axis, Sequence) else [axis]
    return sorted(int(each) % x.ndim for each in axes)


# These rules need all the classes of a row, so a shard is refused.
_RULES_ALONG_CLASSES: dict[str, Op] = {
    **dict.fromkeys(["sum", "mean", "max", "min", "logsumexp"], _reduce),
    **dict.fromkeys(["argmax", "argmin", "all", "any"], _reduce),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "topk": _topk,
    **dict.fromkeys(["sort", "argsort"], _sort),
    **dict.fromkeys(["partition", "argpartition"], _partition),
    "cumsum": _scan,
    "put_along_axis": indexing.put_along_axis,
    "concatenated": _concatenate,
    "cross_entropy": _cross_entropy,
}
RULES: dict[str, Op] = {
    **dict.fromkeys([*CONTINUOUS_OPS.split(), *DISCONTINUOUS_OPS.split()], _elementwise),
    **dict.fromkeys(["reshape", "flatten", "unflatten", "squeeze", "expand_dims"], _reshape),
    **dict.fromkeys(["astype", "asarray", "contiguous"], _cast),
    "zeros_like": _zeros_like,
    "split": _split,
    "__getitem__": indexing.get_item,
    "take_along_axis": indexing.take_along_axis,
    "take": indexing.take,
    "broadcast_to": indexing.broadcast_to,
    "updated_at": indexing.update_at,
    **_RULES_ALONG_CLASSES,
}


def is_along_classes(name: str) -> bool:
    return name in _RULES_ALONG_CLASSES


def follow(name: str, op: Op, real: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return what the rule for `name` makes of `real`, which is `op(*args, **options)`."""
    rule = RULES[name]
    options = {key: x for key, x in options.items() if key != "stream" or x is not None}
    not_yet_given = list(_ELEMENTWISE_KEYWORDS.get(name, {}).items())[len(args) - 1 :]
    args += tuple(options.pop(key, default) for key, default in not_yet_given)
    if "stream" in options or not all(_takes_keyword(rule, key) for key in options):
        return None

    may_be_logits = args if rule in (_elementwise, _concatenate) else args[:1]
    is_of_logits = any(isinstance(x, Logits) for x in may_be_logits)
    if rule is _split:
        return _split(op, real, *args, **options) if is_of_logits else None
    if not isinstance(real, mx.array):  # An operator has returned NotImplemented.
        return None
    if not is_of_logits:
        return _follow_reduced(name, op, real, args, options)
    if any(map(has_head, args)):
        is_of_indices = any(has_head(x) and mx.issubdtype(x.dtype, mx.integer) for x in args)
        may_give_integers = is_along_classes(name) or is_of_indices
        has_known_dtype = is_float(real) or real.dtype == mx.bool_ or may_give_integers
        can_follow = real.size > 0 and has_known_dtype
    else:
        can_follow = is_float(real)
    return rule(op, real, *args, **options) if can_follow else None


@functools.cache
def _takes_keyword(rule: Op, keyword: str) -> bool:
    parameters = inspect.signature(rule).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return takes_any or keyword in parameters


def _follow_reduced(
    name: str, op: Op, real: mx.array, args: tuple[Any, ...], options: dict[str, Any]
) -> mx.array | None:
    """Follow the few kinds of op that can bring reads together, on arrays that are `Reduced`.

    Any other op on such an array is simply MLX's own, which costs nothing more.
    """
    rule = RULES[name]
    is_number = is_float(real) or mx.issubdtype(real.dtype, mx.integer)
    if not real.size or not (is_number or name in _DISCONTINUOUS):
        return None
    if rule is _elementwise:
        can_follow = not options and _are_operands(args) and any(map(provenance_of, args))
        return reduced.elementwise(op, real, args) if can_follow else None
    x = args[0]
    if provenance_of(x) is None:
        return None
    if rule is _reduce:
        axis = args[1] if len(args) > 1 else options.get("axis")
        return reduced.reduce(op, real, x, _axes(x, axis))
    if rule in (_sort, _partition, indexing.take_along_axis):
        return reduced.reorder(op, real, *args, **options)
    if rule is indexing.get_item:
        return indexing.get_item_of_reduced(real, x, args[1])
    return reduced.cast_or_reshape(real, x) if rule in (_cast, _reshape) else None
