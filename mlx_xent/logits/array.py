"""`Logits`: a head's unevaluated output, which remembers how it is made.

Its operators and methods are added by dispatch.py, from the table of ops.py.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..accounting.observer import observe
from ..compat.arithmetic import is_float
from ..compat.arrays import ArraySubclass, overwrite, plain_array
from ..compat.graph_state import is_evaluated
from ..heads import layers
from ..heads.head import Head
from ..loop.head_call import HeadCall, Projection
from ..plan.counting import current_counter
from ..plan.recording import Reduced
from . import storage
from .map_rows import values_by_chunks, with_joint_gradient
from .recipe import Recipe
from .reduced import refresh_reduced
from .settings import Precompute, Settings
from .shard_guard import ShardedLogits, refuse_shard, unguarded

_OPTIONS = ("scale", "softcap", *Settings._fields)


class Logits(ArraySubclass):
    """The array `softcap * tanh(scale * (head(hidden) + bias) / softcap)`, and its recipe.

    Like any array it costs nothing until it is evaluated. The functions of `mlx_xent` and its own
    reductions never do that: they follow the recipe, a chunk of rows at a time. Casts, arithmetic,
    indexing and reshaping give another `Logits`. Any other op uses the array, which stores it.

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
            By default that of 512 rows, or 2048 on CUDA, and at least 128 MiB. For a trained
            weight's gradient it is at least as many rows as the hidden size.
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

    # A Logits is in one of four states.
    #
    #               _lease   _final_recipe     as an array, it is
    #   by chunks   alive    None              the head's output, which is not evaluated
    #   taken       alive    of stored logits  the same, but an unknown op has it (storage.py)
    #   stored      none     of stored logits  any array
    #   a shard     none     any               its values, which only a `ShardedLogits` holds
    _lease: "weakref.ref[storage.Lease] | None"
    _final_recipe: Recipe | None
    _settings: Settings
    _attributes_to_forget: tuple[str, ...]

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
        group = _group_of(head, group)
        settings = Settings(group, max_logit_bytes, precompute, sparse_gradient).checked()
        if head is None and settings.group is not None:
            hidden = unguarded(hidden)
        elif is_shard(hidden):
            refuse_shard("a Logits without that group")
        recipe = _recipe_of_arguments(hidden, head, bias, settings)
        scale = arguments.positive("scale", scale)
        self._initialize(recipe.with_scale_and_cap(scale, arguments.softcap(softcap)), None)

    def __new__(cls, hidden: Any = None, head: Any = None, *args: Any, **options: Any) -> Any:
        logits = super().__new__(cls)
        if _group_of(head, options.get("group")) is None:
            return logits
        cls.__init__(logits, hidden, head, *args, **options)  # Python does not, for a guard.
        return ShardedLogits(logits)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # `help` shows its parameters.

    @staticmethod
    def from_recipe(recipe: Recipe, array: mx.array | None = None) -> "Logits":
        """Return the `Logits` of a recipe. Pass its `array` if MLX has built that already."""
        logits = Logits.__new__(Logits)
        logits._initialize(recipe, array)
        return cast(Logits, ShardedLogits(logits)) if is_shard(logits) else logits

    @property
    def recipe(self) -> Recipe:
        """The recipe that a read follows. It is for the functions of this package."""
        return self._final_recipe or self._original_recipe

    @property
    def hidden(self) -> mx.array:
        """The hidden states of its rows, or the logits before their scale and cap if stored."""
        self._check_remembered("hidden")
        recipe = self._original_recipe
        if not recipe.projections:
            return plain_array(recipe.whole_base())
        projection = recipe.projections[0]
        hidden = projection.call.hidden
        if projection.selections:
            hidden = projection.rows_of(hidden)
        n_axes = recipe.n_row_axes
        leading = (recipe.n_rows,) if n_axes is None else recipe.shape[:n_axes]
        return hidden.reshape(*leading, hidden.shape[-1])

    @property
    def head(self) -> mx.array | nn.Module | None:
        """The layer or the weight, or None if the logits are stored."""
        projections = self._original_recipe.projections
        return plain_array(projections[0].call.layer) if projections else None

    scale = property(lambda self: self._original_recipe.scale)
    softcap = property(lambda self: self._original_recipe.softcap)
    group = property(lambda self: self._settings.group)
    max_logit_bytes = property(lambda self: self._settings.max_logit_bytes)
    precompute = property(lambda self: self._settings.precompute)
    sparse_gradient = property(lambda self: self._settings.sparse_gradient)

    def replace(self, **options: Any) -> "Logits":
        """Return the same logits with other keyword options."""
        for name in options.keys() - _OPTIONS:
            arguments.reject(name, "is not an option", "one of " + ", ".join(_OPTIONS))
        self._forget_if_evaluated()
        self._check_remembered(*options)
        scale, softcap, *others = (options.get(name, getattr(self, name)) for name in _OPTIONS)
        scale = arguments.positive("scale", scale)
        old = self._original_recipe
        recipe = old.with_scale_and_cap(scale, arguments.softcap(softcap))
        settings = Settings(*others)
        has_same_values = recipe is old and settings.group is self.group
        recipe = dataclasses.replace(recipe, settings=settings.checked())
        return Logits.from_recipe(recipe, self._values() if has_same_values else None)

    def array(self) -> mx.array:
        """Return the logits, or this rank's shard, as a plain array that any transform takes."""
        self._forget_if_evaluated()
        recipe = self._original_recipe
        for projection in recipe.projections:
            if projection.call.head.observer is not None:
                projection.call.head.observer.note_plain_array(projection.n_rows)
        return plain_array(recipe.whole_array(calls_the_head=True))

    def __iter__(self) -> Iterator[mx.array]:  # type: ignore[override]
        rows = self.__copy__()
        return (rows[i] for i in range(len(rows)))

    def __copy__(self) -> "Logits":
        self._forget_if_evaluated()
        return Logits.from_recipe(self._original_recipe, self._values())

    @property
    def _original_recipe(self) -> Recipe:
        """How it was made, which it knows until it is evaluated, even if it has been taken."""
        lease = None if self._lease is None else self._lease()
        if lease is not None:
            return lease.recipe
        return self._final_recipe or self._forget()

    def _own_lease(self) -> storage.Lease | None:
        """Return its lease, if reads still go by chunks."""
        return None if self._lease is None or self._final_recipe else self._lease()

    def _values(self) -> mx.array:
        """Return a plain array for a known op, which must not look as if it had been taken."""
        lease = self._own_lease()
        return plain_array(self if lease is None else lease.array)

    def _initialize(self, recipe: Recipe, array: mx.array | None) -> None:
        array = _build_array(recipe) if array is None else array
        super().__init__(array)
        self._become(recipe, array)

    def _become(self, recipe: Recipe, array: mx.array) -> None:
        """Stand for `array`, which has this object's shape and dtype, and is made by `recipe`."""
        self._settings = recipe.settings
        self._lease = None
        self._final_recipe = None
        if recipe.projections and recipe.settings.group is None:
            self._attributes_to_forget = ("hidden",)
            if (recipe.scale, recipe.softcap) != (1, None):
                self._attributes_to_forget += ("scale", "softcap")
            self._lease = storage.grant_lease(self, recipe, array, _report_stored)
        else:
            self._final_recipe = recipe
            overwrite(self, array)

    def _refresh(self) -> None:
        """Stop going by chunks if it has been evaluated, or its head's output is stored anyway."""
        self._forget_if_evaluated()
        if self.group is None and any(map(storage.is_stored, self.recipe.projections)):
            self._use_stored_array()

    def _forget_if_evaluated(self) -> None:
        """Inside a derivative a lease outlives evaluation, and NumPy may have written since."""
        if self._lease is not None and is_evaluated(self):
            self._forget()

    def _forget(self) -> Recipe:
        """Let go of the hidden states and the weight."""
        self._lease = None
        return self._use_stored_array()

    def _use_stored_array(self) -> Recipe:
        storage.live_logits.discard(self)
        recipe = Recipe.of_stored(plain_array(self), self._settings)
        self._final_recipe = dataclasses.replace(recipe, forgotten=self._attributes_to_forget)
        return self._final_recipe

    def _renew_lease(self) -> None:
        lease = self._own_lease()
        if lease is not None:
            self._become(lease.recipe, lease.array)

    def _rebuild(self) -> None:
        """Make its array again, from its heads' outputs as they are now."""
        self._refresh()
        lease = self._own_lease()
        if lease is not None:
            recipe = lease.recipe
            del lease  # Building may run a pass, which checks who else holds a lease.
            self._become(recipe, _build_array(recipe))

    def _check_remembered(self, *names: str) -> None:
        for name in names:
            if name in self._original_recipe.forgotten:
                when = "once it is evaluated, or is made from logits that are stored"
                raise ValueError(f"A Logits forgets its {name} {when}: use it before.")


