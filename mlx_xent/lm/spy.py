"""Watching the layers of a model that could be its head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..linear import modules

Forward = Callable[[mx.array], mx.array]
# Is given a layer, its input and its own method, and returns the output that the model gets.
Observer = Callable[[nn.Module, mx.array, Forward], mx.array]


def candidates(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that `linear_cross_entropy` takes as a head."""
    supported = {id(m): m for m in model.modules() if modules.is_supported(m)}
    inner = {id(child) for m in supported.values() for child in m.modules() if child is not m}
    return [m for key, m in supported.items() if key not in inner]


@contextmanager
def watching(layers: list[nn.Module], observer: Observer) -> Iterator[None]:
    """Give each layer a subclass that reports its calls, for the length of the block."""
    classes = [type(layer) for layer in layers]
    spies = {cls: _spy(cls, observer) for cls in set(classes)}
    try:
        for layer, cls in zip(layers, classes, strict=True):
            object.__setattr__(layer, "__class__", spies[cls])
        yield
    finally:
        for layer, cls in zip(layers, classes, strict=True):
            object.__setattr__(layer, "__class__", cls)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Leave training mode for the block, so that no random number or running mean moves."""
    # A module that skips `Module.__init__`, as RecurrentGemma does, has no mode yet.
    training = [module for module in model.modules() if getattr(module, "_training", False)]
    try:
        for module in training:
            module._training = False
        yield
    finally:
        for module in training:
            module._training = True


def _spy(cls: type, observer: Observer) -> type:
    name = modules.method_name(cls)
    original = getattr(cls, name)

    def method(self: nn.Module, x: mx.array) -> Any:
        return observer(self, x, partial(original, self))

    return type(cls.__name__, (cls,), {name: method})
