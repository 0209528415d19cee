"""The back end in plain MLX ops. It is the reference for the others, and their fallback.

jvp, vmap and second derivatives differentiate this code. An operand that would make a derivative
NaN is therefore replaced before the op: a `where` after the op would mend only the value.

In the shapes, V is the number of classes and `...` stands for the axes that number the rows.
"""

import mlx.core as mx

from ..compat.arithmetic import accurate_sum, exp, log1p, nan_where, weighted
from .interface import (
    ABSENT,
    IGNORED,
    INVALID,
    NO_CLASS,
    Backend,
    Divergence,
    Pair,
    Rows,
    Side,
    SideGradients,
    Statistics,
    Terms,
    WantedSides,
    accumulator,
)
from .merge import entropy_parts

Slope = mx.array | float  # dz / dlogits

_MAX_EXPONENT = 64  # The exponential of this is still finite in float32.


class Composed(Backend):
    """The back end that needs no compiler. It makes several temporaries of the logits' size."""

    name = "composed"

    def statistics(self, rows: Rows) -> Statistics:
        z, _ = _z_and_slope(rows)  # (..., V)
        labels = rows.labels[..., None]  # (..., 1)
        is_target = labels == mx.arange(z.shape[-1])  # (..., V)
        is_left_out = mx.logical_or(is_target, _is_skipped(labels))

        other_z = mx.where(is_left_out, -mx.inf, z)
        row_max = _finite_max(other_z)  # (..., 1)
        exps = exp(other_z - row_max)
        exp_sum = accurate_sum(exps)  # (...)
        is_empty = exp_sum == 0
        log_sum = mx.where(is_empty, -mx.inf, mx.log(mx.where(is_empty, 1, exp_sum)))

        score = mx.where(is_target, z, 0).sum(-1)  # (...)
        score = mx.where(rows.labels == ABSENT, -mx.inf, score)
        has_no_loss = mx.logical_or(rows.labels == INVALID, score == mx.inf)
        score = score + nan_where(has_no_loss, z.dtype)

        qz_sum = q_sum = pz_sum = argmax = None
        if rows.mix is not None:
            q = mx.where(is_left_out, 0, _spread_weights(rows))
            qz_sum = accurate_sum(weighted(q, mx.where(is_left_out, 0, row_max - z)))
            q_sum = accurate_sum(q)
        if rows.with_entropy:
            pz_sum = accurate_sum(_multiply_or_zero(exps, row_max - z))
        if rows.with_argmax:
            tied_classes = mx.where(other_z == row_max, mx.arange(z.shape[-1]), NO_CLASS)
            argmax = tied_classes.min(-1) if z.size else mx.full(rows.labels.shape, NO_CLASS)
        return Statistics(row_max.squeeze(-1), log_sum, score, qz_sum, q_sum, pz_sum, argmax)

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        z, slope = _z_and_slope(rows)  # (..., V)
        labels = rows.labels[..., None]  # (..., 1), as is every other value per row
        is_target = labels == mx.arange(z.shape[-1])
        row_max = statistics.max[..., None]
        log_sum = statistics.log_sum[..., None]
        score = statistics.score[..., None]
        q_sum = _column_or_zero(statistics.q_sum)
        d_nll = _column_or_zero(coefficients.nll)
        d_spread = _column_or_zero(coefficients.spread)
        d_lse_squared = _column_or_zero(coefficients.lse_squared)
        d_lse = _column_or_zero(coefficients.lse)

        # The softmax is exps / exp_sum.
        shift = mx.stop_gradient(mx.maximum(row_max, score))
        others_exp = exp((row_max - shift) + log_sum)
        target_exp = exp(score - shift)
        exp_sum = others_exp + target_exp
        exps = exp(z - shift)

        # The spread and the squared lse depend on z through lse too.
        lse = shift + mx.log(exp_sum)
        d_lse = d_lse + d_spread * q_sum + 2 * d_lse_squared * lse
        dz = (d_nll + d_lse) / exp_sum * exps
        if rows.mix is not None:
            dz = dz - d_spread * _spread_weights(rows)
        # At the target, softmax - 1 is -others_exp / exp_sum, which does not cancel.
        target_dz = (d_lse * target_exp - d_nll * others_exp) / exp_sum
        dz = mx.where(is_target, target_dz, dz)
        if coefficients.entropy is not None:
            d_entropy = coefficients.entropy[..., None]
            _, mean_distance = entropy_parts(statistics)
            centered_distance = (shift - z) - mean_distance[..., None]
            dz = dz + d_entropy / exp_sum * _multiply_or_zero(exps, centered_distance)

        dlogits = mx.where(labels == IGNORED, 0, dz * slope)
        return mx.moveaxis(dlogits.astype(rows.logits.dtype), -1, rows.axis)

    def divergence(self, pair: Pair) -> Divergence:
        student_z, _ = _side_z_and_slope(pair.student, pair)  # (..., V)
        teacher_z, _ = _side_z_and_slope(pair.teacher, pair)
        student_max = _finite_max(student_z)  # (..., 1)
        teacher_max = _finite_max(teacher_z)
        student_shifted = student_z - student_max
        teacher_shifted = teacher_z - teacher_max
        student_sum = accurate_sum(exp(student_shifted))  # (...)
        teacher_sum = accurate_sum(exp(teacher_shifted))

        has_softmax = student_sum * teacher_sum > 0
        nan_if_no_softmax = nan_where(mx.logical_not(has_softmax), teacher_z.dtype)
        student_log_sum = mx.log(student_sum) + nan_if_no_softmax
        teacher_log_sum = mx.log(teacher_sum) + nan_if_no_softmax
        log_q = student_shifted - student_log_sum[..., None]
        log_p = teacher_shifted - teacher_log_sum[..., None]

        if pair.beta is None:
            student_kl = nan_if_no_softmax  # KL(q || q) is 0.
            teacher_kl = _kl(log_p, log_q)
            value = teacher_kl
        else:
            student_kl, teacher_kl = _kls_from_mixture(log_p, log_q, pair.beta)
            value = pair.beta * teacher_kl + (1 - pair.beta) * student_kl
        # Rounding may take the value below 0. This clamp leaves its derivatives as they are.
        value = value - mx.stop_gradient(mx.where(value < 0, value, 0))

        divergence = Divergence(
            value=value,
            student_max=student_max.squeeze(-1),
            student_log_sum=student_log_sum,
            student_kl=student_kl,
            teacher_max=teacher_max.squeeze(-1),
            teacher_log_sum=teacher_log_sum,
            teacher_kl=teacher_kl,
        )
        if pair.mask is None:
            return divergence
        return Divergence(*(mx.where(pair.mask, field, 0) for field in divergence))

    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: WantedSides
    ) -> SideGradients:
        student_z, student_slope = _side_z_and_slope(pair.student, pair)  # (..., V)
        teacher_z, teacher_slope = _side_z_and_slope(pair.teacher, pair)
        per_row = Divergence(*(field[..., None] for field in divergence))  # (..., 1)
        log_q = (student_z - per_row.student_max) - per_row.student_log_sum
        log_p = (teacher_z - per_row.teacher_max) - per_row.teacher_log_sum
        q, p = exp(log_q), exp(log_p)
        log_ratio = _log_ratio(log_p, log_q)

        beta = pair.beta
        if beta is None:
            # An infinite KL makes the teacher's gradient NaN in the whole row.
            kl = per_row.teacher_kl + nan_where(per_row.teacher_kl == mx.inf, p.dtype)
            student_dz = q - p
            teacher_dz = p * (log_ratio - kl)
        else:
            log_m_over_q = _log_mixture(log_ratio, beta, 1 - beta)
            log_m_over_p = _log_mixture(-log_ratio, 1 - beta, beta)
            student_dz = (beta - 1) * q * (log_m_over_q + per_row.student_kl)
            teacher_dz = -beta * p * (log_m_over_p + per_row.teacher_kl)

        def to_dlogits(dz: mx.array, slope: Slope, side: Side) -> mx.array:
            dlogits = cotangent[..., None] * dz * slope
            if pair.mask is not None:
                dlogits = mx.where(pair.mask[..., None], dlogits, 0)
            return dlogits.astype(side.logits.dtype)

        wants_student, wants_teacher = wanted
        return (
            to_dlogits(student_dz, student_slope, pair.student) if wants_student else None,
            to_dlogits(teacher_dz, teacher_slope, pair.teacher) if wants_teacher else None,
        )


