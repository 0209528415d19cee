"""`Logits`: a head's unevaluated output, which remembers how it is made."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, get_args

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.arithmetic import is_float
from ..compat.objects import IN_PLACE, Subclass, handle, is_evaluated, overwrite
from ..heads import modules
from ..loop.read import Projection, Source, Watcher
from . import indexing, ops, storage
from .reading import agree_with_chunks, by_chunks, fits_a_chunk, with_joint_gradient
from .recipe import MAX_STEPS, Precompute, Recipe, Settings, Step
from .reduced import Reduced, reading
from .scope import note_recipe, scope

_OPTIONS = ("scale", "softcap", *Settings._fields)


class Logits(Subclass):
    """The array `softcap * tanh(scale * (head(hidden) + bias) / softcap)`, and its recipe.

    Like any array it costs nothing until it is evaluated. The functions of `mlx_xent` and its own
    reductions never do that: they follow the recipe, a chunk of rows at a time. Casts, arithmetic,
    indexing and reshaping give another `Logits`. Any other op reads the array, which stores it.

    Args:
        hidden: Shaped `(..., hidden size)`, or the stored logits if `head` is None.
        head: An array shaped `(classes, hidden size)`, or a module that stands for
            `head(hidden)` or `head.as_linear(hidden)`: a `Linear`, `AllToShardedLinear` or
            `Embedding`, quantized or not, or mlx-lm's or mlx-vlm's LoRA or DoRA of one.
        bias: One per class, if `head` is an array.
        scale: Positive.
        softcap: Positive, or None for no cap.
        group: The ranks over which the classes are split. Each passes its shard of the
            head and the same `hidden`, whose gradient is summed over them. By default, an
            `AllToShardedLinear`'s own group.
        max_logit_bytes: The size of one chunk of logits, which holds at least one row.
            By default that of 512 rows, or 2048 on CUDA, and at least 128 MiB.
        precompute: Which gradients the forward pass takes while a chunk is at hand: "none",
            "hidden" or "all". It changes cost, and no exact result. By default "none" for an array
            or after `.eval()`, else "hidden" and those of the head's trainable parameters.
        sparse_gradient: A share of the classes, such as 1/8, or None for the exact gradient. A
            loss of class indices then takes only those exactly into the gradient of `hidden`,
            which saves most of a matmul. It is for a model that has been trained already.

    Example:
        >>> logits = Logits(hidden, model.lm_head)
        >>> loss = cross_entropy(logits[:, :-1] / temperature, tokens[:, 1:])
    """

    _lease: "weakref.ref[storage.Lease] | None"  # if it is made from a head
    _stored: Recipe | None  # if it is not, or once reads have to use its array
    _shard: mx.array | None  # its values, if it has a group
    _settings: Settings
    _forgets: tuple[str, ...]

    def __init__(
        self,
        hidden: mx.array,
        head: mx.array | nn.Module | None,
        bias: mx.array | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        group: mx.distributed.Group | None = None,
        max_logit_bytes: int | None = None,
        precompute: Precompute | None = None,
        sparse_gradient: float | None = None,
    ) -> None:
        group = modules.own_group(head) if group is None else group
        settings = checked(group, max_logit_bytes, precompute, sparse_gradient)
        hidden = _shard_values(hidden) if head is None and settings.group else hidden
        recipe = _first_recipe(hidden, head, bias, settings, handle(head))
        self._become(recipe.capped(arguments.positive("scale", scale), arguments.softcap(softcap)))

    @staticmethod
    def of_call(
        y: mx.array, layer: nn.Module, snapshot: nn.Module, hidden: mx.array, **given: Any
    ) -> "Logits":
        """For a call of `layer`, which was then as `snapshot` is, and gave `y`."""
        settings = Settings(arguments.group(modules.own_group(snapshot)), **given)
        recipe = _first_recipe(hidden, snapshot, None, settings, layer)
        if (recipe.shape, recipe.dtype) == (y.shape, y.dtype):
            recipe.projections[0].set_output(y)
        return made(recipe)

    @property
    def recipe(self) -> Recipe:
        """How the functions of this package are to read it."""
        return self._stored or self._origin

    @property
    def hidden(self) -> mx.array:
        """The hidden states of its rows, or the logits before their scale and cap if stored."""
        self._check_known("hidden")
        if not (recipe := self._origin).projections:
            return handle(recipe.stored_base)
        hidden, n_leading = recipe.projections[0].source.hidden, recipe.n_leading
        leading = (recipe.n_rows,) if n_leading is None else recipe.shape[:n_leading]
        if recipe.projections[0].picks:
            hidden = recipe.projections[0].rows_of(hidden)
        return hidden.reshape(*leading, hidden.shape[-1])

    @property
    def head(self) -> mx.array | nn.Module | None:
        """None if the logits are stored."""
        return next((handle(p.source.layer) for p in self._origin.projections), None)

    scale = property(lambda self: self._origin.scale)
    softcap = property(lambda self: self._origin.softcap)
    group = property(lambda self: self._settings.group)
    max_logit_bytes = property(lambda self: self._settings.max_logit_bytes)
    precompute = property(lambda self: self._settings.precompute)
    sparse_gradient = property(lambda self: self._settings.sparse_gradient)

    def replace(self, **options: Any) -> "Logits":
        """The same, with other keyword options."""
        for name in options.keys() - _OPTIONS:
            arguments.reject(name, "is not an option", "one of " + ", ".join(_OPTIONS))
        notice_evaluation(self)
        self._check_known(*options)
        scale, softcap, *settings = (options.get(k, getattr(self, k)) for k in _OPTIONS)
        old = self._origin
        recipe = old.capped(arguments.positive("scale", scale), arguments.softcap(softcap))
        is_same = recipe is old and settings[0] is self.group
        recipe = recipe.with_settings(**checked(*settings)._asdict())
        return made(recipe, self._values() if is_same else None)

    def array(self) -> mx.array:
        """The logits, or this rank's shard of them, as a plain array that any transform takes."""
        notice_evaluation(self)
        return handle(self._origin.values(calls_the_head=True))

    def __setitem__(self, index: Any, value: Any) -> None:
        notice_storage(self)
        values = self._values()
        value = _shard_values(value) if self.group is not None else value
        values[index] = value  # with MLX's own errors
        recipe = indexing.put(self.recipe, index, value)
        if recipe is not None and _can_keep(recipe):
            self._keep(recipe, values)
        else:
            self._edit_stored(lambda x: mx.array.__setitem__(x, index, value))

    def __iter__(self) -> Iterator[mx.array]:  # type: ignore[override]
        rows = self.__copy__()
        return (rows[i] for i in range(len(rows)))

    def __copy__(self) -> "Logits":
        notice_evaluation(self)
        return made(self._origin, self._values())

    @property
    def _origin(self) -> Recipe:
        """How it was made, until it is evaluated."""
        if self._lease is not None and (lease := self._lease()) is not None:
            return lease.recipe
        return self._stored or self._forget()

    def _values(self) -> mx.array:
        """A plain array for a known op, which must not look as if an unknown one had taken it."""
        if self._shard is not None:
            return handle(self._shard)
        lease = None if self._lease is None or self._stored else self._lease()
        return handle(self if lease is None else lease.array)

    def _become(self, recipe: Recipe, real: mx.array | None = None) -> None:
        """Be `real`, or the array that `recipe` makes."""
        real = _array_of(recipe) if real is None else real
        super().__init__(real)
        self._keep(recipe, real)

    def _adopt(self, other: "Logits") -> None:
        """After an edit in place, which gave the values of `other`."""
        self._keep(other.recipe, other._values())

    def _edit_stored(self, edit: Callable[[mx.array], Any]) -> None:
        """Make an edit in place that no recipe follows."""
        if self._shard is not None:
            overwrite(self, self._shard)
        edit(self)
        self._keep(Recipe.stored(handle(self), self._settings), handle(self))

    def _keep(self, recipe: Recipe, real: mx.array) -> None:
        self._settings = recipe.settings
        self._lease, self._stored, self._shard = None, None, None
        if recipe.projections:
            note_recipe(recipe)
        if recipe.settings.group is not None:
            # An unknown op would lose the group, and its result would pass for all the classes.
            self._stored, self._shard = recipe, real
            overwrite(self, real * math.nan if is_float(real) else real)
        elif recipe.projections:
            is_capped = (recipe.scale, recipe.softcap) != (1, None)
            self._forgets = ("hidden", "scale", "softcap") if is_capped else ("hidden",)
            self._lease = storage.lease(self, recipe, real, _tell_stored)
        else:
            self._stored = recipe
            overwrite(self, real)

    def _renew_lease(self) -> None:
        lease = None if self._lease is None or self._stored else self._lease()
        if lease is not None:
            self._keep(lease.recipe, lease.array)

    def _rebuild(self) -> None:
        """From its heads' outputs as they are now."""
        notice_storage(self)
        if self._stored is None:
            self._keep(self._origin, _array_of(self._origin))

    def _read_as_stored(self) -> Recipe:
        recipe = Recipe.stored(handle(self), self._settings)
        self._stored = dataclasses.replace(recipe, forgotten=self._forgets)
        return self._stored

    def _forget(self) -> Recipe:
        """Once it has been evaluated, it must not keep the hidden states and the weight."""
        self._lease = None
        return self._read_as_stored()

    def _check_known(self, *names: str) -> None:
        if gone := [name for name in names if name in self._origin.forgotten]:
            when = "once it is evaluated, or is made from logits that are stored"
            raise ValueError(f"A Logits forgets its {gone[0]} {when}: use it before.")


