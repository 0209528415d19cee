"""`Logits`: a head's unevaluated output, which remembers how it is made."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, get_args

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.arithmetic import is_float
from ..compat.objects import IN_PLACE, Subclass, handle, is_evaluated, overwrite, until_evaluated
from ..heads import modules
from ..loop.read import Projection, Source, Watcher
from . import indexing, ops
from .reading import by_chunks, fits_a_chunk, with_joint_gradient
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

    _recipe: "Recipe | weakref.ref[Recipe]"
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
        recipe = _first_recipe(hidden, head, bias, settings, handle(head))
        self._become(recipe.capped(arguments.positive("scale", scale), arguments.softcap(softcap)))

    @staticmethod
    def of_call(layer: nn.Module, snapshot: nn.Module, hidden: mx.array, **given: Any) -> "Logits":
        """For a call of `layer`, which was then as `snapshot` is."""
        settings = Settings(arguments.group(modules.own_group(snapshot)), **given)
        return made(_first_recipe(hidden, snapshot, None, settings, layer))

    @property
    def recipe(self) -> Recipe:
        """For the functions of this package."""
        recipe = self._recipe() if isinstance(self._recipe, weakref.ref) else self._recipe
        return recipe or self._forget()

    @property
    def hidden(self) -> mx.array:
        """The hidden states of its rows, or the logits before their scale and cap if stored."""
        self._check_known("hidden")
        if not (recipe := self.recipe).projections:
            return handle(recipe.stored_base)
        hidden, n_leading = recipe.projections[0].source.hidden, recipe.n_leading
        leading = (recipe.n_rows,) if n_leading is None else recipe.shape[:n_leading]
        if recipe.projections[0].picks:
            hidden = recipe.projections[0].rows_of(hidden)
        return hidden.reshape(*leading, hidden.shape[-1])

    @property
    def head(self) -> mx.array | nn.Module | None:
        """None if the logits are stored."""
        return next((handle(p.source.layer) for p in self.recipe.projections), None)

    scale = property(lambda self: self.recipe.scale)
    softcap = property(lambda self: self.recipe.softcap)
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
        recipe = self.recipe.capped(arguments.positive("scale", scale), arguments.softcap(softcap))
        is_same = recipe is self.recipe and settings[0] is self.group
        recipe = recipe.with_settings(**checked(*settings)._asdict())
        return made(recipe, handle(self) if is_same else None)

    def array(self) -> mx.array:
        """The logits as a plain array, which any transform takes."""
        notice_evaluation(self)
        return handle(self.recipe.values())

    def __setitem__(self, index: Any, value: Any) -> None:
        notice_evaluation(self)
        recipe = self.recipe
        super().__setitem__(index, value)
        self._edited(indexing.put(recipe, index, value))

    def __iter__(self) -> Iterator[mx.array]:  # type: ignore[override]
        rows = self.__copy__()
        return (rows[i] for i in range(len(rows)))

    def __copy__(self) -> "Logits":
        notice_evaluation(self)
        return made(self.recipe, handle(self))

    def _become(self, recipe: Recipe, real: mx.array | None = None) -> None:
        """Be `real`, or the array that `recipe` makes."""
        if real is None:
            real = by_chunks(recipe) if _is_narrow(recipe) else _joinable(recipe, recipe.values())
        super().__init__(real)
        self._keep(recipe)

    def _adopt(self, other: Any) -> None:
        """After an edit in place, which gave the values of `other`."""
        if is_known := is_like(other, self):
            overwrite(self, other)
        self._edited(other.recipe if is_known else None)

    def _edited(self, recipe: Recipe | None) -> None:
        recipe = recipe if recipe and _can_keep(recipe) else None
        self._keep(recipe or Recipe.stored(handle(self), self._settings))

    def _keep(self, recipe: Recipe) -> None:
        """Until it is evaluated: after that, it must not keep the hidden states and the weight."""
        self._recipe, self._settings = recipe, recipe.settings
        if recipe.projections:
            note_recipe(recipe)
            is_capped = (recipe.scale, recipe.softcap) != (1, None)
            self._forgets = ("hidden", "scale", "softcap") if is_capped else ("hidden",)
            real, self._recipe = until_evaluated(handle(self), recipe, _tell_stored)
            overwrite(self, real)

    def _forget(self) -> Recipe:
        """Once it has been evaluated."""
        recipe = Recipe.stored(handle(self), self._settings)
        recipe = self._recipe = dataclasses.replace(recipe, forgotten=self._forgets)
        return recipe

    def _check_known(self, *names: str) -> None:
        if gone := [name for name in names if name in self.recipe.forgotten]:
            raise ValueError(f"A Logits forgets its {gone[0]} once it is evaluated: use it before.")


def apply(name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`op(*args, **options)`, where that is the known op `name` and an argument has a recipe."""
    notice_evaluation(*args)
    real = op(*map(handle, args), **options)  # with MLX's own errors, shape and dtype
    found = None if scope.get().is_plain else ops.follow(name, op, real, args, options)
    if not isinstance(found, Recipe):
        return real if found is None else found
    if not _can_keep(found):
        return made(Recipe.stored(real, found.settings), real) if is_float(real) else real
    if found.projections and any(map(reading, args)):
        return made(found)  # if it is stored, the reduced array's own run is not needed
    before = args[0].recipe.projections if name == "__getitem__" else None
    if before and (found.projections != before or _is_narrow(found)):
        return made(found)  # a part of the old array would compute all of it
    is_widened = any(is_float(x) and x.itemsize <= 2 for x in args)
    return made(found, _joinable(found, real) if is_widened else real)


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
    return made(recipe, y) if (recipe.shape, recipe.dtype) == (y.shape, y.dtype) else y


