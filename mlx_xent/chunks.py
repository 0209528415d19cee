"""One pass over the rows, with only a chunk of their logits alive at a time.

The loop knows heads, chunks, pacing and gradients, and nothing about any loss. Its arrays go by
the key `(owner, name)`, where the owner is the index of a head, or FN for the row function. Its
outputs and their cotangents go by the same kind of key.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import mlx.core as mx

from . import autodiff, weight_sum
from .arithmetic import ceildiv
from .autodiff import Named
from .heads import FLOAT16_ROOM, PER_ROW, Head, largest, power_of_two
from .pacing import ALL, FEW, MANY, Pacer
from .weight_sum import WeightSum

FN, COTANGENT, OUTPUT = -1, -2, -3
Key = tuple[int, str]
Arrays = list[mx.array]

_TILE = 64  # rows; matmuls work in whole tiles


class RowFunction(NamedTuple):
    """What to compute from each head's output (n, V), which is not yet scaled or capped."""

    # (logits, arrays) -> outputs with a row per row. Only the gradient of the one named "value"
    # can be precomputed, if it is shaped (n,).
    forward: Callable[[Arrays, Named], Named]
    # (logits, arrays, cotangent of "value") -> the outputs and the gradient of logits[0], from
    # fewer reads than autodiff would take.
    with_gradient: Callable[[Arrays, Named, mx.array], tuple[Named, mx.array]] | None = None
    # For each head, a bound on a row's sum(abs(dlogits)) under cotangents up to 1, or None.
    # With it, float16 gradients use the dtype's range. Without, they are never precomputed.
    slopes: Sequence[mx.array | float | None] = ()
    # Whether a second pass may find other outputs, which then have to be compared with the first's.
    may_change: bool = False


def owned(arrays: Named, owner: int) -> Named:
    return {name: x for (i, name), x in arrays.items() if i == owner}


def keyed(arrays: Named, owner: int) -> Named:
    return {(owner, name): x for name, x in arrays.items()}