def apply(name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`op(*args, **options)`, where that is the known op `name` and an argument has a recipe."""
    if any(isinstance(x, Reduced) for x in args):  # It may be a threshold from another call's pass.
        for x in filter(has_head, args):
            agree_with_chunks(x.recipe)
    notice_storage(*args)
    is_sharded = any(map(_is_shard, args))
    if is_sharded and not ops.keeps_classes_apart(name):
        _refuse_shard(name)
    values = [x._values() if isinstance(x, Logits) else handle(x) for x in args]
    real = op(*values, **options)  # with MLX's own errors, shape and dtype
    found = None if scope.get().is_plain else ops.follow(name, op, real, args, options)
    if isinstance(found, Recipe) and _can_keep(found):
        result: Any = _of_recipe(name, found, real, args)
    elif found is None or isinstance(found, Recipe):
        if any(map(has_head, args)) and not is_sharded:  # The result has to hold their leases.
            real = op(*map(handle, args), **options)
        result = real
        if found is not None and is_float(real):
            result = made(Recipe.stored(real, found.settings), real)
    else:
        result = found
    parts = result if isinstance(result, list) else [result]
    if is_sharded and result is not NotImplemented and not all(map(_is_shard, parts)):
        _refuse_shard(name)
    return result


def _of_recipe(name: str, recipe: Recipe, real: mx.array, args: tuple[Any, ...]) -> Logits:
    """The result of an op that a rule has followed."""
    if recipe.projections and any(map(reading, args)):
        return made(recipe)  # if it is stored, the reduced array's own run is not needed
    before = args[0].recipe.projections if name == "__getitem__" else None
    if before and (recipe.projections != before or recipe.is_narrow):
        return made(recipe)  # a part of the old array would compute all of it
    is_widened = any(is_float(x) and x.itemsize <= 2 for x in args)
    return made(recipe, _joinable(recipe, real) if is_widened else real)


def _is_shard(x: Any) -> bool:
    return isinstance(x, Logits) and x.group is not None


def _shard_values(x: Any) -> Any:
    """For an argument that goes into another shard."""
    return x._values() if _is_shard(x) else x


def _refuse_shard(name: str) -> NoReturn:
    raise ValueError(
        f"This Logits is split over a group, and {name.strip('_')} would see one rank's classes "
        "alone. Use mlx_xent.cross_entropy for the loss, or .array() for this rank's shard."
    )


def _array_of(recipe: Recipe) -> mx.array:
    if recipe.settings.group is not None:
        return recipe.values(calls_the_head=True)
    return by_chunks(recipe) if recipe.is_narrow else _joinable(recipe, recipe.values())


def of_output(
    y: mx.array,
    hidden: mx.array,
    head: Any,
    layer: Any,
    is_training: bool,
    watcher: Watcher,
    settings: Settings,
) -> mx.array:
    """`y`, which `head` has made of `hidden`, with its recipe. `head` is `layer` as it was."""
    parts = modules.take_apart(hidden, head, None)
    parts = parts if isinstance(head, nn.Module) else dataclasses.replace(parts, trained=())
    source = Source.of(parts, hidden, layer, is_training, watcher)
    recipe = _of_source(source, settings)
    if (recipe.shape, recipe.dtype) != (y.shape, y.dtype):
        return y
    recipe.projections[0].set_output(y)
    return made(recipe, y)


def has_head(x: Any) -> bool:
    return isinstance(x, Logits) and bool(x.recipe.projections)


def notice_evaluation(*args: Any) -> None:
    """Inside a derivative a recipe outlives that, and would miss what NumPy has written since."""
    for x in args:
        if isinstance(x, Logits) and x._lease is not None and is_evaluated(x):
            x._forget()
        elif reading(x) and is_evaluated(x):
            x._adopt(None)


def notice_storage(*args: Any) -> None:
    """Let those of `args` whose head's output is stored anyway take their values from it."""
    notice_evaluation(*args)
    for x in args:
        if has_head(x) and any(map(storage.is_stored, x.recipe.projections)):
            x._read_as_stored()
        elif (found := reading(x)) and all(map(storage.is_stored, found.recipe.projections)):
            overwrite(x, _joinable(found.recipe, found.recipe.values()).reshape(x.shape))
            x._adopt(None)


def is_like(x: Any, real: mx.array) -> bool:
    """Whether `x` is a `Logits` that can take the place of `real`."""
    return isinstance(x, Logits) and (x.shape, x.dtype) == (real.shape, real.dtype)


def as_recipe(name: str, x: Any) -> Recipe:
    if isinstance(x, Logits) and is_float(x):
        notice_storage(x)
        return x.recipe
    return Recipe.stored(handle(arguments.float_array(name, x)), Settings())


def whole_recipe(name: str, x: Any) -> Recipe:
    """That of an argument whose classes are all on this rank."""
    if (recipe := as_recipe(name, x)).settings.group is not None:
        arguments.reject(name, "is split over a group", "whole: only cross_entropy takes a group")
    return recipe


def made(recipe: Recipe, real: mx.array | None = None) -> Logits:
    logits = Logits.__new__(Logits)
    logits._become(recipe, real)
    return logits


def _first_recipe(hidden: Any, head: Any, bias: Any, settings: Settings, layer: Any) -> Recipe:
    hidden = handle(arguments.float_array("hidden", hidden))
    if bias is not None and not isinstance(head, mx.array):
        why = "None" if head is None else "a module, which has its own"
        arguments.reject("bias", "is given", f"None when head is {why}")
    if head is None:
        return Recipe.stored(hidden, settings)
    parts, is_training = modules.take_apart(hidden, head, bias), getattr(head, "training", False)
    return _of_source(Source.of(parts, hidden, layer, is_training), settings)


def _of_source(source: Source, settings: Settings) -> Recipe:
    head, leading = source.head, source.hidden.shape[:-1]
    leaf = Projection(source, math.prod(leading))
    recipe = Recipe.of(leaf, (*leading, head.classes), head.dtype, settings)
    return recipe.using(head.arrays["x"].dtype)


def _tell_stored(lease: storage.Lease) -> None:
    """A gradient has come through the real array."""
    recipe = lease.recipe
    if not recipe.is_narrow and not fits_a_chunk(recipe):
        for watcher in filter(None, (p.source.watcher for p in recipe.projections)):
            watcher.was_stored()


def checked(group: Any, max_logit_bytes: Any, precompute: Any, sparse: Any) -> Settings:
    if max_logit_bytes is not None:
        max_logit_bytes = arguments.integer("max_logit_bytes", max_logit_bytes, 1)
    if precompute is not None:
        arguments.choice("precompute", precompute, get_args(Precompute))
    sparse = arguments.sparse_gradient(sparse)
    return Settings(arguments.group(group), max_logit_bytes, precompute, sparse)


def _can_keep(recipe: Recipe) -> bool:
    """Of stored logits, only a scale and a cap are worth knowing."""
    is_short = not isinstance(recipe.node, Step) or recipe.node.depth <= MAX_STEPS
    return is_short and (bool(recipe.projections) or not isinstance(recipe.base, Step))


def _joinable(recipe: Recipe, real: mx.array) -> mx.array:
    """If it has been widened, an unknown op's gradient must not be rounded on its own."""
    is_wider = recipe.projections and recipe.is_half and real.itemsize > 2
    return with_joint_gradient(recipe, real) if is_wider and real.size else real


def _method(name: str) -> Callable[..., Any]:
    op = getattr(mx.array, name)
    return lambda *args, **options: apply(name, op, *args, **options)


def _in_place(name: str, pure: str) -> Callable[..., Any]:
    edit = getattr(mx.array, name)

    def method(self: Logits | Reduced, other: Any) -> Any:
        notice_storage(self, other)
        edited = edit(self._values() if isinstance(self, Logits) else handle(self), other)
        if edited is NotImplemented:
            return NotImplemented
        is_same_kind = (edited.shape, edited.dtype) == (self.shape, self.dtype)
        del edited  # It may hold a lease of `other`.
        result: Any = getattr(self, pure)(other) if pure in ops.RULES else None
        if isinstance(self, Reduced):
            edit(self, other)
            self._adopt(result)
        elif is_same_kind and is_like(result, self):
            self._adopt(result)
        else:
            other = _shard_values(other) if self.group is not None else other
            self._edit_stored(lambda x: edit(x, other))
        return self

    return method


METHODS = [name for name in ops.RULES if name in vars(mx.array)]
for _cls in Logits, Reduced:
    for _name in METHODS:
        setattr(_cls, _name, _method(_name))
    for _name, _pure in IN_PLACE.items():
        setattr(_cls, _name, _in_place(_name, _pure))
