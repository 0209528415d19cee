"""Computes the `Terms` of a row's loss from its `Statistics`, and the loss from the terms.

The statistics leave the target out of their sums, so the log-sum-exp of a whole row is
`logaddexp(max + log_sum, score)`. Every array here has one value for each row.
"""

from collections.abc import Collection

import mlx.core as mx

from ..backends.interface import Statistics, Terms
from ..backends.merge import argmax_with_target, entropy_parts
from ..compat.arithmetic import logaddexp, weighted
from ..compat.autodiff import NamedArrays


def terms_from_statistics(
    statistics: Statistics, names: Collection[str], labels: mx.array | None = None
) -> NamedArrays:
    """Return the named `Terms` of whole rows.

    With `labels`, the result also has their "argmax", if the statistics have one.
    """
    terms = {}
    if "nll" in names:
        # Subtract first: added to a large maximum, log_sum would be rounded away.
        log_odds_against_target = (statistics.max - statistics.score) + statistics.log_sum
        terms["nll"] = logaddexp(log_odds_against_target, 0)
    if "spread" in names:
        terms["spread"] = spread_term(statistics, statistics)
    if "lse_squared" in names:
        terms["lse_squared"] = mx.square(_logsumexp(statistics))
    if "lse" in names:
        terms["lse"] = _logsumexp(statistics)
    if "entropy" in names:
        log_sum, mean_distance = entropy_parts(statistics)
        terms["entropy"] = log_sum + mean_distance
    if statistics.argmax is not None and labels is not None:
        terms["argmax"] = argmax_with_target(statistics, labels)
    return terms


def spread_term(part: Statistics, whole: Statistics) -> mx.array:
    """Return `sum(q * (lse - z))` over a part of each row, such as a shard, or over all of it."""
    assert part.qz_sum is not None and part.q_sum is not None
    # The sum splits into sum(q * (part.max - z)) + sum(q) * (lse - part.max).
    lse_above_max = logaddexp(whole.log_sum, whole.score - whole.max)
    if part is not whole:
        lse_above_max = lse_above_max + (whole.max - part.max)
    # In a part with no classes that distance is huge, and the gradient of q_sum would overflow.
    is_empty = mx.logical_and(part.q_sum == 0, part.log_sum == -mx.inf)
    return part.qz_sum + part.q_sum * mx.where(is_empty, 0, lse_above_max)


def row_losses(terms: NamedArrays, coefficients: NamedArrays) -> mx.array:
    """Return each row's loss: the sum of its terms times their coefficients."""
    products = [weighted(coefficient, terms[name]) for name, coefficient in coefficients.items()]
    return sum(products[1:], start=products[0])  # A start of 0 would add an op.


def terms_from_dict(arrays: NamedArrays) -> Terms:
    """Return the arrays that are named like `Terms`, with None for each one that is missing."""
    return Terms(*(arrays.get(name) for name in Terms._fields))


def _logsumexp(statistics: Statistics) -> mx.array:
    return logaddexp(statistics.max + statistics.log_sum, statistics.score)
