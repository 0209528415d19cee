"""`lm.logits`: one call of any model, with a `Logits` wherever it returns a head's output.

Arrays are lazy, so the model is called as usual, and its own logits are never evaluated.
hooks/candidates.py says how the head is found.
"""

import copy
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.arithmetic import is_float
from ..compat.arrays import plain_array
from ..compat.trees import sequence_like
from ..hooks import layer_hooks
from ..hooks.candidates import Candidate, CandidateFinder
from ..hooks.table import set_hooks
from ..logits.array import Logits, has_head
from ..logits.settings import Settings
from ..loop.head_call import HeadCall
from ..plan.recording import Reduced
from ..steps import Node

_warned: set[type] = set()  # the classes of the models whose logits were stored
# By a model's id, this has the fewest classes that its heads have had, or 0 if that is unknown.
# Later calls leave narrower layers alone, which saves time.
_min_head_widths: dict[int, int] = {}


def logits(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Return `model(*args, **kwargs)`, or its `.logits`, as a `Logits`.

    A tuple, list or dict comes back as it is, with a `Logits` wherever a head's output was. If
    nothing in the result is known to be one, it is stored, and a warning says so, once.

    Example:
        >>> loss = cross_entropy(lm.logits(model, tokens[:, :-1], cache=cache), tokens[:, 1:])
    """
    if not isinstance(model, nn.Module):
        arguments.reject("model", f"is a {type(model).__name__}", "an nn.Module")
    if id(model) not in _min_head_widths:
        weakref.finalize(model, _min_head_widths.pop, id(model), None)
    min_width = _min_head_widths.setdefault(id(model), 0)
    is_training = getattr(model, "_training", True)  # Some models skip Module.__init__.
    enabled = layer_hooks.process_finder
    settings = Settings() if enabled is None else enabled.settings
    finder = CandidateFinder(min_width, is_training, settings)

    def call_model() -> tuple[Any, list[HeadCall]]:
        output = model(*args, **kwargs)
        layer_hooks.thread_finder.set(layer_hooks.NO_FINDER)
        return _with_logits(_result_of(output), finder.shard_width)

    result, head_calls = _with_finder(finder, call_model)

    widths = [call.head.classes for call in head_calls]
    if widths and min_width:
        widths.append(min_width)
    _min_head_widths[id(model)] = min(widths, default=0)
    if isinstance(result, mx.array) and not isinstance(result, Logits):
        result = Logits(arguments.float_array("the model's result", result), None)
    if not head_calls and type(model) not in _warned:
        _warned.add(type(model))
        message = (
            f"mlx_xent is storing the full logits of {type(model).__module__}: they are not the "
            "output of one known layer or matmul, followed only by ops that Logits knows, or the "
            "model has evaluated them."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _with_finder(finder: CandidateFinder, run: Callable[[], Any]) -> Any:
    """Return `run()`, for the time of which the hooks are on and report to this finder."""
    outer_finder = layer_hooks.thread_finder.get()

    def restore() -> None:
        layer_hooks.thread_finder.set(outer_finder)
        set_hooks(finder, is_needed=False)
        finder.forget()

    try:
        try:
            set_hooks(finder, is_needed=True)
            layer_hooks.thread_finder.set(finder)
            return run()
        finally:
            restore()
    finally:
        restore()  # Ctrl-C may have come in the middle of the first one.


def _result_of(output: Any) -> Any:
    result = getattr(output, "logits", output)
    if not isinstance(result, mx.array | tuple | list | dict):
        needs = "it needs to return logits, an output with .logits, or a tuple, list or dict"
        raise ValueError(f"model returned a {type(output).__name__}; {needs}.")
    return result


def _with_logits(result: Any, shard_width: int | None) -> tuple[Any, list[HeadCall]]:
    """Return a model's result with its candidates replayed, and the calls of the heads in it."""
    replayed: dict[Node, Any] = {}
    head_calls: list[HeadCall] = []
    other_floats: list[mx.array] = []

    def convert(x: Any) -> Any:
        if isinstance(x, Candidate):
            x = x.as_logits(replayed)
        if has_head(x):
            head_calls.extend(projection.call for projection in x.recipe.projections)
        elif is_float(x) and not isinstance(x, Reduced):
            other_floats.append(x)
        return x

    converted = _map_result(result, convert)
    if not head_calls and any(x.shape[-1:] == (shard_width,) for x in other_floats):
        raise ValueError(
            "The model returned one rank's shard of its logits, after an op that mlx_xent does "
            "not know. Call the model yourself, and pass group= to cross_entropy."
        )
    for call in head_calls:
        call.storage.is_fixed = any(_may_be_thresholds(x, call.hidden) for x in other_floats)
        if call.storage.is_fixed and call.storage.chunk_size is not None:
            return _map_result(result, plain_array), []  # The replay has tied it to chunks already.
    return converted, head_calls


def _may_be_thresholds(x: mx.array, hidden: mx.array) -> bool:
    """Whether the model may have taken `x` from its own logits, with an op that we did not see."""
    return x.shape[: hidden.ndim - 1] == hidden.shape[:-1] and x.shape != hidden.shape


def _map_result(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the leaves of a model's result, and keep its containers' types where they allow."""
    if isinstance(tree, nn.Module) or not isinstance(tree, tuple | list | dict):
        return convert(tree)
    old = dict(tree.items() if isinstance(tree, dict) else enumerate(tree))
    new = {key: _map_result(part, convert) for key, part in old.items()}
    changed = {key: part for key, part in new.items() if part is not old[key]}
    if not changed:
        return tree
    try:
        if isinstance(tree, tuple):
            return sequence_like(tree, list(new.values()))
        same_type = copy.copy(tree)
        for key, part in changed.items():
            same_type[key] = part
        return same_type
    except Exception:  # A container that refuses to change can raise anything.
        if isinstance(tree, dict):
            return new
        return tuple(new.values()) if isinstance(tree, tuple) else list(new.values())