def refresh(*args: Any) -> None:
    """Bring the recipes of these arrays up to date. Call it before using any of them."""
    for x in args:
        if isinstance(x, Logits):
            x._refresh()
        elif isinstance(x, Reduced):
            refresh_reduced(x)


def has_head(x: Any) -> bool:
    """Whether `x` is a `Logits` that a read would project by chunks."""
    return isinstance(x, Logits) and bool(x.recipe.projections)


def is_shard(x: Any) -> bool:
    return isinstance(x, Logits) and x.group is not None


def _group_of(head: Any, given: Any) -> mx.distributed.Group | None:
    return arguments.group(layers.group_of(head) if given is None else given)


def recipe_of(name: str, x: Any) -> Recipe:
    """Return the recipe of an argument that is logits of any kind. `name` is for the error."""
    if isinstance(x, Logits) and is_float(x):
        refresh(x)
        return x.recipe
    return Recipe.of_stored(plain_array(arguments.float_array(name, x)), Settings())


def unsharded_recipe_of(name: str, x: Any) -> Recipe:
    """Return `recipe_of(name, x)`, for a function that needs all the classes on this rank."""
    recipe = recipe_of(name, x)
    if recipe.settings.group is not None:
        arguments.reject(name, "is split over a group", "whole: only cross_entropy takes a group")
    return recipe


