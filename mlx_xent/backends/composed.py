"""The back end in plain MLX ops: the reference, and what jvp and vmap go through.

So an operand that would make a derivative NaN is replaced before the op, not after it.
"""

import mlx.core as mx

from ..compat.arithmetic import accurate_sum, exp, log1p, nan_where, weigh
from .interface import (
    ABSENT,
    IGNORED,
    INVALID,
    NO_CLASS,
    Backend,
    Divergence,
    Gradients,
    Pair,
    Rows,
    Side,
    Statistics,
    Terms,
    Wanted,
    accumulator,
)
from .merge import with_target

Slope = mx.array | float  # dz / dlogits


class Composed(Backend):
    name = "composed"

    def statistics(self, rows: Rows) -> Statistics:
        labels, z, _, is_target = _read(rows)
        left_out = mx.logical_or(is_target, labels < ABSENT)
        others = mx.where(left_out, -mx.inf, z)
        top = _max(others)
        weights = exp(others - top)
        total = accurate_sum(weights)
        log_sum = mx.where(total == 0, -mx.inf, mx.log(mx.where(total == 0, 1, total)))

        score = mx.where(is_target, z, 0).sum(-1)
        score = mx.where(rows.labels == ABSENT, -mx.inf, score)
        score = score + nan_where(mx.logical_or(rows.labels == INVALID, score == mx.inf), z.dtype)
        found = Statistics(top.squeeze(-1), log_sum, score)
        if rows.mix is not None:
            q = mx.where(left_out, 0, _spread(rows))
            qz_sum = accurate_sum(weigh(q, mx.where(left_out, 0, top - z)))
            found = found._replace(qz_sum=qz_sum, q_sum=accurate_sum(q))
        if rows.with_entropy:
            found = found._replace(pz_sum=accurate_sum(_times(weights, top - z)))
        if rows.with_argmax:
            tied = mx.where(others == top, mx.arange(z.shape[-1]), NO_CLASS)
            argmax = tied.min(-1) if z.size else mx.full(rows.labels.shape, NO_CLASS)
            found = found._replace(argmax=argmax)
        return found

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        labels, z, slope, is_target = _read(rows)
        top, log_sum, score, _, q_sum = (0 if s is None else s[..., None] for s in statistics[:5])
        nll, spread, lse_squared, lse, entropy = (
            0 if c is None else c[..., None] for c in coefficients
        )

        shift = mx.stop_gradient(mx.maximum(top, score))
        rest, own = exp((top - shift) + log_sum), exp(score - shift)
        total, weights = rest + own, exp(z - shift)
        d_lse = lse + spread * q_sum + 2 * lse_squared * (shift + mx.log(total))
        grad = (nll + d_lse) / total * weights
        if rows.mix is not None:
            grad = grad - spread * _spread(rows)
        # At the target, softmax - 1 is -rest / total, which does not cancel.
        grad = mx.where(is_target, (d_lse * own - nll * rest) / total, grad)
        if coefficients.entropy is not None:
            mean = with_target(statistics)[1][..., None]
            grad = grad + entropy / total * _times(weights, (shift - z) - mean)
        grad = mx.where(labels == IGNORED, 0, grad * slope)
        return mx.moveaxis(grad.astype(rows.logits.dtype), -1, rows.axis)

    def divergence(self, pair: Pair) -> Divergence:
        (student, _), (teacher, _) = _read_pair(pair)
        student_max, teacher_max = _max(student), _max(teacher)
        b, a = student - student_max, teacher - teacher_max
        q_sum, p_sum = accurate_sum(exp(b)), accurate_sum(exp(a))
        no_softmax = nan_where(mx.logical_not(q_sum * p_sum > 0), a.dtype)
        student_log_sum, teacher_log_sum = mx.log(q_sum) + no_softmax, mx.log(p_sum) + no_softmax
        log_q, log_p = b - student_log_sum[..., None], a - teacher_log_sum[..., None]
        q, p, log_ratio = exp(log_q), exp(log_p), _log_ratio(log_p, log_q)

        if pair.beta is None:
            # q - p sums to 0. With it no term is negative, and the normalizers' errors cancel.
            near = mx.abs(log_ratio) < 1
            excess = mx.where(near, p * mx.expm1(-mx.where(near, log_ratio, 0)), q - p)
            forbidden = mx.logical_and(log_q == -mx.inf, log_p > -mx.inf).any(-1)
            value = accurate_sum(p * log_ratio + excess) + mx.where(forbidden, mx.inf, 0)
            student_kl, teacher_kl = no_softmax, value
        else:
            student_kl = -accurate_sum(q * _log_mixture(log_ratio, pair.beta, 1 - pair.beta))
            teacher_kl = -accurate_sum(p * _log_mixture(-log_ratio, 1 - pair.beta, pair.beta))
            value = pair.beta * teacher_kl + (1 - pair.beta) * student_kl
        value = value - mx.stop_gradient(mx.where(value < 0, value, 0))
        found = [value, student_max.squeeze(-1), student_log_sum, student_kl]
        found += [teacher_max.squeeze(-1), teacher_log_sum, teacher_kl]
        return Divergence(*(x if pair.mask is None else mx.where(pair.mask, x, 0) for x in found))

    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: Wanted
    ) -> Gradients:
        (student, student_slope), (teacher, teacher_slope) = _read_pair(pair)
        d = Divergence(*(x[..., None] for x in divergence))
        log_q = (student - d.student_max) - d.student_log_sum
        log_p = (teacher - d.teacher_max) - d.teacher_log_sum
        q, p, log_ratio = exp(log_q), exp(log_p), _log_ratio(log_p, log_q)
        if (beta := pair.beta) is None:
            kl = d.teacher_kl + nan_where(d.teacher_kl == mx.inf, p.dtype)
            d_student, d_teacher = q - p, p * (log_ratio - kl)
        else:
            d_student = (beta - 1) * q * (_log_mixture(log_ratio, beta, 1 - beta) + d.student_kl)
            d_teacher = -beta * p * (_log_mixture(-log_ratio, 1 - beta, beta) + d.teacher_kl)

        def of_logits(d_z: mx.array, slope: Slope, side: Side) -> mx.array:
            grad = cotangent[..., None] * d_z * slope
            if pair.mask is not None:
                grad = mx.where(pair.mask[..., None], grad, 0)
            return grad.astype(side.logits.dtype)

        return (
            of_logits(d_student, student_slope, pair.student) if wanted[0] else None,
            of_logits(d_teacher, teacher_slope, pair.teacher) if wanted[1] else None,
        )


