"""Runs a known op on a `Logits` or a `Reduced` array, whether by a method or by a hooked function.

MLX's own op always runs first, so errors, shapes and dtypes are MLX's. It only builds a lazy array.
Then the op's rule in ops.py may give that array a recipe, or replace it by a read.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import is_float
from ..compat.arrays import IN_PLACE_OPERATORS, plain_array
from ..plan.nodes import Kind
from ..plan.recording import Reduced, values_of
from ..steps import MAX_STEPS, Step
from . import indexing, ops, storage
from .array import Logits, has_head, is_shard, refresh
from .fallback import before_storing
from .map_rows import with_joint_gradient
from .recipe import Recipe
from .recorded_ops import KINDS, ONLY_RECORDED, recorded
from .reduced import provenance_of
from .scope import current_scope
from .shard_guard import ShardedLogits, refuse_shard, unguarded

# These are the known ops that are methods or operators of an array.
METHOD_NAMES = [name for name in ops.RULES if name in vars(mx.array)]
# These evaluate an array. `Reduced` has MLX's own as its attributes, so that they can be hooked.
CONVERSIONS = ("item", "tolist", "__float__", "__int__", "__bool__", "__repr__", "__format__")
_AT_METHODS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
# The report names these ops as their users have written them.
_SPELLINGS = {"concatenated": "concatenate", "updated_at": "array.at"}
_OTHER_METHODS = [
    name
    for name, member in vars(mx.array).items()
    if callable(member) and name not in ops.RULES and (name[0] != "_" or name == "__repr__")
]


def apply_op(name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Return `op(*args, **options)`, where `op` is MLX's op of that name in `ops.RULES`."""
    args = tuple(map(unguarded, args))
    has_logits = any(isinstance(x, Logits) for x in args)
    if not has_logits and name not in KINDS:  # It takes the `Reduced` arrays, as any unknown op.
        refresh(*args)
        return op(*map(plain_array, args), **options)
    if any(isinstance(x, Reduced) for x in args):  # It may be a threshold from another call's pass.
        for x in filter(has_head, args):
            storage.agree_with_chunks(x.recipe)
    refresh(*args)
    is_sharded = any(map(is_shard, args))
    if is_sharded and ops.is_along_classes(name):
        refuse_shard(name)

    real = op(*map(_plain_values, args), **options)
    followed = None if current_scope.get().is_plain else ops.follow(name, op, real, args, options)
    result: Any = followed
    if isinstance(followed, Recipe) and _is_worth_keeping(followed):
        result = Logits.from_recipe(followed, _array_for(followed, name, real, args))
    elif followed is None or isinstance(followed, Recipe):
        result = real
        if any(map(has_head, args)) and not is_sharded:
            del real, result  # They hold the passes of any `Reduced` argument.
            _before_storing(name, args)
            # This stores the logits, which storage.py sees only if the result holds their leases.
            result = op(*map(plain_array, args), **options)
        if followed is not None and is_float(result):
            result = Logits.from_recipe(Recipe.of_stored(result, followed.settings), result)

    parts = result if isinstance(result, list) else [result]
    if is_sharded and result is not NotImplemented and not all(map(is_shard, parts)):
        refuse_shard(name.strip("_"))
    if has_logits:
        return result
    return recorded(name, op, result, args, options)


