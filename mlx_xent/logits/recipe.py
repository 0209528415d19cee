"""How the rows of a `Logits` are made: a head's output, then steps that treat each on its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from ..arguments import LARGEST
from ..backends.interface import accumulator
from ..loop.read import Pick, Projection
from ..rows import ranks

Precompute = Literal["none", "hidden", "all"]
Shape = tuple[int, ...]

MAX_STEPS = 100  # in a chain; a longer recipe is dropped

_FLOATS = {mx.float16, mx.bfloat16, mx.float32, mx.float64}


@dataclass(frozen=True, eq=False)
class Operand:
    """An array with a part shaped `row` for each row, or the same for all if that is None.

    One in half precision is held in float32, where the gradients of several reads are summed.
    """

    array: mx.array
    row: Shape | None = None
    dtype: mx.Dtype | None = None  # as it was given, if it has been widened


@dataclass(frozen=True, eq=False)
class Step:
    """`fn(*args)`, where the logits among `args` are shaped `(n, *row)`, if that is given.

    `fn` captures nothing, and every array is an `Operand`, so that a recipe can be packed.
    """

    fn: Callable[..., mx.array]
    args: tuple[Any, ...]  # nodes and constants
    row: Shape | None = None

    @property
    def name(self) -> str:
        return self.fn.__name__

    @cached_property
    def earlier(self) -> list["Node"]:
        """All that it is made from, each after what that is made from in turn."""
        lists = ([*x.earlier, x] if isinstance(x, Step) else [x] for x in self.inputs)
        return list(dict.fromkeys(x for nodes in lists for x in nodes))

    @cached_property
    def inputs(self) -> list["Node"]:
        return [x for x in self.args if isinstance(x, Node)]

    @cached_property
    def depth(self) -> int:
        return 1 + max(x.depth if isinstance(x, Step) else 0 for x in self.args)


Leaf = Projection | Operand
Node = Leaf | Step


class Settings(NamedTuple):
    group: mx.distributed.Group | None = None
    max_logit_bytes: int | None = None
    precompute: Precompute | None = None
    sparse_gradient: float | None = None

    def given(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if x is not None}


@dataclass(frozen=True, eq=False)
class Recipe:
    """`node` has `n_rows` rows, which one after another fill `shape`.

    A row is usually the last axis, and is several of those once it has been split into codebooks.
    But for rounding, `node` is `softcap * tanh(scale * base / softcap)`, and kernels read `base`.
    Stored logits are an `Operand` of this shape.
    """

    node: Node
    shape: Shape
    dtype: mx.Dtype
    n_rows: int
    settings: Settings
    base: Node
    base_dtype: mx.Dtype
    scale: float = 1.0
    softcap: float | None = None
    dtypes: frozenset[mx.Dtype] = frozenset()  # of all its steps and their float operands
    forgotten: tuple[str, ...] = ()  # the attributes that went when it was evaluated

    @staticmethod
    def of(leaf: Leaf, shape: Shape, dtype: mx.Dtype, settings: Settings) -> "Recipe":
        return Recipe(leaf, shape, dtype, math.prod(shape[:-1]), settings, leaf, dtype).using(dtype)

    @staticmethod
    def stored(x: mx.array, settings: Settings) -> "Recipe":
        return Recipe.of(Operand(x, x.shape[-1:]), x.shape, x.dtype, settings)

    @cached_property
    def projections(self) -> list[Projection]:
        return [leaf for leaf in leaves(self.node) if isinstance(leaf, Projection)]

    @property
    def is_wide(self) -> bool:
        """Whether any part of it is in more than half precision."""
        return any(dtype.size > 2 for dtype in self.dtypes)

    @property
    def is_half(self) -> bool:
        """Whether any part of it is in half precision."""
        return any(dtype.size <= 2 for dtype in self.dtypes)

    @property
    def is_narrow(self) -> bool:
        """Whether it has at most half of its head's classes."""
        return any(0 < 2 * self.width <= p.source.head.classes for p in self.projections)

    @property
    def sparse_share(self) -> float | None:
        """With a second head, such as an adapter's, a hidden state may be a trained weight's."""
        return self.settings.sparse_gradient if len(self.projections) == 1 else None

    @property
    def stored_base(self) -> mx.array:
        assert isinstance(self.base, Operand)
        return self.base.array

    @property
    def width(self) -> int:
        """The elements of a row."""
        return math.prod(self.shape) // self.n_rows if self.n_rows else self.shape[-1]

    @property
    def row(self) -> Shape:
        """A row, as codebooks and classes."""
        classes = self.shape[-1]
        return (classes,) if self.width == classes else (self.width // classes, classes)

    @property
    def n_leading(self) -> int | None:
        """The axes that number the rows. None if codebooks have been flattened into them."""
        axes = reversed(range(len(self.shape)))
        return next((n for n in axes if math.prod(self.shape[:n]) == self.n_rows), None)

    def using(self, *dtypes: mx.Dtype) -> "Recipe":
        """Once floats of these dtypes have had a part in it."""
        return replace(self, dtypes=self.dtypes.union(x for x in dtypes if x in _FLOATS))

    def reads_as(self, other: "Recipe") -> bool:
        """Whether a pass over `other` has its rows, and all its heads' outputs, at hand."""
        is_aligned = (self.shape[:-1], self.n_rows) == (other.shape[:-1], other.n_rows)
        is_aligned = is_aligned and self.settings.group is other.settings.group
        return is_aligned and set(self.projections) <= set(other.projections)

    def operand(self, x: mx.array) -> Node:
        """`x`, which broadcasts to this shape, for a chunk shaped `(n, *row)`."""
        shape = (1,) * (len(self.shape) - x.ndim) + x.shape
        row, dtype, n = (*self.row[:-1], shape[-1]), x.dtype, math.prod(shape[:-1])
        x, leading = x.astype(accumulator(dtype)) if dtype in _FLOATS else x, self.shape[:-1]
        if n == 1:
            return Operand(x.reshape(shape[-1]), None, dtype)
        if shape[-1] > 1 and n < math.prod(leading):  # rows or codebooks share its parts
            table = Operand(x.reshape(n, shape[-1]), None, dtype)
            ids = mx.broadcast_to(mx.arange(n).reshape(*shape[:-1], 1), (*leading, 1))
            return Step(_look_up, (table, Operand(ids, (*row[:-1], 1))))
        return Operand(mx.broadcast_to(x, (*leading, shape[-1])), row, dtype)

    def then(self, step: Step, dtype: mx.Dtype) -> "Recipe":
        """With a step that kernels cannot take over."""
        return self._with(step, dtype).unfused()

    def unfused(self) -> "Recipe":
        return replace(self, base=self.node, base_dtype=self.dtype, scale=1.0, softcap=None)

    def cast(self, dtype: mx.Dtype) -> "Recipe":
        if dtype == self.dtype:
            return self
        if not {dtype, self.dtype} <= _FLOATS:
            return self.then(Step(mx.array.astype, (self.node, dtype)), dtype)
        after = self._with(Step(_cast, (self.node, dtype)), dtype)
        is_exact = mx.result_type(self.base_dtype, dtype) == dtype
        is_fused = is_exact and accumulator(dtype) == accumulator(self.base_dtype)
        return after if is_fused else after.unfused()

    def scaled(self, step: Step, factor: float) -> "Recipe":
        scale, softcap = self.scale * factor, self.softcap and self.softcap * factor
        if not all(1 / LARGEST < x < LARGEST for x in (scale, softcap or 1)):
            return self.then(step, self.dtype)
        return replace(self, node=step, scale=scale, softcap=softcap)

    def tanh(self, step: Step) -> "Recipe":
        return replace(self if self.softcap is None else self.unfused(), node=step, softcap=1.0)

    def capped(self, scale: float, softcap: float | None) -> "Recipe":
        """With this scale and cap in place of its own."""
        is_same = (scale, softcap) == (self.scale, self.softcap)
        step = Step(_capped, (self.base, self.dtype, scale, softcap))
        return self if is_same else replace(self, node=step, scale=scale, softcap=softcap)

    def with_settings(self, **settings: Any) -> "Recipe":
        return replace(self, settings=self.settings._replace(**settings))

    def as_metric(self) -> "Recipe":
        """For a read that is seldom differentiated, and so precomputes only if it is told to."""
        return self.with_settings(precompute=self.settings.precompute or "none")

    def with_leaves(self, change: Callable[[Any], Leaf], shape: Shape, n_rows: int) -> "Recipe":
        new: dict[Node, Any] = {}
        for x in dict.fromkeys([*in_order(self.node), *in_order(self.base)]):
            if isinstance(x, Step):
                new[x] = replace(
                    x, args=tuple(new[a] if isinstance(a, Node) else a for a in x.args)
                )
            else:
                new[x] = change(x)
        return replace(self, node=new[self.node], base=new[self.base], shape=shape, n_rows=n_rows)

    def values(self, *, calls_the_head: bool = False) -> mx.array:
        """All the logits at once, from each head's stored output or from a new call of it."""
        if not self.projections:
            operands = [leaf for leaf in leaves(self.node) if isinstance(leaf, Operand)]
            return evaluate(self.node, {leaf: leaf.array for leaf in operands})
        known: dict[Node, mx.array] = {}
        for leaf in leaves(self.node):
            if isinstance(leaf, Operand):
                known[leaf] = rows_of(leaf, self.n_rows)
            elif calls_the_head:
                known[leaf] = self.replicated(leaf).head().forward()[0]
            else:
                known[leaf] = leaf.output()
        return evaluate(self.node, known).reshape(self.shape)

    def replicated(self, projection: Projection) -> Projection:
        """With a group, every rank has these rows, and their gradient is summed."""
        if (group := self.settings.group) is None:
            return projection
        pick: Pick = lambda x: ranks.sum_gradient_over_ranks(x, group)  # noqa: E731
        return projection.picked(pick, projection.n_rows)

    def _with(self, node: Node, dtype: mx.Dtype) -> "Recipe":
        return replace(self, node=node, dtype=dtype).using(dtype)


def in_order(node: Node) -> list[Node]:
    return [*node.earlier, node] if isinstance(node, Step) else [node]


def leaves(node: Node) -> list[Leaf]:
    return [x for x in in_order(node) if not isinstance(x, Step)]


def with_gradient(node: Node) -> set[Node]:
    """Its parts that a gradient reaches."""
    reached = {node}
    for x in reversed(in_order(node)):
        if x in reached and isinstance(x, Step) and x.name != "stop_gradient":
            reached.update(x.inputs)
    return reached


def rows_of(operand: Operand, n_rows: int) -> mx.array:
    return operand.array if operand.row is None else operand.array.reshape(n_rows, *operand.row)


def evaluate(node: Node, known: dict[Node, mx.array], *, rounds: bool = True) -> mx.array:
    """Its value for the rows whose leaves are `known`, with or without half precision's steps."""
    values: dict[Node, mx.array] = {}

    def argument(x: Any, row: Shape | None) -> Any:
        if not isinstance(x, Node):
            return x
        y = values[x]
        is_other = row and not isinstance(x, Operand) and (shape := y.shape[1:]) != row
        is_whole = row and is_other and math.prod(shape) == math.prod(row)  # and not reduced
        return y.reshape(len(y), *row) if row and is_whole else y

    for x in in_order(node):
        if not isinstance(x, Step):
            dtype = x.dtype if isinstance(x, Operand) else x.source.head.dtype
            values[x] = known[x].astype(dtype) if rounds and dtype else known[x]
        elif x.fn is _cast and not rounds:
            values[x] = values[x.args[0]].astype(accumulator(x.args[1]))
        else:
            values[x] = x.fn(*[argument(arg, x.row) for arg in x.args])
    return values[node]


def _cast(x: mx.array, dtype: mx.Dtype) -> mx.array:
    return x.astype(dtype)


def _capped(z: mx.array, dtype: mx.Dtype, scale: float, softcap: float | None) -> mx.array:
    z = z.astype(mx.result_type(z, dtype))
    z = z if scale == 1 else z * scale
    return z if softcap is None else softcap * mx.tanh(z / softcap)


def _look_up(table: mx.array, ids: mx.array) -> mx.array:
    return table[mx.stop_gradient(ids[..., 0])]
