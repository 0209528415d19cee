"""One call of a model, with a `Logits` wherever it returns a head's output.

Arrays are lazy, so the model is called as usual: its own logits are never evaluated.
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
from ..compat.objects import handle
from ..hooks import layers
from ..hooks.candidates import Call, Candidate, Trace
from ..hooks.table import set_hooks
from ..logits.array import Logits, has_head
from ..logits.reduced import Reduced

_warned: set[type] = set()
# By a model's id, the fewest classes that its heads have had. Watching narrower layers costs time.
_narrowest: dict[int, int] = {}


def logits(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`model(*args, **kwargs)`, or its `.logits`, as a `Logits`.

    A tuple, list or dict comes back as it is, with a `Logits` wherever a head's output was. If
    nothing in the result is known to be one, it is stored, and a warning says so, once.

    Example:
        >>> loss = cross_entropy(lm.logits(model, tokens[:, :-1], cache=cache), tokens[:, 1:])
    """
    if not isinstance(model, nn.Module):
        arguments.reject("model", f"is a {type(model).__name__}", "an nn.Module")
    heads_outputs: list[Logits] = []
    others: list[mx.array] = []  # the floats that the model returns beside them
    replayed: dict[Trace, Any] = {}

    def convert(x: Any) -> Any:
        x = x.made_again(replayed) if isinstance(x, Candidate) else x
        if has_head(x):
            heads_outputs.append(x)
        elif is_float(x) and not isinstance(x, Reduced):
            others.append(x)
        return x

    def finish(output: Any) -> Any:
        result = getattr(output, "logits", output)
        if not isinstance(result, mx.array | tuple | list | dict):
            needs = "it needs to return logits, an output with .logits, or a tuple, list or dict"
            raise ValueError(f"model returned a {type(output).__name__}; {needs}.")
        converted = _converted(result, convert)
        sources = [p.source for x in heads_outputs for p in x.recipe.projections]
        for source in sources:
            source.storage.is_fixed = any(_may_be_thresholds(x, source.hidden) for x in others)
        if any(source.storage.is_fixed and source.storage.chunking for source in sources):
            heads_outputs.clear()  # Replaying the model's ops has already tied them to chunks.
            return _converted(result, handle)
        return converted

    is_training = getattr(model, "_training", True)  # some models skip Module.__init__
    if (key := id(model)) not in _narrowest:
        weakref.finalize(model, _narrowest.pop, key, None)
    narrowest = _narrowest.setdefault(key, 0)
    options = heads.settings.given() if (heads := layers.of_process) else {}  # those of `enable`
    call = Call(is_training, narrowest, options)
    result = _watch(lambda: model(*args, **kwargs), finish, call)
    projections = [p for x in heads_outputs for p in x.recipe.projections]
    found = [p.source.head.classes for p in projections]
    if not found and any(x.shape[-1:] == (call.shard_width,) for x in others):
        raise ValueError(
            "The model returned one rank's shard of its logits, after an op that mlx_xent does "
            "not know. Call the model yourself, and pass group= to cross_entropy."
        )
    _narrowest[key] = min([*found, narrowest] if found and narrowest else found, default=0)
    if isinstance(result, mx.array) and not isinstance(result, Logits):
        result = Logits(arguments.float_array("the model's result", result), None)
    if not found and type(model) not in _warned:
        _warned.add(type(model))
        message = (
            f"mlx_xent is storing the full logits of {type(model).__module__}: they are not the "
            "output of one known layer or matmul, followed only by ops that Logits knows, or the "
            "model has evaluated them."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _may_be_thresholds(x: mx.array, hidden: mx.array) -> bool:
    """Whether the model may have taken `x` from its own logits, with an op that we did not see."""
    return x.shape[: hidden.ndim - 1] == hidden.shape[:-1] and x.shape != hidden.shape


def _converted(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A model's result with its arrays converted, in containers of the model's own types."""
    if isinstance(tree, nn.Module) or not isinstance(tree, tuple | list | dict):
        return convert(tree)
    old = dict(tree.items() if isinstance(tree, dict) else enumerate(tree))
    new = {key: _converted(part, convert) for key, part in old.items()}
    changed = {key: part for key, part in new.items() if part is not old[key]}
    if not changed:
        return tree
    try:
        if isinstance(tree, tuple):
            return getattr(type(tree), "_make", type(tree))(new.values())
        same = copy.copy(tree)
        for key, part in changed.items():
            same[key] = part
    except Exception:  # A container that refuses to change can raise anything.
        plain = tuple if isinstance(tree, tuple) else list
        return new if isinstance(tree, dict) else plain(new.values())
    return same


def _watch(run: Callable[[], Any], finish: Callable[[Any], Any], call: Call) -> Any:
    """`finish(run())`. During `run`, each layer that could be a head gives a `Candidate`."""
    outer = layers.finder.get()

    def leave() -> None:
        layers.finder.set(outer)
        set_hooks(call, wanted=False)
        call.forget()

    try:
        try:
            set_hooks(call, wanted=True)
            layers.finder.set(call)
            result = run()
            layers.finder.set(layers.NOBODY)
            return finish(result)
        finally:
            leave()
    finally:
        leave()  # again, since Ctrl-C may have come in the middle