def apply_recorded_op(name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Return `op(*args, **options)`, for an op that only a `Reduced` array knows."""
    first, *others = args
    if KINDS.get(name) is Kind.JOIN:
        refresh(*first)
        real = op([values_of(x) for x in first], *others, **options)
    else:
        refresh(*args)
        real = op(*map(values_of, args), **options)
    return recorded(name, op, real, args, options)


def add_methods() -> None:
    """Give both classes every known method, and the edits in place."""
    for cls in Logits, Reduced:
        for name in METHOD_NAMES:
            setattr(cls, name, _method(name))
        for name, pure_name in IN_PLACE_OPERATORS.items():
            setattr(cls, name, _in_place_operator(name, pure_name))
    for name in filter(vars(mx.array).__contains__, ONLY_RECORDED):
        setattr(Reduced, name, _method(name, apply_recorded_op))
    for name in CONVERSIONS:
        setattr(Reduced, name, getattr(mx.array, name))
    for name in _OTHER_METHODS:
        setattr(Logits, name, _storing_method(name, getattr(mx.array, name)))
    transposed = _storing_method("T", vars(mx.array)["T"].__get__)
    Logits.T = property(transposed)  # type: ignore[assignment, method-assign]
    Logits.at = property(_At)  # type: ignore[assignment, method-assign]
    # MLX has no reflected `&` and `|`. Python prefers a subclass's to the left operand's own.
    for name in "and", "or":
        setattr(Reduced, f"__r{name}__", _method(f"__{name}__"))
    Reduced.T = property(lambda self: self.transpose())  # type: ignore[assignment, method-assign]
    Reduced.__iter__ = _iterate  # type: ignore[assignment, method-assign]
    Logits.__setitem__ = _assign_to_logits  # type: ignore[assignment, method-assign]
    Reduced.__setitem__ = _assign_to_reduced  # type: ignore[assignment, method-assign]
    operators = [name for name in METHOD_NAMES if name.startswith("__")]
    for name in *operators, *IN_PLACE_OPERATORS, "__setitem__", "__len__", "__iter__", "__copy__":
        ShardedLogits.pass_on(name)


class _At:
    """What `logits.at` gives. It hands `at[index].add(value)` and its like to `apply_op`."""

    def __init__(self, logits: Logits, items: tuple[Any, ...] | None = None) -> None:
        self._logits = copy.copy(logits)  # As in MLX, later edits of the array do not reach it.
        self._items = items

    def __getitem__(self, index: Any) -> "_At":
        return _At(self._logits, index if isinstance(index, tuple) else (index,))

    def __getattr__(self, how: str) -> Any:
        if self._items is None or how not in _AT_METHODS:
            return getattr(plain_array(self._logits).at, how)
        op, items = indexing.updated_at, self._items
        return lambda value: apply_op(op.__name__, op, self._logits, how, value, *items)


def _plain_values(x: Any) -> Any:
    return x._values() if isinstance(x, Logits) else values_of(x)


def _is_worth_keeping(recipe: Recipe) -> bool:
    """Of stored logits, only a scale and a cap are worth knowing, since kernels apply those."""
    saves_something = bool(recipe.projections) or not isinstance(recipe.base, Step)
    return saves_something and recipe.node.depth <= MAX_STEPS


def _array_for(recipe: Recipe, name: str, real: mx.array, args: tuple[Any, ...]) -> mx.array | None:
    """Return the array for an op's result, or None if it is better built from the recipe."""
    if recipe.projections and any(map(provenance_of, args)):
        return None  # If it is stored, the read behind the reduced argument is then not needed.
    if name == "__getitem__" and has_head(args[0]):
        has_other_rows = recipe.projections != args[0].recipe.projections
        if has_other_rows or recipe.is_narrow:
            return None  # A part of the old array would compute all of it.
    may_have_widened = any(is_float(x) and x.itemsize <= 2 for x in args)
    return with_joint_gradient(recipe, real) if may_have_widened else real


def _method(name: str, apply: Callable[..., Any] = apply_op) -> Callable[..., Any]:
    op = getattr(mx.array, name)

    def method(*args: Any, **options: Any) -> Any:
        return apply(name, op, *args, **options)

    return method


def _storing_method(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Logits, *args: Any, **options: Any) -> Any:
        if is_shard(self):
            refuse_shard(name)
        before_storing(f"array.{name}", self)
        return op(self, *args, **options)

    return method


def _before_storing(name: str, args: Sequence[Any]) -> None:
    """Name a known op that has not been followed this time, as its user has written it."""
    if name not in ops.SHAPE_ONLY_OPS:
        spelling = _SPELLINGS.get(name, name)
        for x in filter(has_head, args):
            if KINDS.get(name) in (Kind.COMPARISON, Kind.CAST):
                storage.agree_with_thresholds(x.recipe)
            before_storing(f"array.{name}" if name.startswith("__") else spelling, x)


def _iterate(self: Reduced) -> Iterator[mx.array]:
    rows = self.__copy__()
    return (rows[i] for i in range(len(rows)))


def _in_place_operator(name: str, pure_name: str) -> Callable[..., Any]:
    """Return an operator such as `/=`, which takes over the recipe of the pure one's result."""
    edit = getattr(mx.array, name)

    def operator(self: Logits | Reduced, other: Any) -> Any:
        refresh(self, other)
        edited = edit(_plain_values(self), other)  # This raises MLX's own errors.
        if edited is NotImplemented:
            return NotImplemented
        # MLX lets an edit change the shape or the dtype, which `overwrite` cannot do.
        keeps_its_kind = _is_like(edited, self)
        del edited  # It may hold a lease of `other`.

        result: Any = getattr(self, pure_name)(other) if pure_name in ops.RULES else None
        if isinstance(self, Reduced):
            edit(self, other)
            self._forget()
            if isinstance(result, Reduced) and _is_like(result, self):
                self._take_over(result)
        elif keeps_its_kind and isinstance(result, Logits) and _is_like(result, self):
            self._become(result.recipe, result._values())
        else:
            _edit_as_stored(self, edit, other)
        return self

    return operator


def _is_like(x: mx.array, other: mx.array) -> bool:
    return (x.shape, x.dtype) == (other.shape, other.dtype)


def _assign_to_logits(self: Logits, index: Any, value: Any) -> None:
    refresh(self, value)
    edited = self._values()
    edited[index] = _plain_values(value)  # This raises MLX's own errors.
    recipe = indexing.assign(self.recipe, index, value)
    if recipe is not None and _is_worth_keeping(recipe):
        self._become(recipe, edited)
    else:
        _edit_as_stored(self, mx.array.__setitem__, index, value)


def _assign_to_reduced(self: Reduced, index: Any, value: Any) -> None:
    mx.array.__setitem__(self, index, value)
    self._forget()


def _edit_as_stored(logits: Logits, edit: Callable[..., Any], *args: Any) -> None:
    """Make an edit in place that no recipe follows."""
    _before_storing(edit.__name__, [logits, *args])
    edit(logits, *args)
    edited = plain_array(logits)
    logits._become(Recipe.of_stored(edited, logits.recipe.settings), edited)