def has_head(x: Any) -> bool:
    return isinstance(x, Logits) and bool(x.recipe.projections)


def notice_evaluation(*args: Any) -> None:
    """Inside a derivative a recipe outlives that, and would miss what NumPy has written since."""
    for x in args:
        if has_head(x) and is_evaluated(x):
            x._forget()
        elif reading(x) and is_evaluated(x):
            x._adopt(None)


def is_like(x: Any, real: mx.array) -> bool:
    """Whether `x` is a `Logits` that can take the place of `real`."""
    return isinstance(x, Logits) and (x.shape, x.dtype) == (real.shape, real.dtype)


def as_recipe(name: str, x: Any) -> Recipe:
    if isinstance(x, Logits) and is_float(x):
        notice_evaluation(x)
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


def _tell_stored(recipe: Recipe) -> None:
    """A gradient has come through the real array."""
    if not _is_narrow(recipe) and not fits_a_chunk(recipe):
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


def _is_narrow(recipe: Recipe) -> bool:
    """Whether it has at most half of its head's classes."""
    return any(0 < 2 * recipe.width <= p.source.head.classes for p in recipe.projections)


def _joinable(recipe: Recipe, real: mx.array) -> mx.array:
    """If it has been widened, an unknown op's gradient must not be rounded on its own."""
    is_wider = recipe.projections and recipe.is_half and real.itemsize > 2
    return with_joint_gradient(recipe, real) if is_wider and real.size else real


def _method(name: str) -> Callable[..., Any]:
    op = getattr(mx.array, name)
    return lambda *args, **options: apply(name, op, *args, **options)


def _in_place(name: str, pure: str) -> Callable[..., Any]:
    def method(self: Logits | Reduced, other: Any) -> Any:
        result: Any = getattr(self, pure)(other) if pure in ops.RULES else None
        if getattr(mx.array, name)(self, other) is NotImplemented:
            return NotImplemented
        self._adopt(result)
        return self

    return method


METHODS = [name for name in ops.RULES if name in vars(mx.array)]
for _cls in Logits, Reduced:
    for _name in METHODS:
        setattr(_cls, _name, _method(_name))
    for _name, _pure in IN_PLACE.items():
        setattr(_cls, _name, _in_place(_name, _pure))
