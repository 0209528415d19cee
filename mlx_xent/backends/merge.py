"""Combines the `Statistics` of parts of a row into those of the whole row.

A part is what one GPU threadgroup or one rank has reduced. The target is a part too, since
`Statistics` leave it out of every sum.
"""

import mlx.core as mx

from ..compat.arithmetic import exp, logaddexp, weighted
from .interface import IGNORED, NO_CLASS, Statistics


def merge_statistics(parts: Statistics) -> Statistics:
    """Merge statistics (parts, ...) into those of whole rows (...).

    Each part's `argmax` has to count from the start of the whole row.
    """
    row_max = parts.max.max(0)
    max_gap = row_max - parts.max  # (parts, ...)
    exp_sums = exp(parts.log_sum - max_gap)  # each part's sum(exp(z - row_max))
    log_sum = mx.log(exp_sums.sum(0))
    score = parts.score.max(0)  # A part without the target has -inf.

    qz_sum = q_sum = pz_sum = argmax = None
    if parts.qz_sum is not None and parts.q_sum is not None:
        qz_sum = (parts.qz_sum + weighted(parts.q_sum, max_gap)).sum(0)
        q_sum = parts.q_sum.sum(0)
    if parts.pz_sum is not None:
        pz_sum = (exp(-max_gap) * parts.pz_sum + weighted(exp_sums, max_gap)).sum(0)
    if parts.argmax is not None:
        argmax = mx.where(max_gap == 0, parts.argmax, NO_CLASS).min(0)
    return Statistics(row_max, log_sum, score, qz_sum, q_sum, pz_sum, argmax)


def entropy_parts(statistics: Statistics) -> tuple[mx.array, mx.array]:
    """Return `lse - max(z)` and `sum(p * (max(z) - z))`, which add up to the entropy.

    Both are over all classes, the target included.
    """
    assert statistics.pz_sum is not None
    row_max = mx.stop_gradient(mx.maximum(statistics.max, statistics.score))
    others_gap = row_max - statistics.max
    target_gap = row_max - statistics.score
    others_log_sum = statistics.log_sum - others_gap
    log_sum = logaddexp(others_log_sum, -target_gap)

    others_exp = exp(others_log_sum)
    target_exp = exp(-target_gap)
    rescaled_pz_sum = exp(-others_gap) * statistics.pz_sum
    # A gap whose weight is 0 may be infinite.
    others_distance = others_exp * mx.where(others_exp == 0, 0, others_gap)
    target_distance = target_exp * mx.where(target_exp == 0, 0, target_gap)
    pz_sum = rescaled_pz_sum + others_distance + target_distance
    return log_sum, pz_sum / (others_exp + target_exp)


def argmax_with_target(statistics: Statistics, labels: mx.array) -> mx.array:
    """Return the argmax over all classes: 0 in an ignored row, and -1 in one with no softmax."""
    assert statistics.argmax is not None
    target_ties = statistics.score == statistics.max
    target_wins = statistics.score > statistics.max
    argmax = mx.where(target_ties, mx.minimum(statistics.argmax, labels), statistics.argmax)
    argmax = mx.where(target_wins, labels, argmax)

    has_nan = mx.isnan(statistics.log_sum + statistics.score)
    has_no_softmax = mx.logical_or(has_nan, argmax == NO_CLASS)
    argmax = mx.where(has_no_softmax, -1, argmax)
    argmax = mx.where(labels == IGNORED, 0, argmax)
    return mx.stop_gradient(argmax)
