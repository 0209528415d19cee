"""The back end in plain MLX ops: the reference, and what jvp and vmap go through."""

import mlx.core as mx

from ..arithmetic import accurate_sum, exp, nan_where, weigh
from .interface import ABSENT, IGNORED, INVALID, Backend, Rows, Statistics, Terms, accumulator


class Composed(Backend):
    name = "composed"

    def statistics(self, rows: Rows) -> Statistics:
        labels, z, _, is_target = _read(rows)
        left_out = mx.logical_or(is_target, labels < ABSENT)
        others = mx.where(left_out, -mx.inf, z)
        top = mx.full(labels.shape, mx.finfo(z.dtype).min, z.dtype)
        if z.size:
            top = mx.stop_gradient(mx.maximum(top, others.max(-1, keepdims=True)))
        total = accurate_sum(exp(others - top))
        # The inner where keeps the derivative finite.
        log_sum = mx.where(total == 0, -mx.inf, mx.log(mx.where(total == 0, 1, total)))

        score = mx.where(is_target, z, 0).sum(-1)
        score = mx.where(rows.labels == ABSENT, -mx.inf, score)
        score = score + nan_where(mx.logical_or(rows.labels == INVALID, score == mx.inf), z.dtype)
        if rows.mix is None:
            return Statistics(top.squeeze(-1), log_sum, score)
        q = mx.where(left_out, 0, _spread(rows))
        qz_sum = accurate_sum(weigh(q, mx.where(left_out, 0, top - z)))
        return Statistics(top.squeeze(-1), log_sum, score, qz_sum, accurate_sum(q))

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        labels, z, slope, is_target = _read(rows)
        top, log_sum, score, _, q_sum = (0 if s is None else s[..., None] for s in statistics)
        nll, spread, lse_squared = (0 if c is None else c[..., None] for c in coefficients)

        shift = mx.stop_gradient(mx.maximum(top, score))
        rest, own = exp((top - shift) + log_sum), exp(score - shift)
        total = rest + own
        pull = spread * q_sum + 2 * lse_squared * (shift + mx.log(total))
        grad = (nll + pull) / total * exp(z - shift)
        if rows.mix is not None:
            grad = grad - spread * _spread(rows)
        # At the target, softmax - 1 is -rest / total, which does not cancel.
        grad = mx.where(is_target, (pull * own - nll * rest) / total, grad)
        grad = mx.where(labels == IGNORED, 0, grad * slope)
        return mx.moveaxis(grad.astype(rows.logits.dtype), -1, rows.axis)


def _read(rows: Rows) -> tuple[mx.array, mx.array, mx.array | float, mx.array]:
    """The labels, z, dz/dlogits and where the target is, all with the classes last."""
    labels = rows.labels[..., None]
    logits = mx.moveaxis(rows.logits, rows.axis, -1)
    z = mx.where(labels < ABSENT, 0, logits).astype(accumulator(logits.dtype))
    slope: mx.array | float = rows.scale
    if rows.scale != 1:
        z = z * rows.scale
    if rows.softcap is not None:
        tanh = mx.tanh(z / rows.softcap)
        z, slope = rows.softcap * tanh, rows.scale * (1 - tanh * tanh)
    return labels, z, slope, labels == mx.arange(z.shape[-1])


def _spread(rows: Rows) -> mx.array:
    assert rows.mix is not None
    q = rows.mix[1]
    if rows.probabilities is not None:
        probabilities = mx.moveaxis(rows.probabilities, rows.axis, -1)
        q = q + rows.mix[0] * probabilities.astype(q.dtype)
    return q if rows.class_weights is None else q * rows.class_weights
