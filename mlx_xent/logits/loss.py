"""Cross-entropy as a row function of a recipe: of whole rows, or of one rank's shard."""

import math
from typing import Any

import mlx.core as mx

from .. import backends
from ..backends.interface import IGNORED, Rows, Statistics
from ..compat.autodiff import Arrays, Named, named
from ..heads.head import largest
from ..loop.chunks import Kernel, RowFunction
from ..rows.cross_entropy import differentiable_terms
from ..rows.objective import Objective
from ..rows.options import Options
from ..rows.ranks import Shard
from ..rows.terms import row_losses, terms_from_dict, terms_from_statistics
from .reading import map_rows
from .recipe import Recipe


def loss_of_rows(
    logits: Recipe, objective: Objective, shard: Shard, whole: Statistics | None = None
) -> mx.array:
    """The reduced loss. `whole` are the statistics of all shards, if the caller has them."""
    if whole is None and not shard.is_whole:
        whole = shard.merge_across_ranks(
            shard_statistics(logits, objective, shard), objective.labels
        )
    reader, coefficients = _Reader(logits, objective, shard), objective.coefficients()
    known, names = named(whole) if whole else {}, list(coefficients)
    known_names = list(known)

    def forward(chunks: Arrays, a: Named) -> Named:
        whole = Statistics(**{name: a[name] for name in known_names}) if known_names else None
        terms = differentiable_terms(reader.rows(chunks[0], a), names, whole)
        return {"value": row_losses(terms, {name: a[name] for name in names})}

    def read(chunks: Arrays, a: Named, cotangent: mx.array | None) -> tuple[Named, Any]:
        scaled = {} if cotangent is None else {name: cotangent * a[name] for name in names}
        return read_rows(reader.rows(chunks[0], a), scaled)

    def finish(statistics: Named, a: Named) -> Named:
        terms = terms_from_statistics(Statistics(**statistics), names)
        return {"value": row_losses(terms, {name: a[name] for name in names})}

    kernel = Kernel(read, finish) if not whole and reader.first_cap is None else None
    # Only a softmax is left for the mean to stand in for, if no other class has a target weight.
    sparse = None if objective.has_spread else logits.sparse_share
    fn = RowFunction(forward, kernel, [reader.slope(coefficients)], sparse=sparse)
    # With known statistics, the forward pass has no logits at hand.
    side = logits.with_settings(precompute="none") if whole else logits
    total = objective.options.reduction != "none"
    outputs = reader.map(fn, side, coefficients | known, total)
    return objective.divide_if_mean(outputs["value"])


def read_rows(rows: Rows, coefficients: Named) -> tuple[Named, mx.array | None]:
    """Their statistics, and from the same read the gradient of these `Terms`, if there are any."""
    backend = backends.select(rows)
    if not coefficients:
        return named(backend.statistics(rows)), None
    statistics, dlogits = backend.statistics_and_gradient(rows, terms_from_dict(coefficients))
    return named(statistics), dlogits


def mlx_loss(
    logits: Recipe, targets: mx.array, weights: mx.array | None = None, **options: Any
) -> mx.array:
    """The loss by MLX's rules, of this rank's classes."""
    return _loss(logits, wrapped(targets, logits.shape[-1]), weights, ignore_index=None, **options)


def masked_loss(logits: Recipe, targets: mx.array, mask: mx.array) -> mx.array:
    """`mlx_loss` of each row, with logits of 0 where `mask` is false."""
    classes = logits.shape[-1]
    targets = mx.stop_gradient(mx.where(mask, wrapped(targets, classes), -1))
    return mx.where(mask, _loss(logits, targets, None, ignore_index=-1), math.log(classes))


def _loss(logits: Recipe, targets: mx.array, weights: mx.array | None, **options: Any) -> mx.array:
    *leading, classes = logits.shape
    given = Options(**options), targets, weights
    objective = Objective.from_arguments(logits.shape, logits.dtype, len(leading), classes, *given)
    return loss_of_rows(logits, objective, Shard(classes, classes))


def wrapped(targets: mx.array, classes: int) -> mx.array:
    """In MLX a negative target wraps, and one outside the classes reads some other number.

    People mask that row's loss afterwards, so it has to be finite.
    """
    targets = targets.astype(mx.int64)
    targets = mx.where(targets < 0, targets + classes, targets)
    return mx.stop_gradient(mx.clip(targets, 0, classes - 1))


def shard_statistics(logits: Recipe, objective: Objective, shard: Shard) -> Statistics:
    """Those of this shard's classes, as constants."""
    reader = _Reader(logits, objective, shard)

    def forward(chunks: Arrays, a: Named) -> Named:
        return read_rows(reader.rows(mx.stop_gradient(chunks[0]), a), {})[0]

    found = reader.map(RowFunction(forward, has_value=False), logits, {})
    return Statistics(**{name: mx.stop_gradient(x) for name, x in found.items()})


class _Reader:
    """How a back end is to read the head's output: the objective's `Rows`, a chunk at a time."""

    def __init__(self, logits: Recipe, objective: Objective, shard: Shard) -> None:
        rows = shard.localize(objective.rows(objective.labels))  # a chunk will be the logits
        self.counts, self.max_rows = objective.labels != IGNORED, objective.options.max_rows
        self.arrays = {name: x for name, x in named(rows).items() if name != "logits"}
        self.classes, self.is_stored = shard.classes, not logits.projections
        self.is_float16 = any(p.source.hidden.dtype == mx.float16 for p in logits.projections)
        self.axis, self.scale, self.softcap = rows.axis, logits.scale * rows.scale, rows.softcap
        self.total_scale, self.first_cap = self.scale, None
        # A kernel takes one scale and one cap.
        if logits.softcap and rows.softcap:
            self.first_cap, self.scale = (logits.scale, logits.softcap), rows.scale
        elif logits.softcap and rows.scale:
            self.softcap = logits.softcap * abs(rows.scale)

    def rows(self, z: mx.array, a: Named) -> Rows:
        if self.first_cap:
            scale, cap = self.first_cap
            z = cap * mx.tanh(z.astype(mx.result_type(z.dtype, mx.float32)) * (scale / cap))
        given: dict[str, Any] = {name: a[name] for name in Rows._fields if name in a}
        axis = self.axis if self.is_stored else 1
        return Rows(z, axis=axis, scale=self.scale, softcap=self.softcap, **given)

    def map(self, fn: RowFunction, logits: Recipe, rows: Named, total: bool = False) -> Named:
        shared = {k: x for k, x in self.arrays.items() if k in ("mix", "class_weights")}
        rows = rows | {k: x for k, x in self.arrays.items() if k not in shared}
        return map_rows(
            fn, [logits], rows, shared, counts=self.counts, max_rows=self.max_rows, total=total
        )

    def slope(self, coefficients: Named) -> mx.array | float | None:
        """A bound on a row's `sum(abs(dlogits))`, which only float16 needs."""
        if not self.is_float16:
            return None
        a, scale = self.arrays, abs(self.total_scale)
        q_sum = largest(a["class_weights"]) if "class_weights" in a else 1
        if "probabilities" in a:
            q_sum *= 1 + largest(mx.abs(a["probabilities"]).astype(mx.float32).sum(-1))
        lse = min(self.softcap or math.inf, 65504 * scale) + 32
        bounds = {"nll": 1, "spread": q_sum, "lse_squared": lse}
        return 2 * scale * sum(largest(c) * bounds[name] for name, c in coefficients.items())
