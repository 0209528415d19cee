"""`enable` and `disable`, and the guess as to which layers of the process are heads."""

import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..accounting import ledger
from ..accounting.places import current_stack
from ..accounting.usage import Omission, stats_of
from ..heads import layers
from ..logits.array import Logits, new_call, recipe_of_call
from ..logits.scope import current_scope
from ..logits.settings import Settings
from ..loop.chunking import default_chunk_bytes
from . import layer_hooks, transform_hooks
from .table import ENABLE, HEAD_SEARCH, set_hooks

# A head may be padded, or an embedding have more tokens, by one part in this many.
_WIDTH_TOLERANCE = 32
# Before any embedding has been called, a head has this many times more outputs than inputs.
_MIN_WIDENING = 8
# Logits that fit in one chunk are worth planning from this size on.
_MIN_ROWS = 32
_MIN_BYTES = 256 << 10
# After this many calls in a row with a single token, a thread is taken to be generating.
_CALLS_UNTIL_GENERATING = 8


def enable(
    *,
    max_logit_bytes: int | None = None,
    sparse_gradient: float | None = None,
    classes: int | Iterable[int] | None = None,
) -> None:
    """From now on, a model's head gives a `Logits`, and MLX's functions follow its recipe.

    So a loss that is written with them stores no logits. Results stay MLX's, except for rounding:
    in its losses a target of -100 wraps, and one outside the classes gives some finite loss.

    Args:
        max_logit_bytes: As in `Logits`. A head with very few logits is left alone.
        sparse_gradient: As in `Logits`.
        classes: The width of a head that would not be found otherwise, or several widths. For each
            of these options, None in a second call keeps what the first one gave.

    Example:
        >>> mlx_xent.enable()
        >>> loss = nn.losses.cross_entropy(model(inputs), targets).mean()
    """
    settings = Settings(max_logit_bytes=max_logit_bytes, sparse_gradient=sparse_gradient).checked()
    named_widths = None if classes is None else arguments.widths("classes", classes)
    finder = layer_hooks.process_finder or ProcessFinder()
    if named_widths is not None:
        finder.name_widths(named_widths)
    finder.settings = finder.settings._replace(**settings.given())
    layer_hooks.process_finder = finder
    ledger.is_on = True
    set_hooks(ENABLE, is_needed=True)
    finder.note_activity(is_single_token=False)


def disable() -> None:
    """Put back every name that `enable` has replaced. What was made meanwhile stays valid."""
    layer_hooks.process_finder = None
    ledger.is_on = False
    set_hooks(HEAD_SEARCH, is_needed=False)
    set_hooks(ENABLE, is_needed=False)
    transform_hooks.recompiled.clear()


