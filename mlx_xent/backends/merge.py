"""The statistics of a row from those of its parts, be they threadgroups or ranks."""

import mlx.core as mx

from ..compat.arithmetic import exp, logaddexp, weigh
from .interface import IGNORED, NO_CLASS, Statistics


def merge(parts: Statistics) -> Statistics:
    """Merge along the first axis. Each `argmax` counts from the start of the whole row."""
    top = parts.max.max(0)
    rise = top - parts.max
    sums = exp(parts.log_sum - rise)
    whole = Statistics(top, mx.log(sums.sum(0)), parts.score.max(0))
    if parts.qz_sum is not None and parts.q_sum is not None:
        qz_sum = (parts.qz_sum + weigh(parts.q_sum, rise)).sum(0)
        whole = whole._replace(qz_sum=qz_sum, q_sum=parts.q_sum.sum(0))
    if parts.pz_sum is not None:
        whole = whole._replace(pz_sum=(exp(-rise) * parts.pz_sum + weigh(sums, rise)).sum(0))
    if parts.argmax is not None:
        whole = whole._replace(argmax=mx.where(rise == 0, parts.argmax, NO_CLASS).min(0))
    return whole


def with_target(s: Statistics) -> tuple[mx.array, mx.array]:
    """Over all classes, `lse - max(z)` and `sum(p * (max(z) - z))`. They add up to the entropy."""
    assert s.pz_sum is not None
    top = mx.stop_gradient(mx.maximum(s.max, s.score))
    rise, below = top - s.max, top - s.score
    log_sum = logaddexp(s.log_sum - rise, -below)
    rest, own = exp(s.log_sum - rise), exp(-below)
    # A distance that has no weight may be infinite.
    rise_of_rest, below = mx.where(rest == 0, 0, rise), mx.where(own == 0, 0, below)
    pz_sum = exp(-rise) * s.pz_sum + rest * rise_of_rest + own * below
    return log_sum, pz_sum / (rest + own)


def argmax_with_target(s: Statistics, labels: mx.array) -> mx.array:
    """Over all classes. It is 0 in an ignored row, and -1 in one that has no softmax."""
    assert s.argmax is not None
    ties = mx.where(s.score == s.max, mx.minimum(s.argmax, labels), s.argmax)
    argmax = mx.where(s.score > s.max, labels, ties)
    no_softmax = mx.logical_or(mx.isnan(s.log_sum + s.score), argmax == NO_CLASS)
    return mx.stop_gradient(mx.where(labels == IGNORED, 0, mx.where(no_softmax, -1, argmax)))
