"""What a back end is given and what it returns.

A back end reduces `Rows` of logits to `Statistics`, or a `Pair` of them to a `Divergence`, and
writes their gradient. `composed.py` is the definition that the others are held to.

A row is the logits of one position, and a class is one column. The accumulator is the dtype in
which a row is reduced: see `accumulator`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import mlx.core as mx

# A label is the index of the row's target, or one of these.
ABSENT = -1  # The row counts, but none of these classes is its target.
IGNORED = -2  # The row is skipped. Its loss and its gradient are 0.
INVALID = -3  # The row is skipped. Its loss and its gradient are NaN.

NO_CLASS = 2**31 - 1  # The argmax of no classes, which loses every tie.


class Rows(NamedTuple):
    """Rows of logits, with their labels and all else that a back end needs to reduce them.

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
    with_argmax: bool = False  # whether the statistics have `argmax`

    def float_statistics(self) -> list[str]:
        """Return the names of the float fields that the `Statistics` of these rows have.

        The GPU packs them in this order, which `store_statistics` in its Metal source repeats.
        """
        names = ["max", "log_sum", "score"]
        if self.mix is not None:
            names += ["qz_sum", "q_sum"]
        if self.with_entropy:
            names.append("pz_sum")
        return names


class Statistics(NamedTuple):
    """What a back end reduces each row to, in the accumulator's dtype.

    The maximum and the sums are over all classes but the target, so a tiny loss keeps its digits.
    A skipped row has the statistics of no classes, except for its score.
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

    Here `lse = logsumexp(z)`. A term that the loss does not use is None.

    With `p = softmax(z)`, the gradient of `lse` in z is `p`. That of the entropy is
    `p * ((shift - z) - sum(p * (shift - z)))`, where `shift = max(max, score)`. It is 0 where
    p is, and needs rows `with_entropy`.
    """

    nll: mx.array | None  # lse - score
    spread: mx.array | None  # sum(q * (lse - z)): the loss on the classes but the target
    lse_squared: mx.array | None  # the term of the z-loss
    lse: mx.array | None = None
    entropy: mx.array | None = None  # -sum(p * log(p))


class Side(NamedTuple):
    """The logits of one model in a `Pair`. The scale and the cap give z, as in `Rows`."""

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
    - A row whose mask is false is skipped. Its value and gradients are 0 for any cotangent.
    """

    student: Side
    teacher: Side
    mask: mx.array | None = None  # bool, (...)
    beta: float | None = None


class Divergence(NamedTuple):
    """What a back end reduces each row of a `Pair` to: the value, and what its gradient needs.

    The fields are in the wider of the sides' accumulators. All are 0 in a row that is masked.

    With `a = teacher's z - teacher_max` and `b = student's z - student_max`,
    `log(p) = a - teacher_log_sum` and `log(q) = b - student_log_sum`.

    KL takes one scan. With `P = sum(exp(a))` and `Q = sum(exp(b))` it is
    `sum(exp(a) * (a - b)) / P + log(Q / P)`. The rounding of P and Q is 1% of a KL of 1e-4, so
    `D = sum(exp(b) - exp(a))` is summed too, and the logarithm is `log1p(D / P)` if
    `|D| < P / 2`. When the running maxima rise by `da` and `db`, with `ca = exp(-da)` and
    `cb = exp(-db)`, the first sum S becomes `ca * S + (ca * P) * (db - da)`, or 0 if ca is, and
    D becomes `min(ca, cb) * D + (cb - ca) * (Q if cb > ca else P)`.

    JS takes a second scan, once the normalizers are known; their errors cancel in its value.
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


# Whether the student's gradient is wanted, and whether the teacher's is. At least one is.
WantedSides = tuple[bool, bool]
# The student's gradient and the teacher's. Each is like its side's logits, or None if not wanted.
SideGradients = tuple[mx.array | None, mx.array | None]


class Formula(NamedTuple):
    """The options that turn `Statistics` into a reduced loss, for a back end that does that too.

    The kernels then repeat `rows/objective.py`, whose MLX ops cost more on small shapes.
    """

    reduction: str
    ignore_index: int | None  # within the range of the targets' dtype
    ignore_invalid: bool  # whether a target outside the classes is IGNORED, and not INVALID
    nll_factor: float  # what smoothing leaves on the target
    z_loss: float
    weights: mx.array | None  # one for each row
    class_weights: mx.array | None  # (classes,)


class Backend(ABC):
    """An implementation of the kernels. Callers treat its methods as not differentiable."""

    name: str  # what `mlx_xent.backend()` returns

    @abstractmethod
    def statistics(self, rows: Rows) -> Statistics:
        """Return the statistics of each row, from one scan of it."""

    @abstractmethod
    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        """Return the gradient of `sum(coefficients * terms)`, with the logits' shape and dtype.

        The statistics are those of whole rows, of which `rows` may be a shard.
        """

    def statistics_and_gradient(
        self, rows: Rows, coefficients: Terms
    ) -> tuple[Statistics, mx.array]:
        """Return `statistics` and `gradient` of whole rows.

        A back end may override this to scan each row again while it is in the cache.
        """
        statistics = self.statistics(rows)
        return statistics, self.gradient(rows, statistics, coefficients)

    @abstractmethod
    def divergence(self, pair: Pair) -> Divergence:
        """Return the divergence of each row, scanning both sides together."""

    @abstractmethod
    def divergence_gradient(
        self, pair: Pair, divergence: Divergence, cotangent: mx.array, wanted: WantedSides
    ) -> SideGradients:
        """Return the gradients of `sum(cotangent * value)`. The cotangent is like the value.

        |    | in the student's z                         | in the teacher's z                   |
        | KL | q - p                                      | p * (log(p / m) - teacher_kl)        |
        | JS | (1 - beta) * q * (log(q / m) - student_kl) | beta * p * (log(p / m) - teacher_kl) |
        """

    def divergence_and_gradient(
        self, pair: Pair, cotangent: mx.array, wanted: WantedSides
    ) -> tuple[Divergence, SideGradients]:
        """Return `divergence` and `divergence_gradient`.

        A back end may override this to scan each row again while it is in the cache.
        """
        divergence = self.divergence(pair)
        return divergence, self.divergence_gradient(pair, divergence, cotangent, wanted)

    def runs_formula(self, logits: mx.array) -> bool:
        """Return whether to call `loss` and `loss_gradient`, and not the formula in MLX's ops."""
        return False

    def loss(self, rows: Rows, formula: Formula) -> list[mx.array]:
        """Return the reduced loss, then the arrays to save for `loss_gradient`.

        Unless the rows have probabilities, their labels are the user's raw targets.
        """
        raise NotImplementedError

    def loss_gradient(
        self, rows: Rows, formula: Formula, cotangent: mx.array, *saved: mx.array
    ) -> mx.array:
        """Return the gradient of `sum(cotangent * loss)`, with the logits' shape and dtype."""
        raise NotImplementedError


def accumulator(*dtypes: mx.Dtype) -> mx.Dtype:
    """Return the dtype in which logits of these dtypes are reduced."""
    return mx.float64 if mx.float64 in dtypes else mx.float32