class ProcessFinder:
    """The finder of `enable()`. It takes for a head what is about as wide as an embedding is long.

    A wrong guess costs time, and never changes a result.
    """

    def __init__(self) -> None:
        self.settings = Settings()
        self.widths: Container[int] = range(sys.maxsize)
        self._named_widths: set[int] = set()
        self._vocabulary_sizes: set[int] = set()
        self._last_embedding: Callable[[], Any] = lambda: None
        self._single_token_calls: dict[int, int] = {}  # in a row, by thread
        # This is whether layers are hooked, and how many modules had been imported by then.
        self._hook_state: tuple[bool, int] | None = None

    def name_widths(self, widths: set[int]) -> None:
        self._named_widths = widths
        self._update_widths()

    def on_embedding(self, embedding: nn.Module, ids: Any) -> None:
        self._last_embedding = weakref.ref(embedding)
        size = layers.output_width(embedding)
        if size not in self._vocabulary_sizes:
            # Other threads may be looking at these sets, so they are replaced and not edited.
            self._vocabulary_sizes = self._vocabulary_sizes | {size}
            self._update_widths()
        has_one_position = getattr(ids, "shape", (0,))[-1:] in ((), (1,))
        self.note_activity(has_one_position and not current_scope.get().is_in_derivative)

    def note_activity(self, is_single_token: bool) -> None:
        """Take the hooks off the layers while every thread is generating, and else put them on.

        No head's output is large then, and the hooks would slow down every token.
        """
        calls = self._single_token_calls
        thread = threading.get_ident()
        calls[thread] = calls.get(thread, 0) + 1 if is_single_token else 0
        needs_hooks = min(calls.values()) < _CALLS_UNTIL_GENERATING
        state = (needs_hooks, len(sys.modules))  # A new module may have new kinds of adapter.
        if state != self._hook_state:
            self._hook_state = None  # It is unknown, should Ctrl-C come now.
            set_hooks(HEAD_SEARCH, is_needed=needs_hooks and layer_hooks.process_finder is self)
            self._hook_state = state

    def on_layer(self, output: mx.array, hidden: mx.array, layer: Any, snapshot: Any) -> mx.array:
        is_tied = layers.method_name(layer) == "as_linear"
        if not self._is_head(output, hidden, is_tied) or not layers.has_all_classes(layer):
            return output
        return self._as_logits(output, hidden, snapshot, layer, owner=layer)

    def on_matmul(self, output: mx.array, hidden: mx.array, matrix: mx.array) -> mx.array:
        if not self._is_head(output, hidden, is_tied=False):
            return output
        return self._as_logits(output, hidden, matrix.T, matrix.T, owner=self._last_embedding())

    def _update_widths(self) -> None:
        near = {width for n in self._vocabulary_sizes for width in _widths_near(n)}
        self.widths = near | self._named_widths if near else range(sys.maxsize)

    def _is_head(self, output: mx.array, hidden: mx.array, is_tied: bool) -> bool:
        """The output has one of our `widths`."""
        classes, hidden_size = output.shape[-1], hidden.shape[-1]
        if classes in self._named_widths:
            return True
        if self._vocabulary_sizes or is_tied:
            return classes > hidden_size
        return classes >= _MIN_WIDENING * hidden_size

    def _as_logits(
        self, output: mx.array, hidden: mx.array, snapshot: Any, layer: Any, owner: Any
    ) -> mx.array:
        """Return the output as a `Logits`, if going by chunks would save anything.

        `layer` is a module or a weight. `owner` is the module that stands for it in the report and
        in the model: the layer itself, the last embedding, or None.
        """
        is_too_small = self._is_too_small(output)
        if is_too_small or current_scope.get().is_plain:
            why = Omission.SMALL if is_too_small else Omission.PLAIN
            stats = stats_of(owner, hidden.shape[-1], output.shape[-1])
            stats.note_omitted(why, output.nbytes, current_stack())
            return output

        head = layers.take_apart(hidden, snapshot, None)
        if not isinstance(layer, nn.Module):  # Nothing says whether a bare weight is frozen.
            head = dataclasses.replace(head, trainable=())
        call = new_call(head, hidden, layer, _will_be_differentiated(owner), owner)
        recipe = recipe_of_call(call, self.settings, output)
        if (recipe.shape, recipe.dtype) != (output.shape, output.dtype):
            return output
        return Logits.from_recipe(recipe)

    def _is_too_small(self, output: mx.array) -> bool:
        """Whether it fits in a chunk, and leaving out its masked rows would not pay either."""
        row_bytes = output.shape[-1] * output.itemsize
        chunk_bytes = self.settings.max_logit_bytes or default_chunk_bytes(row_bytes)
        fits_in_a_chunk = output.nbytes <= max(chunk_bytes, row_bytes)
        is_small = output.nbytes < max(_MIN_ROWS * row_bytes, _MIN_BYTES)
        is_one_position = output.ndim > 2 and output.shape[-2] == 1  # as when a batch generates
        return fits_in_a_chunk and (is_small or is_one_position)


def _widths_near(vocabulary_size: int) -> range:
    slack = vocabulary_size // _WIDTH_TOLERANCE
    return range(vocabulary_size - slack, vocabulary_size + slack + 1)


def _will_be_differentiated(layer: nn.Module | None) -> bool:
    """Guess whether a gradient will come back to this call, so that precomputing it pays."""
    scope = current_scope.get()
    if scope.updated_modules is None or scope.will_repeat:
        return False
    if layer is None:
        return True
    if not scope.updated_modules:
        return layer.training
    # A reference model is called inside the derivative too, but it is not updated.
    return _is_inside(layer, scope.updated_modules)


def _is_inside(layer: nn.Module, models: list[nn.Module]) -> bool:
    """Search the models level by level, since a head is near the top."""
    level: dict[int, Any] = {id(model): model for model in models}
    seen: set[int] = set()
    while level:
        if id(layer) in level:
            return True
        seen.update(level)
        children = [
            child
            for parent in level.values()
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        level = {id(x): x for x in children if isinstance(x, dict | list) and id(x) not in seen}
    return False