def scale_and_cap(logits: mx.array, scale: float, softcap: float | None) -> tuple[mx.array, Slope]:
    """Return z, as `Rows` defines it, and its derivative in the logits."""
    z = logits if scale == 1 else logits * scale
    if softcap is None:
        return z, scale
    tanh = mx.tanh(z / softcap)
    return softcap * tanh, scale * (1 - tanh * tanh)


def _is_skipped(labels: mx.array) -> mx.array:
    """Return where the label is IGNORED or INVALID. The logits of such a row may be anything."""
    return labels < ABSENT


def _z_and_slope(rows: Rows) -> tuple[mx.array, Slope]:
    """Return z (..., V) in the accumulator's dtype, and its slope. A skipped row has z = 0."""
    logits = mx.moveaxis(rows.logits, rows.axis, -1)
    cleaned = mx.where(_is_skipped(rows.labels[..., None]), 0, logits)
    return scale_and_cap(cleaned.astype(accumulator(logits.dtype)), rows.scale, rows.softcap)


def _side_z_and_slope(side: Side, pair: Pair) -> tuple[mx.array, Slope]:
    """Return z (..., V) of one side of the pair, and its slope. A masked row has z = 0."""
    dtype = accumulator(pair.student.logits.dtype, pair.teacher.logits.dtype)
    is_valid = True if pair.mask is None else pair.mask[..., None]
    cleaned = mx.where(is_valid, side.logits, 0)
    return scale_and_cap(cleaned.astype(dtype), side.scale, side.softcap)


