"""A function of each row of some recipes. This is the way from every function into the loop."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..backends.interface import accumulator
from ..compat.arithmetic import accurate_sum, is_float, nan_where
from ..compat.autodiff import Arrays, Named, floats, with_vjp
from ..compat.objects import is_traced, uncompiled, untraced
from ..compat.pacing import platform
from ..heads.head import PER_ROW
from ..loop.chunks import Inputs, Kernel, RowFunction, Wanted, chunk_vjp
from ..loop.read import Projection, Read
from ..loop.stored import Chunking
from . import storage
from .recipe import Node, Operand, Recipe, Step, evaluate, leaves, rows_of, with_gradient


def map_rows(
    fn: RowFunction,
    sides: Sequence[Recipe],
    rows: Named,
    shared: Named | None = None,
    *,
    counts: mx.array | None = None,
    max_rows: int | None = None,
    total: bool = False,
) -> Named:
    """The outputs of `fn`, each shaped `(*leading, ...)`. If `total`, "value" is summed.

    `fn` gets each side's base, which is not yet scaled or capped. If all are stored and `fn` is
    ours, it gets them whole and as they are, under any transform.

    Args:
        sides: Recipes with the same leading shape.
        rows: `fn`'s arrays shaped `(*leading, ...)`.
        shared: Those that it gets whole.
        counts: Bool, shaped `leading`. `fn` has to give the other rows no gradient, and 0 unless
            it `fills` them.
        max_rows: A bound on the rows that count, beyond which floats are NaN and integers -1.
    """
    leading = sides[0].shape[:-1]
    if max_rows is not None and max_rows >= math.prod(leading):
        max_rows = None
    if fn.is_users or any(side.projections for side in sides):
        outputs = _Plan(fn, sides, rows, shared or {}, counts, max_rows, total).run()
    else:
        outputs = fn.forward([side.stored_base for side in sides], rows | (shared or {}))
        outputs |= {"value": accurate_sum(outputs["value"].flatten())} if total else {}
    if max_rows is None:
        return outputs
    too_many = mx.array(True) if counts is None else counts.sum() > max_rows
    # A factor, so that the gradients are NaN too.
    spoiled = {k: outputs[k] * (1 + nan_where(too_many, outputs[k].dtype)) for k in floats(outputs)}
    return {k: mx.where(too_many, -1, y) for k, y in outputs.items()} | spoiled


def by_chunks(recipe: Recipe, counts: mx.array | None = None) -> mx.array:
    """The values of a few classes, without those of the others."""
    return map_rows(_identity(recipe), [recipe.unfused()], {}, counts=counts)["values"]


def with_joint_gradient(recipe: Recipe, values: mx.array) -> mx.array:
    """Its stored values, whose gradient is summed with that of its reads before it is rounded."""
    plan = _Plan(_identity(recipe), [recipe.unfused()], {}, {}, None, None, False)
    flat = {"values": values.reshape(recipe.n_rows, *recipe.row)}
    return plan.read.standing_for(flat)["values"].reshape(recipe.shape)


def _identity(recipe: Recipe) -> RowFunction:
    dtype = recipe.dtype  # a view would keep its whole chunk
    forward = lambda z, _: {"values": mx.contiguous(z[0].astype(dtype))}  # noqa: E731
    return RowFunction(forward, has_value=False, cancels=["values"], fills=True)


class _Plan:
    """Flattens the rows, gathers those that count, and puts the loop's results back.

    A row of the loop's is `codebooks` of `fn`'s.
    """

    def __init__(
        self,
        fn: RowFunction,
        sides: Sequence[Recipe],
        rows: Named,
        shared: Named,
        counts: mx.array | None,
        max_rows: int | None,
        total: bool,
    ) -> None:
        self.leading, self.total = sides[0].shape[:-1], total
        self.may_give_logits = fn.kernel is None
        first = next((side for side in sides if side.projections), sides[0])
        self.n_rows, self.codebooks = n_rows, codebooks = first.n_rows, first.row[:-1]
        self.sides = sides = [_in_rows_of(first, side) for side in sides]
        owners = {leaf: side for side in reversed(sides) for leaf in leaves(side.base)}
        found = list(dict.fromkeys(leaf for side in sides for leaf in leaves(side.base)))
        self.owners = {leaf: owners[leaf] for leaf in found if isinstance(leaf, Projection)}
        operands = {i: leaf for i, leaf in enumerate(found) if isinstance(leaf, Operand)}

        live = {x for side in sides for x in with_gradient(side.base)}
        stopped = [i for i, p in enumerate(self.owners) if p not in live]

        names, n_axes = list(rows), len(self.leading)
        rows = {k: x.reshape(n_rows, *codebooks, *x.shape[n_axes:]) for k, x in rows.items()}
        rows |= {i: rows_of(x, n_rows) for i, x in operands.items() if x.row}
        shared = shared | {i: x.array for i, x in operands.items() if not x.row}
        projections = [side.replicated(p) for p, side in self.owners.items()]
        self.index = None
        if counts is not None:
            counts = mx.stop_gradient(counts).reshape(n_rows, *codebooks)
            rows["counts"] = counts = counts.any(1) if codebooks else counts
            if max_rows is not None and max_rows < n_rows:
                order = mx.argsort((~counts).astype(mx.int32))
                self.index = index = mx.stop_gradient(order[:max_rows])
                rows = {name: x[index] for name, x in rows.items()}
                pick = lambda x: x.reshape(n_rows, x.shape[-1])[index]  # noqa: E731
                projections = [p.picked(pick, max_rows) for p in projections]

        sizes = [_chunk(side, len(sides)) for side in sides]
        chunk_rows, chunk_bytes = min(n for n, _ in sizes), min(size for _, size in sizes)
        heads = [p.head(chunk_bytes) for p in projections]
        n = n_rows if self.index is None else len(self.index)
        inputs = Inputs(heads, rows, shared, n, chunk_rows, chunk_bytes)
        is_wide = None if first.settings.group else any(side.is_wide for side in sides)
        of_heads = _of_heads(fn, sides, list(self.owners), operands, names, codebooks, total)
        self.read = Read(of_heads, projections, inputs, is_wide, stopped)

    def run(self) -> Named:
        for watcher in filter(None, (p.source.watcher for p in self.owners)):
            watcher.was_read()
        if self.may_give_logits:
            for side in self.sides:
                agree_with_chunks(side, len(self.sides))
        dtype = accumulator(*(side.dtype for side in self.sides))
        outputs = self.read.run(self._ahead(), dtype, self.total)
        for name, y in outputs.items():
            if y.ndim and self.index is not None:
                y = mx.zeros((self.n_rows, *y.shape[1:]), y.dtype).at[self.index].add(y)
            rest = y.shape[1 + len(self.codebooks) :]
            outputs[name] = y.reshape(self.leading + rest) if y.ndim else y
        return outputs

    def _ahead(self) -> Wanted:
        """The gradients to precompute. A head's own are sums over rows, so they need a total."""
        fn, heads = self.read.fn, self.read.inputs.heads
        if not fn.has_value or (self.codebooks and not self.total):
            return Wanted()
        # The student is the first head that is told to, or else the first in training mode.
        told = [(i, side.settings.precompute) for i, side in enumerate(self.owners.values())]
        training = [(i, "all") for i, p in enumerate(self.owners) if p.source.is_training]
        for i, level in told + [(i, level) for i, level in training if told[i][1] is None]:
            is_safe = fn.slopes[i] is not None or heads[i].arrays["x"].dtype != mx.float16
            is_wanted = level in ("hidden", "all") and i not in self.read.stopped
            if is_wanted and is_safe and self._can_precompute():
                names = [*PER_ROW, *(heads[i].trained if level == "all" and self.total else ())]
                return Wanted(i, [name for name in floats(heads[i].arrays) if name in names])
        return Wanted()

    def _can_precompute(self) -> bool:
        """Whether a user's first output is a float per row, and captures nothing traced."""
        if not self.read.fn.is_users:
            return True
        heads, rows, shared, _, n, _ = self.read.inputs
        logits = [untraced(head.rows(lambda x: x[:n]).forward()[0]) for head in heads]
        arrays = {k: untraced(x) for k, x in ({k: x[:n] for k, x in rows.items()} | shared).items()}
        with uncompiled():
            value = self.read.fn.forward(logits, arrays)["value"]  # nothing is computed
        return value.ndim == 1 and is_float(value) and not is_traced(value)


