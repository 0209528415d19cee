"""The log-probabilities of K classes in each row, beside the row's other statistics."""

import mlx.core as mx

from .. import backends
from ..backends.composed import Slope, scale_and_cap
from ..backends.interface import ABSENT, IGNORED, INVALID, Backend, Rows, Statistics, accumulator
from ..compat.arithmetic import exp, nan_where, places, weigh
from ..compat.autodiff import Named, named, vjp
from .differentiable import EXACT, op
from .formula import as_terms, terms_of


def row_labels(ids: mx.array) -> mx.array:
    """From labels (..., K). A row counts unless all are ignored."""
    labels = mx.where((ids == IGNORED).all(-1), IGNORED, ABSENT)
    return mx.stop_gradient(mx.where((ids == INVALID).any(-1), INVALID, labels))


def terms(logits: mx.array, ids: mx.array, scale: float, softcap: float | None) -> Named:
    """The "logprob" (..., K) of the labels `ids`, and each row's "lse", "entropy" and "argmax"."""

    def rows(a: Named) -> Rows:
        asked = Rows(a["logits"], row_labels(a["ids"]), a["logits"].ndim - 1, scale, softcap)
        return asked._replace(with_entropy=True, with_argmax=True)

    def gathered(given: Rows, classes: mx.array, s: Statistics) -> tuple[mx.array, Slope]:
        """log(p) at each of the classes (..., K), and the slope of its z."""
        x = mx.take_along_axis(given.logits, mx.stop_gradient(classes), -1)
        is_read = given.labels[..., None] != IGNORED
        z, slope = scale_and_cap(
            mx.where(is_read, x, 0).astype(accumulator(x.dtype)), scale, softcap
        )
        log_p = (z - s.max[..., None]) - s.log_sum[..., None]
        return mx.where(is_read, log_p, 0) + nan_where(mx.isnan(s.score), z.dtype)[..., None], slope

    def forward(backend: Backend, a: Named) -> tuple[Named, Named]:
        s = backend.statistics(given := rows(a))
        log_p, _ = gathered(given, mx.maximum(a["ids"], 0), s)  # an ignored id reads class 0
        logprob = mx.where(a["ids"] == IGNORED, 0, log_p)
        return {"logprob": logprob} | terms_of(s, ["lse", "entropy"], given.labels), named(s)

    def gradient(backend: Backend, a: Named, saved: Named, c: Named, names: list[str]) -> Named:
        if backend is EXACT:
            return vjp(lambda a: forward(EXACT, a)[0], a, names, c)
        s, classes = Statistics(**saved), mx.maximum(a["ids"], 0)
        own = mx.where(a["ids"] == IGNORED, 0, c.get("logprob", mx.array(0, s.max.dtype)))
        of_row = {"lse": c.get("lse", 0) - own.sum(-1)} | {k: c[k] for k in c.keys() & {"entropy"}}
        dlogits = backend.gradient(given := rows(a), s, as_terms(of_row))

        # At the ids, terms cancel. So those elements are made again, and rounded only once.
        log_p, slope = gathered(given, classes, s)
        p = exp(log_p)
        dz = _summed_by_class(own, classes) + p * of_row["lse"][..., None]  # (..., K)
        if "entropy" in c:
            entropy = terms_of(s, ["entropy"])["entropy"][..., None]
            dz -= c["entropy"][..., None] * weigh(p, log_p + entropy)
        dz = mx.where(given.labels[..., None] == IGNORED, 0, dz * slope)
        return {"logits": mx.put_along_axis(dlogits, classes, dz.astype(dlogits.dtype), -1)}

    inputs = {"logits": logits, "ids": ids}
    return op(backends.select(rows(inputs)), inputs, forward, {("logits",): gradient}, ["logits"])


def logprob(logits: mx.array, ids: mx.array, scale: float, softcap: float | None) -> mx.array:
    """As a step of a recipe."""
    return terms(logits, ids, scale, softcap)["logprob"]


def _summed_by_class(x: mx.array, classes: mx.array) -> mx.array:
    """For each element of x (..., K), the sum of all in its row that have its class."""
    k, flat = x.shape[-1], x.reshape(-1, x.shape[-1])
    slots = places(classes.reshape(-1, k))[1] + k * mx.arange(len(flat))[:, None]
    return mx.zeros(flat.size, x.dtype).at[slots].add(flat)[slots].reshape(x.shape)
