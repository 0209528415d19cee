"""How `lm.logits` finds the head of any model, with no table of architectures.

Which layer is the head shows only when the model returns. So each layer's output is a `Candidate`:
the real array, which records the ops that are done to it. That is cheap. Only for the candidates
that the model returns are those steps replayed, on a `Logits` of their layer.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .. import arguments
from ..compat.arrays import IN_PLACE_OPERATORS, ArraySubclass, plain_array
from ..compat.graph_state import is_evaluated
from ..heads import layers
from ..logits.array import Logits, has_head, new_call, recipe_of_call
from ..logits.dispatch import METHOD_NAMES
from ..logits.settings import Settings
from ..steps import MAX_STEPS, Node, Step, replay

Function = Callable[..., Any]


@dataclass(eq=False)
class LayerOutput(Node):
    """The leaf from which a candidate's steps start."""

    array: mx.array
    as_logits: Callable[[], Logits]
    candidates: list["weakref.ref[Candidate]"]  # all those of this call of the model


class Candidate(ArraySubclass):
    """An array that may turn out to be the model's logits.

    Attributes:
        node: The recorded graph that makes it from `origin`, or None if it is not followed.
    """

    node: Node | None = None
    origin: LayerOutput | None = None

    def __init__(self, array: mx.array, node: Node, origin: LayerOutput) -> None:
        super().__init__(array)
        self.node = node
        self.origin = origin
        origin.candidates.append(weakref.ref(self))

    def as_logits(self, replayed: dict[Node, Any]) -> mx.array:
        """Return this array as a `Logits` if its steps give one, and else as a plain array.

        `replayed` is shared by all results of one call, so that they share their head too.
        """
        if self.node is None or self.origin is None:
            return plain_array(self)
        if is_evaluated(self.origin.array):  # The model may have written to it.
            return plain_array(self)
        if self.origin not in replayed:
            replayed[self.origin] = self.origin.as_logits()
        logits = replay(self.node, replayed)
        is_same_kind = has_head(logits) and (logits.shape, logits.dtype) == (self.shape, self.dtype)
        return logits if is_same_kind else plain_array(self)


class CandidateFinder:
    """The finder for one call of a model. Every layer that is wide enough gives a candidate.

    Attributes:
        shard_width: The width of the last layer, if that is split over ranks.
    """

    def __init__(self, min_width: int, is_training: bool, settings: Settings) -> None:
        self.widths = range(min_width, sys.maxsize)
        self.shard_width: int | None = None
        self._is_training = is_training
        self._settings = settings
        self._candidates: list[weakref.ref[Candidate]] = []

    def on_layer(self, output: mx.array, hidden: mx.array, layer: Any, snapshot: Any) -> mx.array:
        group = arguments.group(layers.group_of(snapshot))
        self.shard_width = None if group is None else output.shape[-1]

        def as_logits() -> Logits:
            head = layers.take_apart(hidden, snapshot, None)
            call = new_call(head, hidden, layer, getattr(snapshot, "training", False))
            settings = self._settings._replace(group=group)
            return Logits.from_recipe(recipe_of_call(call, settings, output))

        return self._candidate(output, as_logits)

    def on_matmul(self, output: mx.array, hidden: mx.array, matrix: mx.array) -> mx.array:
        def as_logits() -> Logits:
            settings = self._settings._replace(precompute="hidden" if self._is_training else None)
            return Logits(hidden, matrix.T, **settings.given())

        return self._candidate(output, as_logits)

    def forget(self) -> None:
        """Make plain arrays, in effect, of the candidates that outlive the call, as in a cache."""
        for reference in self._candidates:
            candidate = reference()
            if candidate is not None:
                candidate.node = candidate.origin = None

    def _candidate(self, output: mx.array, as_logits: Callable[[], Logits]) -> Candidate:
        origin = LayerOutput(output, as_logits, self._candidates)
        return Candidate(output, origin, origin)


def record_op(fn: Function, real: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return `real`, which is `fn(*args, **options)`, as a candidate if one of `args` is."""
    if isinstance(real, list):  # It is the parts of a split.
        return [
            record_op(functools.partial(_part_of, fn, i), part, args, options)
            for i, part in enumerate(real)
        ]
    recorded = _record_step(fn, real, args, options)
    return real if recorded is None else Candidate(real, *recorded)


def _part_of(fn: Function, index: int, *args: Any, **options: Any) -> mx.array:
    return fn(*args, **options)[index]


def _record_step(
    fn: Function, real: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Step, LayerOutput] | None:
    """Return the step and its origin, or None if the result is not worth following."""
    candidates = [x for x in args if isinstance(x, Candidate) and x.node is not None]
    if not candidates or not isinstance(real, mx.array):
        return None
    origin = max(candidates, key=lambda x: x.size).origin
    assert origin is not None

    step_args = []
    for x in args:
        if isinstance(x, Candidate) and x.node is not None and x.origin is origin:
            step_args.append(x.node)
        elif isinstance(x, mx.array) and x.shape == real.shape and real.ndim > 1:
            return None  # There would be nothing to save, and this ends a residual stream's chain.
        else:
            step_args.append(_frozen(x))
    frozen_options = {name: _frozen(x) for name, x in options.items()}
    step = Step(fn, tuple(step_args), options=frozen_options)
    return (step, origin) if step.depth <= MAX_STEPS else None


def _frozen(x: Any) -> Any:
    """Return an argument that later edits do not reach."""
    if type(x) in (tuple, list):
        return type(x)(map(_frozen, x))
    if isinstance(x, mx.array):
        return plain_array(x)
    return copy.copy(x) if hasattr(x, "__array__") else x


def _method(name: str) -> Function:
    op = getattr(mx.array, name)

    def on_replay(x: mx.array, *args: Any, **options: Any) -> Any:
        return getattr(x, name)(*args, **options)

    def method(*args: Any, **options: Any) -> Any:
        return record_op(on_replay, op(*args, **options), args, options)

    return method


def _in_place_method(name: str) -> Function:
    op = getattr(mx.array, name)

    def on_replay(x: mx.array, *args: Any) -> mx.array:
        edited = copy.copy(x)  # Other steps may still use `x`.
        getattr(edited, name)(*args)
        return edited

    def method(self: Candidate, *args: Any) -> Any:
        recorded = None if self.node is None else _record_step(on_replay, self, (self, *args), {})
        result = op(self, *args)
        if result is not NotImplemented:
            self.node, self.origin = recorded or (None, None)
        return result

    return method


for _name in METHOD_NAMES:
    setattr(Candidate, _name, _method(_name))
for _name in *IN_PLACE_OPERATORS, "__setitem__":
    setattr(Candidate, _name, _in_place_method(_name))
