"""The statistics of a row from those of its parts, be they threadgroups or ranks."""

import mlx.core as mx

from ..arithmetic import exp, weigh
from .interface import Statistics


def merge(parts: Statistics) -> Statistics:
    """Merge along the first axis."""
    top = parts.max.max(0)
    rise = top - parts.max
    log_sum = mx.log(exp(parts.log_sum - rise).sum(0))
    score = parts.score.max(0)
    if parts.qz_sum is None or parts.q_sum is None:
        return Statistics(top, log_sum, score)
    qz_sum = (parts.qz_sum + weigh(parts.q_sum, rise)).sum(0)
    return Statistics(top, log_sum, score, qz_sum, parts.q_sum.sum(0))