class Loop:
    """`fn` over chunks of the heads' logits. `rows` names those of its arrays that are chunked."""

    def __init__(
        self, fn: RowFunction, heads: list[Head], rows: Collection[str], max_bytes: list[int]
    ) -> None:
        self.fn, self.max_bytes = fn, max_bytes
        self.heads = [Head({}, head.quantization) for head in heads]
        self.per_row = [(i, k) for i, head in enumerate(heads) for k in PER_ROW if k in head.arrays]
        self.per_row += [(FN, name) for name in rows]
        sizes = zip(heads, max_bytes, strict=True)
        most = min(size // max(head.classes * head.dtype.size, 1) for head, size in sizes)
        self.chunks = _slices(len(heads[0].arrays["x"]), max(most, 1))
        weight = heads[0].arrays.get("weight")
        self.pacer = Pacer(None if weight is None else mx.stop_gradient(weight))

    def sweep(
        self, inputs: Named, wanted: Collection[Key], cotangents: Named, after: Arrays
    ) -> tuple[Named, dict[Key, Arrays]]:
        """The outputs, unless the pass comes `after` them and need not check them, and gradients.

        A gradient is in parts: one per chunk if it has a row per token, else one per block of
        classes.
        """
        sides = sorted({i for i, _ in wanted if i != FN})
        free = [(i, "logits") for i in sides] + [k for k in wanted if k[0] == FN]
        dw = {i: WeightSum(*self._sizes(inputs, i)) for i in sides if self._dense(i) in wanted}
        between = ALL if any(total.is_wide for total in dw.values()) else MANY
        outputs, grads, step = list[Named](), defaultdict[Key, Arrays](list), after

        for rows in self.chunks:
            # The cotangents wait too: a gather's gradient needs nothing else, not even the logits.
            chunk = {k: inputs[k][rows] for k in self.per_row}
            chunk |= keyed({name: c[rows] for name, c in cotangents.items()}, COTANGENT)
            first = {k: x for k, x in chunk.items() if k[1] == "x" or k[0] == COTANGENT}
            chunk = inputs | chunk | self._after(first, step, between)

            heads = [self._head(chunk, i, wanted) for i in range(len(self.heads))]
            logits, products = zip(*(head.forward() for head in heads), strict=True)  # (n, V)
            chunk |= self._after({(i, "logits"): z for i, z in enumerate(logits)}, logits, FEW)
            found, new = self._row_function(chunk, free)

            new, dproducts = self._after(new, new.values(), FEW), {}  # dlogits (n, V)
            for i in sides:
                names = [name for owner, name in wanted if owner == i]
                own, dproducts[i] = heads[i].backward(products[i], new.pop((i, "logits")), names)
                new |= keyed(own, i)  # dx (n, H), and the small sums
            for k, g in new.items():
                grads[k] = [*grads[k], g] if k in self.per_row else [sum(grads[k], g)]
            step = [grads[k][-1] for k in new]
            if not after or self.fn.may_change:
                step += found.values()
                outputs.append(found)
            for i, total in dw.items():  # (V, H)
                step = total.add(heads[i], dproducts[i], step)

        # Whichever result is evaluated first, all the chunks are then done with.
        joined = {name: mx.concatenate([o[name] for o in outputs]) for name in found if outputs}
        sums = {self._dense(i): total.parts for i, total in dw.items()}
        return self.pacer.after(joined, step, 0), dict(grads) | sums

    def finished(self, key: Key, parts: Arrays, factor: mx.array, inputs: Named) -> mx.array:
        """A gradient from its parts, times `factor` (a scalar, or one per row), rounded once."""
        if key[0] != FN and key == self._dense(key[0]):
            return weight_sum.finished(parts, factor, *self._sizes(inputs, key[0]))
        if factor.ndim:
            factor = factor.reshape(-1, *[1] * (inputs[key].ndim - 1))
        return (mx.concatenate(parts) * factor).astype(inputs[key].dtype)

    def unit_cotangent(self, inputs: Named) -> Named:
        """Ones for "value", or nothing if that is not a float per row. Nothing is computed."""
        chunk = inputs | {k: inputs[k][self.chunks[0]] for k in self.per_row}
        for i in range(len(self.heads)):
            chunk[i, "logits"] = self._head(chunk, i).forward()[0]
        value = self._row_function(chunk, [])[0].get("value")
        if value is None or value.ndim != 1 or not mx.issubdtype(value.dtype, mx.floating):
            return {}
        return {"value": mx.ones(len(inputs[0, "x"]), value.dtype)}

    def float16_scale(
        self, inputs: Named, wanted: Collection[Key], cotangents: Named
    ) -> mx.array | None:
        """The factor for the cotangents that takes float16 gradients to the top of their range."""
        sides = {i for i, _ in wanted if i != FN and inputs[i, "x"].dtype == mx.float16}
        slopes = dict(enumerate(self.fn.slopes))
        if not sides or any(slopes.get(i) is None for i in sides):
            return None
        bound = mx.stack([self._head(inputs, i).amplification() * slopes[i] for i in sides]).max()  # type: ignore[operator]
        bound *= sum(largest(mx.where(mx.isfinite(c), c, 0)) for c in cotangents.values())
        # In a long chunk, leave room to scale the other factor of a sum over its rows.
        room = min(FLOAT16_ROOM, 2.0**29 / self.chunks[0].stop)
        return mx.stop_gradient(power_of_two(room / bound.astype(mx.float32)))

    def _row_function(self, chunk: Named, free: list[Key]) -> tuple[Named, Named]:
        """A chunk's outputs, and the gradients of its `free` arrays."""
        outputs, cotangents = dict[str, mx.array](), owned(chunk, COTANGENT)

        def arguments(chunk: Named) -> tuple[Arrays, Named]:
            return [chunk[i, "logits"] for i in range(len(self.heads))], owned(chunk, FN)

        def forward(chunk: Named) -> Named:
            outputs.update(self.fn.forward(*arguments(chunk)))
            return outputs

        if not free:
            return forward(chunk), {}
        if self.fn.with_gradient and free == [(0, "logits")] and list(cotangents) == ["value"]:
            outputs, dlogits = self.fn.with_gradient(*arguments(chunk), cotangents["value"])
            return outputs, {(0, "logits"): dlogits}
        return outputs, autodiff.vjp(forward, chunk, free, cotangents)

    def _after(self, arrays: Named, step: Collection[mx.array], tasks: int) -> Named:
        return self.pacer.after(arrays, step, tasks if len(self.chunks) > 1 else 0)

    def _dense(self, i: int) -> Key:
        return i, self.heads[i].dense

    def _sizes(self, inputs: Named, i: int) -> tuple[Head, int, int, Pacer]:
        return self._head(inputs, i), len(self.chunks), self.max_bytes[i], self.pacer

    def _head(self, chunk: Named, i: int, wanted: Collection[Key] = ()) -> Head:
        arrays = owned(chunk, i)
        if (FN, "counts") in chunk and any(k[0] == i and k not in self.per_row for k in wanted):
            # In a sum over the rows, a NaN would get past its row's gradient of 0.
            arrays["x"] = mx.where(chunk[FN, "counts"][:, None], arrays["x"], 0)
        return self.heads[i].updated(arrays)


def _slices(n_rows: int, most: int) -> list[slice]:
    """As few chunks as fit, of about the same size."""
    tile = _TILE if most >= _TILE else 1
    n_tiles = max(ceildiv(n_rows, tile), 1)
    n_chunks = 1 if n_rows <= most else ceildiv(n_tiles, most // tile)
    size = ceildiv(n_tiles, n_chunks) * tile
    return [slice(start, start + size) for start in range(0, max(n_rows, 1), size)]
