"""The hooks on whatever may be a head: a known layer, or a matmul.

A hook runs the real op, and hands its output to a *finder*, which decides whether it is logits.
`enable()` has one finder for the whole process, and each call of `lm.logits` has its own.
"""

import sys
from collections.abc import Callable, Container
from contextvars import ContextVar
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import mlx.core as mx
import mlx.nn as nn

from ..compat.arithmetic import is_float
from ..compat.arrays import plain_array
from ..heads import layers
from ..logits import Logits
from .unknown_ops import note_taken

if TYPE_CHECKING:
    from .enable import ProcessFinder

Function = Callable[..., Any]


class Finder(Protocol):
    """Each method returns the array that the program gets in place of `output`."""

    @property
    def widths(self) -> Container[int]:
        """The output widths that are worth a closer look. Every layer pays for this test."""

    def on_layer(self, output: mx.array, hidden: mx.array, layer: Any, snapshot: Any) -> mx.array:
        """`snapshot` is `layer` as it was during the call."""

    def on_matmul(self, output: mx.array, hidden: mx.array, matrix: mx.array) -> mx.array:
        """`output` is `hidden @ matrix`."""


# This finder wants nothing. It is in force inside a layer, whose own matmuls are no heads.
NO_FINDER: Any = SimpleNamespace(widths=())

# A thread's finder goes before that of the process, which is None unless `enable()` is in force.
thread_finder: ContextVar[Finder | None] = ContextVar("finder", default=None)
process_finder: "ProcessFinder | None" = None


def layer_hook(method_name: str, original: Function) -> Function:
    """Return the hook for a layer's `__call__` or `as_linear`."""

    def hook(self: nn.Module, x: Any) -> Any:
        finder = thread_finder.get() or process_finder
        if finder is None or layers.output_width(self) not in finder.widths:
            return original(self, x)
        gives_its_logits = layers.method_name(self) == method_name and layers.is_supported(self)
        if not gives_its_logits or not is_float(x):
            return original(self, x)

        if type(x) is Logits:  # An inner layer has been taken for a head.
            note_taken(f"nn.{type(self).__name__}", x)
        hidden = plain_array(x)
        snapshot = layers.snapshot(self)
        if layers.is_adapter(self):
            snapshot.dropout = _dropout_drawn_once(self.dropout, hidden)
        outer_finder = thread_finder.set(NO_FINDER)
        try:
            return finder.on_layer(original(snapshot, hidden), hidden, self, snapshot)
        finally:
            thread_finder.reset(outer_finder)

    return hook


def _dropout_drawn_once(dropout: Function, hidden: mx.array) -> Function:
    """Return a stand-in for the dropout, so that the array and the recipe share one draw."""
    dropped = dropout(hidden)
    if dropped is hidden:
        return lambda x: x
    return lambda _: dropped


def matmul_hook(_: str, original: Function) -> Function:
    """Return the hook for `@` or `mx.matmul`."""

    def hook(a: Any, b: Any, /, **options: Any) -> Any:
        finder = thread_finder.get() or process_finder
        if options or finder is None:
            return original(a, b, **options)
        if Logits in (type(a), type(b)):
            note_taken("mx.matmul", (a, b))
        output = original(a, b)
        if type(b) is not mx.array or b.ndim != 2 or b.shape[1] not in finder.widths:
            return output
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_our_own_matmul = caller.startswith("mlx_xent.")
        if is_our_own_matmul or not (is_float(a) and is_float(b)):
            return output
        return finder.on_matmul(output, plain_array(a), plain_array(b))

    return hook


def embedding_hook(_: str, original: Function) -> Function:
    """Return the hook for an embedding's look-up, which tells `enable()` the vocabulary's size."""

    def hook(self: nn.Module, *args: Any, **options: Any) -> Any:
        finder = process_finder
        if finder is not None:
            finder.on_embedding(self, args[0] if args else None)
        return original(self, *args, **options)

    return hook
