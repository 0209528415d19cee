"""How the rows of a `Logits` are made: a head's output, then steps that treat each row on its own.

For `(head(hidden).astype(mx.float32) / 0.7 + bias)`, the recipe is this graph:

    Projection -> cast -> divide -> add <- Operand(bias)

Replaying it on a chunk of the projection gives that chunk of the logits. A step's `fn` captures
nothing and each array is an `Operand`, so that packing.py can take a recipe through a transform.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..arguments import LARGEST
from ..backends.interface import accumulator
from ..loop.chunking import ChunkSize, default_chunk_bytes
from ..loop.head_call import Projection
from ..rows import ranks
from ..steps import Node, Step, in_order, leaves, reached, replay, run_once
from .settings import Settings

Shape = tuple[int, ...]

_FLOATS = {mx.float16, mx.bfloat16, mx.float32, mx.float64}


@dataclass(frozen=True, eq=False)
class Operand(Node):
    """An array in a recipe, such as a bias, a mask or a temperature. It is a leaf.

    Attributes:
        array: One in half precision is held in float32, where several reads' gradients are summed.
        row_shape: The shape of its part for each row, or None if all rows get it whole.
        dtype: The dtype that the user gave, to which a replay casts it back.
        is_columns: Whether it has the logits of some classes, such as those of added tokens. It is
            then likely to be differentiated along with the hidden states.
    """

    array: mx.array
    row_shape: Shape | None = None
    dtype: mx.Dtype | None = None
    is_columns: bool = False

    def for_rows(self, n_rows: int) -> mx.array:
        """Return the array as (n_rows, *row_shape), or as it is if all rows share it."""
        return self.array if self.row_shape is None else self.array.reshape(n_rows, *self.row_shape)


Leaf = Projection | Operand


@dataclass(frozen=True, eq=False)
class Recipe:
    """A graph whose last node has `n_rows` rows, which one after another fill `shape`.

    A row is usually the last axis. If that has been reshaped into *codebooks*, as audio models do,
    a row has several vectors of classes. The recipe of stored logits is a single `Operand`.

    Attributes:
        base: An earlier node, from which the fused kernels can start. Apart from rounding, `node`
            is `softcap * tanh(scale * base / softcap)`, and the kernels do that part themselves.
        dtypes: The float dtypes of all its steps and operands.
        forgotten: The attributes of `Logits` that it no longer knows, because it is stored.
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
    dtypes: frozenset[mx.Dtype] = frozenset()
    forgotten: tuple[str, ...] = ()

    @staticmethod
    def of_leaf(leaf: Leaf, shape: Shape, dtype: mx.Dtype, settings: Settings) -> "Recipe":
        n_rows = math.prod(shape[:-1])
        return Recipe(leaf, shape, dtype, n_rows, settings, leaf, dtype).with_dtypes(dtype)

    @staticmethod
    def of_stored(logits: mx.array, settings: Settings) -> "Recipe":
        leaf = Operand(logits, logits.shape[-1:])
        return Recipe.of_leaf(leaf, logits.shape, logits.dtype, settings)

    # What it is made of.

    @cached_property
    def projections(self) -> list[Projection]:
        """Its heads' outputs. Stored logits have none."""
        return [leaf for leaf in leaves(self.node) if isinstance(leaf, Projection)]

    @property
    def has_full_precision(self) -> bool:
        return any(dtype.size > 2 for dtype in self.dtypes)

    @property
    def has_half_precision(self) -> bool:
        return any(dtype.size <= 2 for dtype in self.dtypes)

    @property
    def sparse_share(self) -> float | None:
        """The `sparse_gradient` that a loss may use.

        A second head may be an unknown adapter, whose hidden states carry a weight's gradient.
        """
        return self.settings.sparse_gradient if len(self.projections) == 1 else None

    # Its shape.

    @property
    def row_size(self) -> int:
        return math.prod(self.shape) // self.n_rows if self.n_rows else self.shape[-1]

    @property
    def row_shape(self) -> Shape:
        """Either (classes,) or (codebooks, classes)."""
        classes = self.shape[-1]
        return (classes,) if self.row_size == classes else (self.row_size // classes, classes)

    @property
    def n_row_axes(self) -> int | None:
        """How many leading axes number the rows, or None if codebooks are flattened into them."""
        for n in reversed(range(len(self.shape))):
            if math.prod(self.shape[:n]) == self.n_rows:
                return n
        return None

    @property
    def is_narrow(self) -> bool:
        """Whether it has at most half of a head's classes."""
        return any(0 < 2 * self.row_size <= p.call.head.classes for p in self.projections)

    def chunk_size(self, n_logits: int = 1) -> ChunkSize:
        """Return the chunk size of a pass that reads `n_logits` recipes, this one among them."""
        heads = [projection.call.head for projection in self.projections]
        sizes = [head.classes * head.dtype.size for head in heads]
        row_bytes = max(sizes, default=self.row_size * self.dtype.size)
        given = self.settings.max_logit_bytes
        n_bytes = given or default_chunk_bytes(row_bytes, n_logits)
        return ChunkSize(max(n_bytes // max(row_bytes, 1), 1), n_bytes, is_default=given is None)

    def fits_in_pass_of(self, other: "Recipe") -> bool:
        """Whether a pass over `other` has these rows, and all these heads' outputs, at hand."""
        has_same_rows = (self.shape[:-1], self.n_rows) == (other.shape[:-1], other.n_rows)
        has_same_group = self.settings.group is other.settings.group
        return has_same_rows and has_same_group and set(self.projections) <= set(other.projections)

    # New recipes.

    def operand(self, x: mx.array, dtype: mx.Dtype | None = None) -> Node:
        """Return a node for `x`, which broadcasts to this shape, as a chunk will need it.

        If `x` has been widened already, pass the `dtype` that it had.
        """
        dtype = dtype or x.dtype
        if dtype in _FLOATS:
            x = x.astype(accumulator(dtype))
        *x_leading, width = (1,) * (len(self.shape) - x.ndim) + x.shape
        leading = self.shape[:-1]
        codebooks = self.row_shape[:-1]
        n_vectors = math.prod(x_leading)
        if n_vectors == 1:
            return Operand(x.reshape(width), None, dtype)
        if width > 1 and n_vectors < math.prod(leading):
            # Several rows share each vector. A look-up avoids broadcasting them to the full size.
            table = Operand(x.reshape(n_vectors, width), None, dtype)
            ids = mx.broadcast_to(mx.arange(n_vectors).reshape(*x_leading, 1), (*leading, 1))
            return Step(_look_up, (table, Operand(ids, (*codebooks, 1))))
        return Operand(mx.broadcast_to(x, (*leading, width)), (*codebooks, width), dtype)

    def then(self, step: Step, dtype: mx.Dtype) -> "Recipe":
        """Return the recipe with one more step, which the kernels cannot take over."""
        return replace(self, node=step, dtype=dtype).with_dtypes(dtype).with_scale_and_cap_applied()

    def with_scale_and_cap_applied(self) -> "Recipe":
        """Return the recipe with `node` as its base, so a row function gets finished logits."""
        return replace(self, base=self.node, base_dtype=self.dtype, scale=1.0, softcap=None)

    def cast(self, dtype: mx.Dtype) -> "Recipe":
        if dtype == self.dtype:
            return self
        if dtype not in _FLOATS or self.dtype not in _FLOATS:
            return self.then(Step(mx.array.astype, (self.node, dtype)), dtype)
        step = Step(cast_float, (self.node, dtype))
        after = replace(self, node=step, dtype=dtype).with_dtypes(dtype)
        # The kernels widen the base anyway, so they can skip a cast that rounds nothing.
        is_exact = mx.result_type(self.base_dtype, dtype) == dtype
        can_skip = is_exact and accumulator(dtype) == accumulator(self.base_dtype)
        return after if can_skip else after.with_scale_and_cap_applied()

    def scaled(self, step: Step, factor: float) -> "Recipe":
        """Return the recipe with a step that multiplies by a positive number."""
        scale = self.scale * factor
        softcap = None if self.softcap is None else self.softcap * factor
        if not all(1 / LARGEST < x < LARGEST for x in (scale, softcap or 1)):
            return self.then(step, self.dtype)
        return replace(self, node=step, scale=scale, softcap=softcap)

    def tanh(self, step: Step) -> "Recipe":
        """Return the recipe with a tanh, which is a cap of 1. The kernels take only one cap."""
        before = self if self.softcap is None else self.with_scale_and_cap_applied()
        return replace(before, node=step, softcap=1.0)

    def with_scale_and_cap(self, scale: float, softcap: float | None) -> "Recipe":
        """Return the recipe with this scale and cap in place of its own."""
        if (scale, softcap) == (self.scale, self.softcap):
            return self
        step = Step(_scale_and_cap, (self.base, self.dtype, scale, softcap))
        return replace(self, node=step, scale=scale, softcap=softcap)

    def with_dtypes(self, *dtypes: mx.Dtype) -> "Recipe":
        """Return the recipe, noting that arrays of these dtypes have had a part in it."""
        return replace(self, dtypes=self.dtypes.union(x for x in dtypes if x in _FLOATS))

    def with_settings(self, **settings: Any) -> "Recipe":
        return replace(self, settings=self.settings._replace(**settings))

    def with_leaves(self, change: Callable[[Any], Leaf], shape: Shape, n_rows: int) -> "Recipe":
        """Return the same steps on other leaves, such as a selection of each one's rows."""
        old_leaves = dict.fromkeys([*leaves(self.node), *leaves(self.base)])
        copies: dict[Node, Any] = {leaf: change(leaf) for leaf in old_leaves}

        def copy_step(step: Step, args: list[Any]) -> Step:
            return Step(step.fn, tuple(args), step.row_shape, step.options)

        node = replay(self.node, copies, copy_step)
        base = replay(self.base, copies, copy_step)
        return replace(self, node=node, base=base, shape=shape, n_rows=n_rows)

    # Its values.

    def whole_array(self, *, calls_the_head: bool = False) -> mx.array:
        """Return all the logits at once, from each head's whole output or a new call of it."""
        values: dict[Node, mx.array] = {}
        for leaf in leaves(self.node):
            if isinstance(leaf, Operand):
                values[leaf] = leaf.for_rows(self.n_rows) if self.projections else leaf.array
            elif calls_the_head:
                assert isinstance(leaf, Projection)
                values[leaf] = self.replicated(leaf).head().logits()
            else:
                assert isinstance(leaf, Projection)
                values[leaf] = leaf.whole_output()
        logits = compute(self.node, values)
        return logits.reshape(self.shape) if self.projections else logits

    def whole_base(self) -> mx.array:
        """Return all the logits at once, before their scale and cap."""
        if isinstance(self.base, Operand):
            return self.base.array
        return replace(self, node=self.base).whole_array()

    def replicated(self, projection: Projection) -> Projection:
        """With a group, every rank has these hidden states, and their gradient is summed."""
        group = self.settings.group
        if group is None:
            return projection
        return projection.select(
            lambda x: ranks.sum_gradient_over_ranks(x, group), projection.n_rows
        )


def compute(node: Node, leaf_values: dict[Node, mx.array], *, rounds: bool = True) -> mx.array:
    """Replay a recipe's steps on some rows of its leaves.

    Without `rounds`, values stay in float32 where the steps would cast them to half precision.
    """
    values: dict[Node, mx.array] = {}
    for leaf in in_order(node):
        if isinstance(leaf, Operand):
            dtype = leaf.dtype
        elif isinstance(leaf, Projection):
            dtype = leaf.call.head.dtype
        else:
            continue
        value = leaf_values[leaf]
        if rounds and dtype and dtype != value.dtype:
            value = value.astype(dtype)
        values[leaf] = value

    def run(step: Step, args: list[Any]) -> mx.array:
        if step.fn is cast_float and not rounds:
            x, dtype = args
            return x.astype(accumulator(dtype))
        return run_once(run_step, step, args)

    return replay(node, values, run)


def run_step(step: Step, args: list[Any]) -> mx.array:
    """Run a step on some rows (n, ...) of its arguments."""
    if step.row_shape:
        for i, arg in enumerate(step.args):
            if isinstance(arg, Step | Projection):
                args[i] = _in_row_shape(args[i], step.row_shape)
    return step.run(args)


def reached_by_gradient(node: Node) -> set[Node]:
    return reached(node, lambda step: [] if step.name == "stop_gradient" else step.inputs)


def _in_row_shape(x: mx.array, row_shape: Shape) -> mx.array:
    """Split or join a chunk's codebooks. An array whose rows have been reduced stays as it is."""
    needs_reshape = x.shape[1:] != row_shape and math.prod(x.shape[1:]) == math.prod(row_shape)
    return x.reshape(len(x), *row_shape) if needs_reshape else x


# These are the functions of steps.


def cast_float(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """Cast from one float dtype to another. Other modules recognise this step."""
    return x.astype(dtype)


def _scale_and_cap(z: mx.array, dtype: mx.Dtype, scale: float, softcap: float | None) -> mx.array:
    z = z.astype(mx.result_type(z, dtype))
    if scale != 1:
        z = z * scale
    return z if softcap is None else softcap * mx.tanh(z / softcap)


def _look_up(table: mx.array, ids: mx.array) -> mx.array:
    return table[mx.stop_gradient(ids[..., 0])]
