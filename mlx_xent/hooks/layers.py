"""Hooks on what may be a head. A finder says which outputs to follow, and how."""

import sys
from collections.abc import Callable, Container
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn

from ..compat.arithmetic import is_float
from ..compat.objects import handle
from ..heads import modules

Function = Callable[..., Any]


class Finder(Protocol):
    @property
    def widths(self) -> Container[int]:
        """Those of the outputs that are worth a closer look. Every layer pays for this test."""

    def of_layer(self, y: mx.array, hidden: mx.array, layer: Any, snapshot: Any) -> mx.array: ...

    def of_matmul(self, y: mx.array, hidden: mx.array, matrix: mx.array) -> mx.array: ...


NOBODY: Any = SimpleNamespace(widths=())  # as inside a head

# This thread's, or else that of `enable`.
finder: ContextVar[Finder | None] = ContextVar("finder", default=None)
of_process: Any = None


def layer(name: str, original: Function) -> Function:
    def hook(self: nn.Module, x: Any) -> Any:
        found = finder.get() or of_process
        if found is None or modules.width(self) not in found.widths:
            return original(self, x)
        if not is_float(x) or modules.method_name(self) != name or not modules.is_supported(self):
            return original(self, x)
        hidden, snapshot = handle(x), modules.snapshot(self)
        if modules.is_adapter(self):  # the array and the recipe share one draw
            dropped = None if (x := self.dropout(hidden)) is hidden else x
            snapshot.dropout = lambda x: x if dropped is None else dropped
        inside = finder.set(NOBODY)
        try:
            return found.of_layer(original(snapshot, hidden), hidden, self, snapshot)
        finally:
            finder.reset(inside)

    return hook


def matmul(_: str, original: Function) -> Function:
    def hook(a: Any, b: Any, /, **options: Any) -> Any:
        found = finder.get() or of_process
        if options or found is None:
            return original(a, b, **options)
        y = original(a, b)
        if type(b) is not mx.array or b.ndim != 2 or b.shape[1] not in found.widths:
            return y
        is_loops = sys._getframe(1).f_globals.get("__name__", "").startswith("mlx_xent.")
        if is_loops or not (is_float(a) and is_float(b)):
            return y
        return found.of_matmul(y, handle(a), handle(b))

    return hook


def embedding(_: str, original: Function) -> Function:
    def hook(self: nn.Module, *args: Any, **options: Any) -> Any:
        if (heads := of_process) is not None:
            heads.saw_embedding(self, args[0] if args else None)
        return original(self, *args, **options)

    return hook
