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
    if parts.gap is None or parts.mass is None:
        return Statistics(top, log_sum, score)
    gap = (parts.gap + weigh(parts.mass, rise)).sum(0)
    return Statistics(top, log_sum, score, gap, parts.mass.sum(0))
