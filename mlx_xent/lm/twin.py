"""A copy of a model's call, in which to see what follows the head without a second real call."""

import copy
import functools
import threading
import types
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..closures import handle, rebound
from . import spy
from .tail import NOT_SCALE_OR_CAP, Tail, Unsure, read_tail

_LOCKS = type(threading.Lock()), type(threading.RLock())
_SHARED = (int, float, str, type(None), mx.Dtype, mx.distributed.Group, mx.Stream, *_LOCKS)


class Twin:
    """The model, its arguments and MLX's random state, as they are before the call."""

    def __init__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.names, self.key, self.error = list(kwargs), handle(_random_key()), None
        try:
            self.model, self.args, self.values = _copied([model, [*args], [*kwargs.values()]], {})
        except Exception as error:  # which matters only if the twin is needed
            self.error = str(error)

    def tail(self, path: spy.Path, number: int, dtype: mx.Dtype, result: mx.array) -> Tail:
        """What makes `result` of the output, in `dtype`, of that call of the layer at `path`."""
        if self.error is not None:
            raise Unsure(f"it or its arguments cannot be copied ({self.error})")
        if (head := spy.layer_at(self.model, path)) is None:
            raise Unsure("its head changes during the call")

        def run(z: mx.array) -> tuple[mx.array, mx.array]:
            outputs: list[mx.array] = []

            def substitute(_: spy.Path, layer: nn.Module, x: mx.array, forward: Any) -> mx.array:
                y = forward(layer, x)
                outputs.append(mx.broadcast_to(z, y.shape) if len(outputs) + 1 == number else y)
                return handle(outputs[-1])

            with spy.listening({path: head}, substitute):
                kwargs = dict(zip(self.names, self.values, strict=True))
                found = logits_of(self.model(*self.args, **kwargs))
            if len(outputs) < number or (found.shape, found.dtype) != (result.shape, result.dtype):
                raise Unsure(NOT_SCALE_OR_CAP)
            return outputs[number - 1], found

        # The random state is global. The twin draws from its copy, and the model's is put back.
        models_key, _random_key()[...] = handle(_random_key()), self.key
        try:
            return read_tail(run, dtype)
        finally:
            _random_key()[...] = models_key


def logits_of(output: Any) -> mx.array:
    if not isinstance(result := getattr(output, "logits", output), mx.array):
        needs = "logits, or an output with .logits"
        raise ValueError(f"model returned a {type(output).__name__}; it needs to return {needs}.")
    return arguments.float_array("the model's result", result)


def _random_key() -> mx.array:
    return mx.random.state[0]  # type: ignore[index]


def _copied(x: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy`, but several times as fast on a model, and through closures too."""
    if isinstance(x, (mx.array, types.ModuleType, *_SHARED)):
        return handle(x)
    if id(x) in memo:
        return memo[id(x)]
    if isinstance(x, nn.Module):
        new = memo[id(x)] = dict.__new__(spy.own_class(x))
        vars(new).update({name: _copied(value, memo) for name, value in vars(x).items()})
        dict.update(new, {name: _copied(value, memo) for name, value in x.items()})
    elif type(x) is list:
        new = memo[id(x)] = []
        new += [_copied(item, memo) for item in x]
    elif type(x) is set:
        new = memo[id(x)] = set(x)
    elif callable(x) and type(x).__module__ in ("mlx", "mlx.core", "nanobind"):
        if getattr(x, "__closure__", None) or hasattr(x, "__self__"):
            raise TypeError("a compiled or checkpointed function holds part of it")
        new = x
    elif isinstance(x, types.FunctionType):
        new = rebound(x, functools.partial(_copied, memo=memo), memo)
    elif isinstance(x, types.BuiltinMethodType) and x.__self__ is not None:  # such as log.append
        new = getattr(_copied(x.__self__, memo), x.__name__, x)
    else:
        new = copy.deepcopy(x, memo)
    return new
