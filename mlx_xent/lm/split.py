"""Splitting a model into hidden states, head, scale and cap, by observing it.

Arrays are lazy, so the model can be run in full: its logits are never evaluated.
"""

import copy
import math
import re
import warnings
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..arithmetic import to_numpy
from ..graph import LANDMARK, SOURCE, ancestors, is_traced
from .spy import Forward, candidates, evaluating, watching

# The primitives that may follow the head, alone or compiled into one.
_HARMLESS = re.compile("(Compiled|AsType|Broadcast|Divide|Multiply|Tanh)+")
_NOT_SCALE_OR_CAP = "what follows its head is not a scale or a soft-cap"
_PROBE_SHAPE = (2, 3)
_TINY, _HUGE = 2.0**-12, 2.0**40

_warned: set[type] = set()


class Call(NamedTuple):
    layer: nn.Module
    input: mx.array
    output: mx.array
    random_key: mx.array  # MLX's, before the call


class Split(NamedTuple):
    hidden: mx.array
    head: nn.Module
    scale: float
    softcap: float | None


class Unsure(Exception):
    """The model's logits are not known to be a head's, scaled and capped."""


def run(model: nn.Module, inputs: mx.array) -> Split | mx.array:
    """The model's output as a `Split`, or else as logits, with one warning per model class."""
    calls: list[Call] = []

    def record(layer: nn.Module, x: mx.array, forward: Forward) -> mx.array:
        # New handles, because `x *= ...` in the model would change what the old ones mean.
        key = copy.copy(_random_key())
        y = forward(x)
        calls.append(Call(layer, copy.copy(x), copy.copy(y), key))
        return y

    with watching(candidates(model), record):
        logits = model(inputs)
    if not isinstance(logits, mx.array):
        raise ValueError(f"model returned a {type(logits).__name__}; it needs to return logits.")
    try:
        call = _last_call(calls, logits)
        scale, softcap = _scale_and_cap(model, call, logits, inputs.dtype)
    except Unsure as reason:
        if type(model) not in _warned:
            _warned.add(type(model))
            message = f"mlx_xent is storing the full logits of {type(model).__module__}: {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return logits
    if "dropout" in call.layer:
        # The head runs again in the loss. Rewind, so that a seed gives the same masks as ever.
        _random_key()[...] = call.random_key
    return Split(call.input, call.layer, scale, softcap)


def _random_key() -> mx.array:
    return mx.random.state[0]  # type: ignore[index]


def _last_call(calls: list[Call], logits: mx.array) -> Call:
    if not calls or calls[-1].output.shape != logits.shape:
        raise Unsure("they do not come from a linear or embedding layer that it knows")
    return calls[-1]


def _scale_and_cap(
    model: nn.Module, call: Call, logits: mx.array, dtype: mx.Dtype
) -> tuple[float, float | None]:
    steps = ancestors(logits, call.output)
    if steps == {LANDMARK}:
        return 1.0, None
    if LANDMARK not in steps or not all(map(_HARMLESS.fullmatch, steps - {LANDMARK, SOURCE})):
        raise Unsure(_NOT_SCALE_OR_CAP)
    return _fit(*_probe(model, call.layer, dtype))


def _probe(model: nn.Module, head: nn.Module, dtype: mx.Dtype) -> tuple[np.ndarray, mx.array]:
    """Run the model with a ramp in place of its head's output. Returns ramp and result."""
    ramps: list[np.ndarray] = []

    def substitute(_: nn.Module, x: mx.array, forward: Forward) -> mx.array:
        ramps.append(_ramp(forward(x).shape))
        return mx.array(ramps[-1])

    tokens = mx.array(np.zeros(_PROBE_SHAPE, np.int32)).astype(dtype)
    try:
        with watching([head], substitute), evaluating(model):
            result = model(tokens)
    except Exception as error:
        raise Unsure(f"it fails on a short input ({error})") from error

    if len(ramps) != 1 or result.shape != ramps[0].shape:
        raise Unsure("it ends differently on a short input")
    if is_traced(result) or LANDMARK in ancestors(result, tokens):
        raise Unsure("what follows its head depends on its parameters or its input")
    return ramps[0], result


def _ramp(shape: tuple[int, ...]) -> np.ndarray:
    """Values of both signs and all sizes, neighbours far apart, led by a tiny and a huge one."""
    index = np.arange(math.prod(shape))
    ramp = np.exp2(index * 0.618034 % 1 * 22 - 8) * (1 - 2 * (index % 2))
    ramp[:2] = _TINY, _HUGE
    return ramp.astype(np.float32).reshape(shape)


def _fit(ramp: np.ndarray, result: mx.array) -> tuple[float, float | None]:
    """The scale and cap that take every value of the ramp to the result."""
    x, y = ramp.astype(float).ravel(), to_numpy(result).ravel()
    tolerance = max(1e-5, 2 * mx.finfo(result.dtype).eps)
    if np.isfinite(y).all() and y[0] > 0:
        scale = 1.0 if math.isclose(y[0], x[0], rel_tol=1e-6) else float(y[0] / x[0])
        if np.allclose(y, scale * x, tolerance, 0):
            return scale, None
        if y[1] > 0 and np.allclose(y, y[1] * np.tanh(scale * x / y[1]), tolerance, 0):
            return scale, float(y[1])
    raise Unsure(_NOT_SCALE_OR_CAP)
