"""The gradients of probability targets and class weights.

Few people want them, so they have no kernel. Their plain ops take up to 14 times the memory of
the logits that they read, and so they read a thirty-second at a time.
"""

from collections.abc import Collection

import mlx.core as mx

from .. import backends
from ..backends.interface import Rows, Statistics
from ..compat import autodiff
from ..compat.arithmetic import ceildiv
from ..compat.autodiff import Named, named
from ..compat.pacing import ALL, Pacer
from .formula import spread_term

_MAX_PARTS, _MIN_PART_BYTES = 32, 1 << 20


def gradients(
    rows: Rows,
    whole: Statistics | None,
    cotangent: mx.array,
    names: Collection[str],
    is_inner: bool = False,
) -> Named:
    """Those of `sum(cotangent * spread)`. If `rows` is a shard, `whole` has all shards'."""

    def spread(arrays: Named) -> Named:
        part = backends.reference.statistics(rows._replace(**arrays))  # type: ignore[arg-type]
        return {"spread": spread_term(part, whole or part)}

    return autodiff.vjp(spread, named(rows), names, {"spread": cotangent}, is_inner=is_inner)


def gradients_in_parts(
    rows: Rows, whole: Statistics | None, cotangent: mx.array, names: Collection[str]
) -> Named:
    """The same, in parts of the longest axis of the rows, and for no second derivative."""
    shape, n_parts = rows.labels.shape, min(rows.logits.nbytes // _MIN_PART_BYTES, _MAX_PARTS)
    if n_parts < 2 or not shape:
        return gradients(rows, whole, cotangent, names, is_inner=True)
    axis = shape.index(max(shape))
    size, pacer = ceildiv(shape[axis], n_parts), Pacer()
    grads = {name: mx.zeros_like(getattr(rows, name)) for name in names}
    for start in range(0, shape[axis], size):
        per_row = (*[slice(None)] * axis, slice(start, start + size))
        per_class = per_row if axis < rows.axis else (slice(None), *per_row)
        arrays = {
            k: x[per_class] for k, x in named(rows).items() if k in ("logits", "probabilities")
        }
        arrays |= {"labels": rows.labels[per_row], "cotangent": cotangent[per_row]}
        arrays = pacer.after(arrays, grads.values(), ALL)
        known = whole and Statistics(**{k: x[per_row] for k, x in named(whole).items()})
        given = arrays.pop("cotangent")
        found = gradients(rows._replace(**arrays), known, given, names, is_inner=True)  # type: ignore[arg-type]
        if "probabilities" in found:
            grads["probabilities"][per_class] = found["probabilities"]  # in place
        if "class_weights" in found:
            grads["class_weights"] += found["class_weights"]
    return grads
