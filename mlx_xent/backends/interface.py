"""What a back end is given and what it returns.

A back end reduces `Rows` of logits to `Statistics`, or a `Pair` of them to a `Divergence`, and
writes their gradient. `composed.py` is the definition that the others are held to.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import mlx.core as mx

# A label is the index of the row's target, or one of these.
ABSENT = -1  # the row counts, but none of these classes is its target
IGNORED = -2  # not read; loss 0 and gradient 0
INVALID = -3  # not read; loss NaN and gradient NaN

NO_CLASS = 2**31 - 1  # the argmax of no classes; it loses every tie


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
    with_entropy: bool = False  # whether the statistics have `pz_sum`
    with_argmax: bool = False  # and `argmax`


class Statistics(NamedTuple):
    """Per row, in the accumulator's dtype. Sums are over all classes but the target.

    A row that is not read has the statistics of no classes, but for its score.
    Where `log_sum` is NaN, `max`, `pz_sum` and `argmax` may be anything.
    """

    max: mx.array  # of z; at least the lowest finite number, so -inf merges as empty
    log_sum: mx.array  # log(sum(exp(z - max))); NaN if any z is NaN or +inf
    score: mx.array  # the target's z; ABSENT -inf, IGNORED 0, INVALID or +inf NaN
    qz_sum: mx.array | None = None  # sum(q * (max - z)), in which 0 * inf is 0
    q_sum: mx.array | None = None  # sum(q)
    pz_sum: mx.array | None = None  # sum(exp(z - max) * (max - z)), in which 0 * inf is 0
    argmax: mx.array | None = None  # int32: the lowest class with z == max, or NO_CLASS


class Terms(NamedTuple):
    """The per-row quantities in which the loss is linear, or their coefficients.

    With `lse = logsumexp(z)`. A term that the loss does not use is None.

    With `p = softmax(z)`, the gradient of `lse` in z is `p`. That of the entropy is
    `p * ((shift - z) - sum(p * (shift - z)))`, where `shift = max(max, score)`. It is 0 where
    p is, and needs rows `with_entropy`.
    """

    nll: mx.array | None  # lse - score
    spread: mx.array | None  # sum(q * (lse - z))
    lse_squared: mx.array | None
    lse: mx.array | None = None
    entropy: mx.array | None = None  # -sum(p * log(p))


class Side(NamedTuple):
    """The logits of one model, read as in `Rows`."""

    logits: mx.array  # (..., classes); any float dtype and strides; not empty
    scale: float = 1.0
    softcap: float | None = None


class Pair(NamedTuple):
    """Rows of the same shape, with `q = softmax(student's z)` and `p = softmax(teacher's z)`.

    Without `beta` the value is `KL(p || m)` with `m = q`. With `0 < beta < 1` it is JS:
    `beta * KL(p || m) + (1 - beta) * KL(q || m)` with `m = beta * p + (1 - beta) * q`.

    - A class with probability 0 adds 0.
    - Sides with equal z give exactly 0, value and gradients, whatever their dtypes and strides.
      So both are summed in the same order, and no product is fused into their difference.
    - Rounding never makes the value negative.
    - A class that is -inf for the student alone makes KL inf, even if p underflows there. The
      student's gradient is then still `q - p`, and the teacher's is NaN in the whole row.
    - If either z has no softmax (a NaN, a +inf, or all -inf), the value and the whole row of
      both gradients are NaN.
    - A row whose mask is false is not read. Its value and gradients are 0 for any cotangent.
    """

    student: Side
    teacher: Side
    mask: mx.array | None = None  # bool, (...)
    beta: float | None = None


class Divergence(NamedTuple):
    """Per row, in the wider of the sides' accumulators. All are 0 in a row that is masked.

    With `a = teacher's z - teacher_max` and `b = student's z - student_max`,
    `log(p) = a - teacher_log_sum` and `log(q) = b - student_log_sum`.

    KL takes one read. With `P = sum(exp(a))` and `Q = sum(exp(b))` it is
    `sum(exp(a) * (a - b)) / P + log(Q / P)`. The rounding of P and Q is 1% of a KL of 1e-4, so
    `D = sum(exp(b) - exp(a))` is summed too, and the logarithm is `log1p(D / P)` if
    `|D| < P / 2`. When the running maxima rise by `da` and `db`, with `ca = exp(-da)` and
    `cb = exp(-db)`, the first sum S becomes `ca * S + (ca * P) * (db - da)`, or 0 if ca is, and
    D becomes `min(ca, cb) * D + (cb - ca) * (Q if cb > ca else P)`.

    JS takes a second read, once the normalizers are known; their errors cancel in its value.
    With `d = log(p) - log(q)`, `log(m / q)` is `log1p(beta * expm1(d))`, which has to keep its
    relative accuracy near `d = 0`.
    """

    value: mx.array
    student_max: mx.array
    student_log_sum: mx.array  # NaN on both sides if either has no softmax
    student_kl: mx.array  # KL(q || m)
    teacher_max: mx.array
    teacher_log_sum: mx.array
    teacher_kl: mx.array  # KL(p || m)


Wanted = tuple[bool, bool]  # the student's gradient, the teacher's; at least one
Gradients = tuple[mx.array | None, mx.array | None]  # like each side's logits, if wanted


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

    @abstractmethod
    def divergence(self, pair: Pair) -> Divergence:
        """Read the rows of both sides together."""

    @abstractmethod
    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: Wanted
    ) -> Gradients:
        """The gradients of `sum(cotangent * value)`. The cotangent is like the value.

        |    | in the student's z                         | in the teacher's z                   |
        | KL | q - p                                      | p * (log(p / m) - teacher_kl)        |
        | JS | (1 - beta) * q * (log(q / m) - student_kl) | beta * p * (log(p / m) - teacher_kl) |
        """

    def divergence_and_gradient(
        self, pair: Pair, cotangent: mx.array, wanted: Wanted
    ) -> tuple[Divergence, Gradients]:
        """Both. A back end may then reread each row while it is in the cache."""
        divergence = self.divergence(pair)
        return divergence, self.divergence_gradient(pair, divergence, cotangent, wanted)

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


def accumulator(*dtypes: mx.Dtype) -> mx.Dtype:
    """The dtype in which logits of these dtypes are reduced."""
    return mx.float64 if mx.float64 in dtypes else mx.float32