def new_call(
    head: Head, hidden: mx.array, layer: Any, will_be_differentiated: bool, owner: Any = None
) -> HeadCall:
    """Return a call of a head. In the report, the module `owner` stands for a bare weight."""
    owner = layer if isinstance(layer, nn.Module) else owner
    head = dataclasses.replace(head, observer=observe(owner, hidden, head.classes, head.dtype))
    call = HeadCall.create(head, hidden, layer, will_be_differentiated)
    watch_gradients(call)
    return call


def watch_gradients(call: HeadCall) -> None:
    """Let the observer find out which matmuls a gradient through the stored logits takes."""
    arrays = call.head.arrays
    with_a_matmul = {name: arrays[name] for name in call.head.gradients_with_a_matmul(arrays)}
    find = current_counter.get().differentiated_among
    call.storage.find_gradients = functools.partial(find, with_a_matmul)


def recipe_of_call(call: HeadCall, settings: Settings, output: mx.array | None = None) -> Recipe:
    """Return the recipe of a head's output. Pass the `output` if the layer has built it already."""
    head = call.head
    projection = Projection(call, call.n_rows)
    recipe = Recipe.of_leaf(
        projection, (*call.hidden.shape[:-1], head.classes), head.dtype, settings
    )
    if output is not None and (output.shape, output.dtype) == (recipe.shape, recipe.dtype):
        call.storage.layer_output = output
        projection.set_whole_output(output)
    return recipe.with_dtypes(head.arrays["x"].dtype)


def _recipe_of_arguments(hidden: Any, head: Any, bias: Any, settings: Settings) -> Recipe:
    hidden = plain_array(arguments.float_array("hidden", hidden))
    if bias is not None and not isinstance(head, mx.array):
        kind = "None" if head is None else "a module, which has its own"
        arguments.reject("bias", "is given", f"None when head is {kind}")
    if head is None:
        return Recipe.of_stored(hidden, settings)
    parts = layers.take_apart(hidden, head, bias)
    call = new_call(parts, hidden, plain_array(head), getattr(head, "training", False))
    return recipe_of_call(call, settings)


def _build_array(recipe: Recipe) -> mx.array:
    """Return the lazy array that an unknown op gets."""
    if recipe.settings.group is not None:
        return recipe.whole_array(calls_the_head=True)
    if recipe.is_narrow:
        return values_by_chunks(recipe)
    return with_joint_gradient(recipe, recipe.whole_array())


def _report_stored(lease: storage.Lease) -> None:
    """Warn that a gradient has come through the array, if that is a large one."""
    recipe = lease.recipe
    if recipe.is_narrow or recipe.n_rows <= recipe.chunk_size().rows:
        return
    for projection in recipe.projections:
        if projection.call.head.observer is not None:
            projection.call.head.observer.warn_of_storing()