def _spread_weights(rows: Rows) -> mx.array:
    """Return the weights `q` that `Rows` defines, in a shape that broadcasts to (..., V)."""
    assert rows.mix is not None
    q = rows.mix[1]  # the uniform share
    if rows.probabilities is not None:
        keep = rows.mix[0]
        probabilities = mx.moveaxis(rows.probabilities, rows.axis, -1)
        q = q + keep * probabilities.astype(q.dtype)
    if rows.class_weights is not None:
        q = q * rows.class_weights
    return q


def _column_or_zero(per_row: mx.array | None) -> mx.array | int:
    """Return a value per row (...) as (..., 1), or 0 if it is missing."""
    return 0 if per_row is None else per_row[..., None]


def _finite_max(z: mx.array) -> mx.array:
    """Return each row's maximum (..., 1) as a constant, and at least the lowest finite number."""
    lowest = mx.full((*z.shape[:-1], 1), mx.finfo(z.dtype).min, z.dtype)
    if z.size == 0:
        return lowest
    return mx.stop_gradient(mx.maximum(lowest, z.max(-1, keepdims=True)))


def _multiply_or_zero(weight: mx.array, x: mx.array) -> mx.array:
    """Return `weight * x`, or 0 wherever the weight is 0, even if x is infinite or NaN."""
    return weight * mx.where(weight == 0, 0, x)


def _kl(log_p: mx.array, log_q: mx.array) -> mx.array:
    """Return `KL(p || q)` (...) from log-probabilities (..., V)."""
    q, p = exp(log_q), exp(log_p)
    log_ratio = _log_ratio(log_p, log_q)
    # Each term also gets q - p, which sums to 0. Then no term is negative, and the normalizers'
    # errors cancel. Where p and q are close, expm1 keeps the digits of their difference.
    is_close = mx.abs(log_ratio) < 1
    close_difference = p * mx.expm1(-mx.where(is_close, log_ratio, 0))
    q_minus_p = mx.where(is_close, close_difference, q - p)
    kl = accurate_sum(p * log_ratio + q_minus_p)
    # A class that only q rules out makes the KL infinite, even if p underflows there.
    is_infinite = mx.logical_and(log_q == -mx.inf, log_p > -mx.inf).any(-1)
    return kl + mx.where(is_infinite, mx.inf, 0)


def _kls_from_mixture(log_p: mx.array, log_q: mx.array, beta: float) -> tuple[mx.array, mx.array]:
    """Return `KL(q || m)` and `KL(p || m)` (...), with `m = beta * p + (1 - beta) * q`."""
    log_ratio = _log_ratio(log_p, log_q)
    log_m_over_q = _log_mixture(log_ratio, beta, 1 - beta)
    log_m_over_p = _log_mixture(-log_ratio, 1 - beta, beta)
    return -accurate_sum(exp(log_q) * log_m_over_q), -accurate_sum(exp(log_p) * log_m_over_p)


def _log_ratio(log_p: mx.array, log_q: mx.array) -> mx.array:
    """Return `log(p / q)`, kept finite where either is 0."""
    lowest = mx.array(mx.finfo(log_p.dtype).min, log_p.dtype)
    return mx.maximum(log_p, lowest) - mx.maximum(log_q, lowest)


def _log_mixture(x: mx.array, weight: float, complement: float) -> mx.array:
    """Return `log(weight * exp(x) + complement)`, where `weight + complement` is 1.

    A result near 0 comes from log1p, which keeps its digits. Any other is a log-sum-exp.
    """
    above_one = weight * mx.expm1(mx.minimum(x, _MAX_EXPONENT))
    is_near_zero = mx.logical_and(mx.abs(above_one) < 0.5, x < _MAX_EXPONENT)
    near_zero = log1p(mx.where(is_near_zero, above_one, 0))

    shift = mx.stop_gradient(mx.maximum(x, 0))
    elsewhere = shift + mx.log(weight * exp(x - shift) + complement * exp(-shift))
    return mx.where(is_near_zero, near_zero, elsewhere)
