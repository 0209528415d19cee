"""Takes a `Logits` into or out of one of MLX's transforms, which keep only plain arrays.

`pack` turns each `Logits` of a tree into a pair `(label, arrays)`. The label is a string that
spells out the recipe, by which `mx.compile` tells one trace from another. It also carries the
instructions to build the recipe again. The first pair's list has the arrays of all recipes, so that
those which they share stay shared. On the other side, `unpack` builds new `Logits` from the pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..accounting.observer import Observer
from ..compat.arithmetic import is_float
from ..compat.autodiff import opaque_identity
from ..compat.trees import replace_parts
from ..heads.head import Head
from ..loop.chunking import ChunkSize
from ..loop.head_call import DeferGradient, HeadCall, Projection
from ..steps import Node, Step
from . import storage
from .array import Logits, has_head, refresh, watch_gradients
from .recipe import Operand, Recipe

# It is a function and its arguments, some of which refer to arrays or to earlier results.
Instruction = tuple[Any, ...]


class _ArrayRef(NamedTuple):
    number: int


class _ResultRef(NamedTuple):
    number: int


class Label(str):
    """MLX's transforms pass a string through as the very object, so it can carry attributes."""

    instructions: list[Instruction]
    result: _ResultRef  # that of the instruction which builds this recipe
    shape: tuple[int, ...]


def holds_logits(tree: Any) -> bool:
    """Whether there is anything to pack."""
    if isinstance(tree, mx.array):
        return has_head(tree)
    if isinstance(tree, dict):
        return not isinstance(tree, nn.Module) and any(map(holds_logits, tree.values()))
    return isinstance(tree, (tuple, list)) and any(map(holds_logits, tree))


def pack(tree: Any, *, is_argument: bool) -> tuple[Any, tuple[Label, ...]]:
    """Return the tree with a pair for each `Logits`, and their labels.

    An argument stays tied to its call of the head, so that reads on both sides of the transform
    sum their gradients. A result becomes a new call.
    """
    packer = _Packer(is_argument)
    labels: list[Label] = []

    def pack_one(x: Any) -> Any:
        refresh(x)
        if not has_head(x):
            return x
        if is_argument:  # The function may return a threshold, and no Python runs in later calls.
            storage.agree_with_chunks(x.recipe)
        result = packer.add(x.recipe)
        label = Label(f"{result} of {packer.instructions}")
        label.instructions = packer.instructions
        label.result = result
        label.shape = x.shape
        labels.append(label)
        return label, packer.arrays if len(labels) == 1 else []

    packed = replace_parts(tree, pack_one)
    packer.arrays[:] = map(opaque_identity, packer.arrays)
    return packed, tuple(labels)


def unpack(tree: Any) -> Any:
    """Return the tree with a `Logits` for each pair."""
    results: dict[int, list[Any]] = {}  # by the id of their instructions

    def unpack_one(x: Any) -> Any:
        if type(x) is not tuple or len(x) != 2 or type(x[0]) is not Label:
            return x
        label, arrays = x
        key = id(label.instructions)
        if key not in results:
            results[key] = _follow_instructions(label.instructions, arrays)
        return Logits.from_recipe(results[key][label.result.number])

    return replace_parts(tree, unpack_one)


@dataclass(frozen=True)
class _HeadDescription:
    """All of a projection but its arrays. Only the fields in its repr decide a trace."""

    array_names: tuple[str, ...]
    quantization: dict[str, Any] | None
    trainable: list[str]
    will_be_differentiated: bool
    stored_chunk_size: ChunkSize | None
    layer: nn.Module | None = field(repr=False)
    observer: Observer | None = field(repr=False)
    defer_gradient: DeferGradient | None = field(repr=False)  # for an argument, to the outer call


class _Packer:
    """Collects the arrays of some recipes, and the instructions to build those again."""

    def __init__(self, is_argument: bool) -> None:
        self.is_argument = is_argument
        self.arrays: list[mx.array] = []
        self.instructions: list[Instruction] = []
        self._added: dict[Node | Recipe, _ResultRef] = {}

    def add(self, x: Any) -> Any:
        """Return what stands for `x` in an instruction. A constant stands for itself."""
        if isinstance(x, mx.array):
            self.arrays.append(x)
            return _ArrayRef(len(self.arrays) - 1)
        if not isinstance(x, Node | Recipe):
            return x
        if x not in self._added:
            instruction = tuple(map(self.add, self._constructor_call(x)))
            self._added[x] = _ResultRef(len(self.instructions))
            self.instructions.append(instruction)
        return self._added[x]

    def _constructor_call(self, x: Node | Recipe) -> Instruction:
        if isinstance(x, Recipe):
            return Recipe, *(getattr(x, each.name) for each in fields(Recipe))
        if isinstance(x, Step):
            return _make_step, x.fn, x.row_shape, dict(x.options), *x.args
        if isinstance(x, Operand):
            return Operand, x.array, x.row_shape, x.dtype, x.is_columns
        assert isinstance(x, Projection)
        call = x.call
        head = call.head.with_rows(x.rows_of)
        if self.is_argument:
            call.storage.has_unrecorded_reads = True
            if head.observer is not None:
                head.observer.note_used()
        description = _HeadDescription(
            array_names=tuple(head.arrays),
            quantization=head.quantization,
            trainable=sorted(head.trainable),
            will_be_differentiated=call.will_be_differentiated,
            stored_chunk_size=call.storage.chunk_size,
            layer=call.layer if isinstance(call.layer, nn.Module) else None,
            observer=head.observer,
            defer_gradient=x.gradient_deferrer() if self.is_argument else None,
        )
        anchor = call.anchor if self.is_argument else None
        return _make_projection, description, anchor, *head.arrays.values()


def _follow_instructions(instructions: list[Instruction], arrays: list[mx.array]) -> list[Any]:
    # mx.checkpoint asks for the gradient of every input, even of an integer one.
    arrays = [x if is_float(x) else mx.stop_gradient(x) for x in arrays]
    results: list[Any] = []

    def resolve(x: Any) -> Any:
        if type(x) is _ArrayRef:
            return arrays[x.number]
        return results[x.number] if type(x) is _ResultRef else x

    for make, *args in instructions:
        results.append(make(*map(resolve, args)))
    return results


def _make_step(fn: Callable[..., mx.array], row_shape: Any, options: Any, *args: Any) -> Step:
    return Step(fn, args, row_shape, options)


def _make_projection(described: _HeadDescription, anchor: Any, *arrays: mx.array) -> Projection:
    named = dict(zip(described.array_names, arrays, strict=True))
    observer = described.observer
    if observer is not None and described.defer_gradient is None:
        observer = observer.for_new_call()
    head = Head(named, described.quantization, described.trainable, observer=observer)
    hidden = named["x"]
    layer = named["weight"] if described.layer is None else described.layer
    will_be_differentiated = described.will_be_differentiated
    if described.defer_gradient is None:
        call = HeadCall.create(head, hidden, layer, will_be_differentiated)
    else:
        call = HeadCall(
            head, hidden, layer, will_be_differentiated, anchor, described.defer_gradient
        )
    call.storage.chunk_size = described.stored_chunk_size
    # If it is tied to chunks, the other side may have a threshold from them.
    call.storage.has_unrecorded_reads = described.stored_chunk_size is not None
    watch_gradients(call)
    return Projection(call, len(hidden))