def _of_heads(
    fn: RowFunction,
    sides: Sequence[Recipe],
    projections: list[Projection],
    operands: dict[int, Operand],
    per_row: list[Any],
    codebooks: tuple[int, ...],
    total: bool,
) -> RowFunction:
    """`fn` as the loop calls it: on each head's output, with the recipes' steps still to take."""

    def arguments(logits: Arrays, arrays: Named) -> tuple[Arrays, Named]:
        known: dict[Node, mx.array] = {leaf: arrays[i] for i, leaf in operands.items()}
        known |= dict(zip(projections, logits, strict=True))
        bases = [(_base(side, known), side.shape[-1]) for side in sides]
        flat = [z.reshape(len(z) * math.prod(codebooks), classes) for z, classes in bases]
        return flat, arrays | {name: arrays[name].flatten(0, 1) for name in per_row if codebooks}

    def forward(logits: Arrays, arrays: Named) -> Named:
        outputs = fn.forward(*arguments(logits, arrays))
        if codebooks:
            outputs = {name: mx.unflatten(y, 0, (-1, *codebooks)) for name, y in outputs.items()}
        return outputs | {"value": outputs["value"].sum(1)} if codebooks and total else outputs

    def read(logits: Arrays, arrays: Named, given: mx.array | None) -> tuple[Named, Any]:
        assert fn.kernel
        statistics, dlogits = fn.kernel.read(*arguments(logits, arrays), given)
        if given is not None and sides[0].base is not projections[0]:  # back through the masks
            masked = lambda *chunk: {"z": arguments(*chunk)[0][0]}  # noqa: E731
            dlogits = chunk_vjp(masked, logits, arrays, Wanted(0), {"z": dlogits})["logits"]
        return statistics, dlogits

    # What `fn` knows of a side holds for a head only if it reads that head once, masked at most.
    def side_of(p: Projection) -> int | None:
        users = [i for i, side in enumerate(sides) if p in leaves(side.base)]
        is_sole = len(users) == 1 and not codebooks
        return users[0] if is_sole and _unmasked(sides[users[0]].base) is p else None

    direct = [side_of(p) for p in projections]
    return fn._replace(
        forward=forward,
        kernel=Kernel(read, fn.kernel.finish) if fn.kernel and direct[:1] == [0] else None,
        operands=operands.keys() if projections else (),
        slopes=[dict[int | None, Any](enumerate(fn.slopes)).get(i) for i in direct],
    )


