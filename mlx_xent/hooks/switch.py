"""`enable` and `disable`: every head in the process gives a `Logits`."""

import sys
import threading
import weakref
from collections.abc import Callable, Container
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..heads import modules
from ..logits.array import checked, of_output
from ..logits.reading import default_chunk_bytes
from ..logits.recipe import Settings
from ..logits.scope import scope
from . import layers, sightings, transforms
from .table import PROCESS, SEARCH, set_hooks

_SLACK = 32  # a head may be padded, or an embedding have more tokens, by one part in this many
_LONE_RATIO = 8  # without an embedding, a head has this many times more outputs than inputs
_DECODING = 8  # after this many single tokens in a row, a thread is taken to be generating


def enable(*, max_logit_bytes: int | None = None, sparse_gradient: float | None = None) -> None:
    """From now on, a model's head gives a `Logits`, and MLX's functions follow its recipe.

    So a loss that is written with them stores no logits. Results stay MLX's, but for rounding:
    in its losses a target of -100 wraps, and one outside the classes gives some finite loss.

    Args:
        max_logit_bytes: As in `Logits`. A head whose output fits in one chunk is left alone.
        sparse_gradient: As in `Logits`. In a second call, None keeps the first one's options.

    Example:
        >>> mlx_xent.enable()
        >>> loss = nn.losses.cross_entropy(model(inputs), targets).mean()
    """
    heads = layers.of_process or _Heads()
    given = checked(None, max_logit_bytes, None, sparse_gradient).given()
    heads.settings = heads.settings._replace(**given)
    layers.of_process = heads
    set_hooks(PROCESS, wanted=True)
    heads.note_step(is_decoding=False)


def disable() -> None:
    """Put back every name that `enable` has replaced. What was made meanwhile stays valid."""
    layers.of_process = None
    set_hooks(SEARCH, wanted=False)
    set_hooks(PROCESS, wanted=False)
    transforms.twins.clear()


class _Heads:
    """Takes for a head what is about as wide as an embedding is long. A wrong guess costs time."""

    def __init__(self) -> None:
        self.settings = Settings()
        self.widths: Container[int] = range(sys.maxsize)
        self._lengths, self._hooked = set[int](), (False, 0)
        self._single_tokens: dict[int, int] = {}  # in a row, by thread
        self._embedding: Callable[[], Any] = lambda: None  # the last one that was called

    def saw_embedding(self, layer: nn.Module, ids: Any) -> None:
        self._embedding = weakref.ref(layer)
        if (length := modules.width(layer)) not in self._lengths:
            self._lengths = lengths = self._lengths | {length}
            self.widths = {n + i for n in lengths for i in range(-(n // _SLACK), n // _SLACK + 1)}
        is_single = getattr(ids, "shape", (0,))[-1:] in ((), (1,))
        self.note_step(is_decoding=is_single and scope.get().updated is None)

    def note_step(self, is_decoding: bool) -> None:
        """While every thread is generating, no head is large, and layers need no hooks."""
        counts, thread = self._single_tokens, threading.get_ident()
        counts[thread] = counts.get(thread, 0) + 1 if is_decoding else 0
        # A new module may have new kinds of adapter.
        if (state := (min(counts.values()) < _DECODING, len(sys.modules))) != self._hooked:
            self._hooked = False, 0  # unknown, should Ctrl-C come now
            set_hooks(SEARCH, wanted=state[0] and layers.of_process is self)
            self._hooked = state

    def of_layer(self, y: mx.array, hidden: mx.array, layer: Any, snapshot: Any) -> mx.array:
        is_sure = self._lengths or modules.method_name(layer) == "as_linear"
        if not is_sure and y.shape[-1] < _LONE_RATIO * hidden.shape[-1]:
            return y
        return self._found(y, hidden, snapshot, layer, layer) if modules.is_whole(layer) else y

    def of_matmul(self, y: mx.array, hidden: mx.array, matrix: mx.array) -> mx.array:
        if (embedding := self._embedding()) is None:
            return y
        return self._found(y, hidden, matrix.T, matrix.T, embedding)

    def _found(self, y: mx.array, hidden: mx.array, head: Any, layer: Any, owner: Any) -> mx.array:
        """`owner` is the module that stands for the head: itself, or its model's embedding."""
        if y.shape[-1] <= hidden.shape[-1]:
            return y
        head_seen, now = sightings.seen(owner), scope.get()
        chunk = self.settings.max_logit_bytes or default_chunk_bytes(y.shape[-1] * y.itemsize)
        if y.nbytes <= chunk or y.size == y.shape[-1] or now.is_plain:
            return y
        is_training = now.updated is not None and not now.will_repeat
        if is_training:  # a reference model is called inside the derivative too
            is_training = _hold(now.updated, owner) if now.updated else owner.training
        watcher = sightings.Output(head_seen)
        return of_output(y, hidden, head, layer, is_training, watcher, self.settings)


def _hold(models: Any, layer: nn.Module) -> bool:
    """Whether `layer` is in one of them. A head is near the top."""
    level, seen = {id(x): x for x in models}, set[int]()
    while level and id(layer) not in level:
        seen |= level.keys()
        parts = (x for c in level.values() for x in (c.values() if isinstance(c, dict) else c))
        level = {id(x): x for x in parts if isinstance(x, dict | list) and id(x) not in seen}
    return bool(level)