def transform(x: mx.array, scale: float, softcap: float | None) -> tuple[mx.array, Slope]:
    z = x if scale == 1 else x * scale
    if softcap is None:
        return z, scale
    tanh = mx.tanh(z / softcap)
    return softcap * tanh, scale * (1 - tanh * tanh)


def _read(rows: Rows) -> tuple[mx.array, mx.array, Slope, mx.array]:
    """The labels, z, its slope and where the target is, all with the classes last."""
    labels = rows.labels[..., None]
    logits = mx.moveaxis(rows.logits, rows.axis, -1)
    x = mx.where(labels < ABSENT, 0, logits).astype(accumulator(logits.dtype))
    z, slope = transform(x, rows.scale, rows.softcap)
    return labels, z, slope, labels == mx.arange(z.shape[-1])


def _read_pair(pair: Pair) -> list[tuple[mx.array, Slope]]:
    """z and its slope, for the student and for the teacher."""
    dtype = accumulator(pair.student.logits.dtype, pair.teacher.logits.dtype)
    counts = True if pair.mask is None else pair.mask[..., None]
    return [
        transform(mx.where(counts, logits, 0).astype(dtype), scale, softcap)
        for logits, scale, softcap in (pair.student, pair.teacher)
    ]


def _spread(rows: Rows) -> mx.array:
    assert rows.mix is not None
    q = rows.mix[1]
    if rows.probabilities is not None:
        probabilities = mx.moveaxis(rows.probabilities, rows.axis, -1)
        q = q + rows.mix[0] * probabilities.astype(q.dtype)
    return q if rows.class_weights is None else q * rows.class_weights


def _max(z: mx.array) -> mx.array:
    """(..., 1), and at least the lowest finite number."""
    lowest = mx.full((*z.shape[:-1], 1), mx.finfo(z.dtype).min, z.dtype)
    return mx.stop_gradient(mx.maximum(lowest, z.max(-1, keepdims=True))) if z.size else lowest


def _times(weight: mx.array, x: mx.array) -> mx.array:
    """`weight * x`, which is 0 wherever the weight is."""
    return weight * mx.where(weight == 0, 0, x)


def _log_ratio(log_p: mx.array, log_q: mx.array) -> mx.array:
    """`log(p / q)`, kept finite where either is 0."""
    lowest = mx.array(mx.finfo(log_p.dtype).min, log_p.dtype)
    return mx.maximum(log_p, lowest) - mx.maximum(log_q, lowest)


def _log_mixture(x: mx.array, weight: float, rest: float) -> mx.array:
    """`log(weight * exp(x) + rest)` for weights that sum to 1, with its digits when near 0."""
    change = weight * mx.expm1(mx.minimum(x, 64))
    near = mx.logical_and(mx.abs(change) < 0.5, x < 64)
    top = mx.stop_gradient(mx.maximum(x, 0))
    far = top + mx.log(weight * exp(x - top) + rest * exp(-top))
    return mx.where(near, log1p(mx.where(near, change, 0)), far)