def _unmasked(node: Node) -> Node:
    """Without the casts and masks at its end, which make no gradient larger."""
    while isinstance(node, Step) and node.name in ("where", "_cast"):
        first, *others = [x for x in node.args if isinstance(x, Projection | Step)] or [node]
        if others or first is node:
            break
        node = first
    return node


def _base(side: Recipe, known: dict[Node, mx.array]) -> mx.array:
    """Its values, as the steps round them. If the heads' outputs are wide, its gradient is too."""
    if not isinstance(side.base, Step):
        return known[side.base]
    rounded = evaluate(side.base, known)
    if not side.is_half or any(known[p].itemsize <= 2 for p in side.projections):
        return rounded
    swap = with_vjp(lambda x, y: y.astype(x.dtype), lambda xy, g, _: (g, mx.zeros_like(xy[1])))
    return swap(evaluate(side.base, known, rounds=False), mx.stop_gradient(rounded))


def _in_rows_of(first: Recipe, side: Recipe) -> Recipe:
    """A side whose rows are not the first one's is stored."""
    if side.n_rows == first.n_rows:
        return side
    base = replace(side, node=side.base).values()
    leaf = Operand(base, (*first.row[:-1], side.shape[-1]))
    return Recipe(leaf, side.shape, base.dtype, first.n_rows, side.settings, leaf, base.dtype)


def agree_with_chunks(side: Recipe, n_sides: int = 1) -> None:
    """Before a pass that may hand out some of these logits, which could serve as thresholds."""
    if side.settings.group is None:  # A shard's array is never used.
        for projection in side.projections:
            storage.store_as_chunks(projection.source, _chunk(side, n_sides))


def can_agree_with_chunks(side: Recipe) -> bool:
    """Not if a head's stored output is already tied to a computation of another shape."""
    own = _chunk(side, 1).rows
    storages = [projection.source.storage for projection in side.projections]
    return not any(s.is_fixed or (s.chunking and s.chunking.rows != own) for s in storages)


def _chunk(side: Recipe, n_sides: int) -> Chunking:
    heads = [p.source.head for p in side.projections]
    row = max([h.classes * h.dtype.size for h in heads] or [side.width * side.dtype.size])
    size = side.settings.max_logit_bytes or default_chunk_bytes(row, n_sides)
    return Chunking(max(size // max(row, 1), 1), size)


def default_chunk_bytes(row_bytes: int, n_sides: int = 1) -> int:
    """Enough for the matmuls to outweigh reading the head."""
    rows = max(2048 // n_sides, 512) if platform() == "cuda" else 512
    return max(128 << 20, rows * row_bytes)


def fits_a_chunk(recipe: Recipe) -> bool:
    return recipe.n_rows <= _chunk(recipe, 1)[0]
