"""What a back end is given and what it returns.

A back end reduces rows of logits to `Statistics`, and writes their gradient.
`composed.py` is the definition that the others are held to.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import mlx.core as mx

# A label is the index of the row's target, or one of these.
ABSENT = -1  # the row counts, but none of these classes is its target
IGNORED = -2  # not read; loss 0 and gradient 0
INVALID = -3  # not read; loss NaN and gradient NaN


class Rows(NamedTuple):
    """Rows of logits, and how to read them.

    The loss is taken of `z = scale * logits`, then of
    `softcap * tanh(z / softcap)` if there is a cap.

    With `mix = [keep, uniform]`, each class but the target also has the weight
    `q = class_weights * (keep * probabilities + uniform)`, in which missing class
    weights are 1 and missing probabilities 0. Without `mix` both are None.
    """

    logits: mx.array  # any strides; at least one row and one class
    labels: mx.array  # int32, shaped like the logits without `axis`
    axis: int  # not negative
    scale: float = 1.0
    softcap: float | None = None
    mix: mx.array | None = None  # (2,), in `accumulator(logits.dtype)`
    probabilities: mx.array | None = None  # shaped like the logits; float
    class_weights: mx.array | None = None  # (classes,), in the accumulator's dtype


class Statistics(NamedTuple):
    """Per row, in the accumulator's dtype. Sums are over all classes but the target.

    A row that is not read has the statistics of no classes, but for its score.
    """

    max: mx.array  # of z; at least the lowest finite number, so -inf merges as empty
    log_sum: mx.array  # log(sum(exp(z - max))); NaN if any z is NaN or +inf
    score: mx.array  # the target's z; ABSENT -inf, IGNORED 0, INVALID or +inf NaN
    qz_sum: mx.array | None = None  # sum(q * (max - z)), in which 0 * inf is 0
    q_sum: mx.array | None = None  # sum(q)


class Terms(NamedTuple):
    """The per-row quantities in which the loss is linear, or their coefficients.

    With `lse = logsumexp(z)`. A term that the loss does not use is None.
    """

    nll: mx.array | None  # lse - score
    spread: mx.array | None  # sum(q * (lse - z))
    lse_squared: mx.array | None


class Formula(NamedTuple):
    """The rest of the options, for a back end that can also run the step between its two."""

    reduction: str
    ignore_index: int | None  # within the range of the targets' dtype
    ignore_invalid: bool
    nll_factor: float  # what smoothing leaves on the target
    z_loss: float
    weights: mx.array | None
    class_weights: mx.array | None


class Backend(ABC):
    name: str

    @abstractmethod
    def statistics(self, rows: Rows) -> Statistics:
        """Read each row once."""

    @abstractmethod
    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        """The gradient of `sum(coefficients * terms)`, with the logits' shape and dtype.

        The statistics are those of whole rows, of which `rows` may be a shard.
        """

    def statistics_and_gradient(
        self, rows: Rows, coefficients: Terms
    ) -> tuple[Statistics, mx.array]:
        """Both, for whole rows. A back end may then reread each row while it is in the cache."""
        statistics = self.statistics(rows)
        return statistics, self.gradient(rows, statistics, coefficients)

    def runs_formula(self, logits: mx.array, axis: int) -> bool:
        """Whether to call `loss` and `loss_gradient`, and not the formula in MLX's ops."""
        return False

    def loss(self, rows: Rows, formula: Formula) -> list[mx.array]:
        """The reduced loss, then what `loss_gradient` needs. The labels are raw targets."""
        raise NotImplementedError

    def loss_gradient(
        self, rows: Rows, formula: Formula, cotangent: mx.array, *saved: mx.array
    ) -> mx.array:
        """The gradient of `sum(cotangent * loss)`, with the logits' shape and dtype."""
        raise NotImplementedError


def accumulator(dtype: mx.Dtype) -> mx.Dtype:
    """The dtype in which logits of `dtype` are reduced."""
    return mx.float64 if dtype == mx.float64 else mx.float32
