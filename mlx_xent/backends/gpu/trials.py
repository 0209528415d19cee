"""Small problems with known answers, which test the GPU kernels before their first use.

MLX compiles a kernel only when it is evaluated. In a user's graph that is too late to fall back to
plain ops, so `load` evaluates these trials first.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from ..interface import ABSENT, Divergence, Formula, Pair, Rows, Side, Terms
from .backend import GPU, ONE_GROUP_ROWS

_CLASSES = 4104  # A row this long is shared by a whole threadgroup.


class Trial(NamedTuple):
    """A result of the kernels that is not yet evaluated, and the value that it should have."""

    description: str
    result: mx.array  # one element
    expected: float


def run_trials(trials: list[Trial]) -> None:
    """Evaluate the trials, and raise a RuntimeError if a result is wrong."""
    mx.eval([trial.result for trial in trials])
    for description, result, expected in trials:
        actual = result.item()
        if not math.isclose(actual, expected, rel_tol=2e-3):  # type: ignore[arg-type]
            raise RuntimeError(f"{description} of {expected:.4g} came out as {actual}")


def trials_of_every_file(gpu: GPU) -> list[Trial]:
    """Return trials of three kernels, which between them include every source file."""
    return [_summed_loss(gpu), _kl_with_masked_classes(gpu)]


def trials_of_remaining_branches(gpu: GPU) -> list[Trial]:
    """Return trials of six more kernels, with which the compiler sees every line under an `#if`."""
    return [_gradient_with_every_option(gpu), *_weighted_mean(gpu), _js_gradient(gpu)]


def _summed_loss(gpu: GPU) -> Trial:
    rows = Rows(mx.zeros((1, _CLASSES), mx.float16), labels=mx.array([0]), axis=1)
    formula = Formula(
        reduction="sum",
        ignore_index=-100,
        ignore_invalid=False,
        nll_factor=1.0,
        z_loss=0.0,
        weights=None,
        class_weights=None,
    )
    loss, *_ = gpu.loss(rows, formula)
    return Trial("a loss", loss, math.log(_CLASSES))


def _kl_with_masked_classes(gpu: GPU) -> Trial:
    # One class in four is masked on both sides, and one for the teacher alone, so p is 1.5 * q.
    student = mx.array([[0.0, 0.0, 0.0, -math.inf] * (_CLASSES // 4)])
    teacher = mx.array([[0.0, 0.0, -math.inf, -math.inf] * (_CLASSES // 4)], mx.float16)
    pair = Pair(Side(student), Side(teacher, scale=2.0), mask=mx.array([True]))
    divergence, _ = gpu.divergence_and_gradient(pair, mx.ones(1), wanted=(True, True))
    return Trial("a KL with masked classes", divergence.value, math.log(1.5))


def _gradient_with_every_option(gpu: GPU) -> Trial:
    logits = mx.zeros((1, _CLASSES))
    rows = Rows(
        logits,
        labels=mx.array([ABSENT]),
        axis=1,
        scale=2.0,
        softcap=8.0,
        mix=mx.array([1.0, 0.0]),
        probabilities=logits,
        class_weights=mx.ones(_CLASSES),
        with_entropy=True,
        with_argmax=True,
    )
    # Only lse has a gradient here, which is the softmax times the scale.
    zero, one = mx.zeros(1), mx.ones(1)
    coefficients = Terms(nll=zero, spread=one, lse_squared=zero, lse=one, entropy=one)
    _, dlogits = gpu.statistics_and_gradient(rows, coefficients)
    return Trial("a softmax", dlogits[0, 1], 2 / _CLASSES)


def _weighted_mean(gpu: GPU) -> list[Trial]:
    n_rows = ONE_GROUP_ROWS + 1  # The sum over this many rows takes two launches.
    classes = 8
    rows = Rows(mx.zeros((n_rows, classes)), labels=mx.zeros(n_rows, mx.int32), axis=1)
    formula = Formula(
        reduction="mean",
        ignore_index=None,
        ignore_invalid=False,
        nll_factor=1.0,
        z_loss=0.0,
        weights=mx.ones(n_rows),
        class_weights=mx.ones(classes),
    )
    loss, *saved = gpu.loss(rows, formula)
    dlogits = gpu.loss_gradient(rows, formula, mx.ones(1), *saved)
    return [
        Trial("a mean", loss, math.log(classes)),
        Trial("a mean's gradient", dlogits[0, 1], 1 / (classes * n_rows)),
    ]


def _js_gradient(gpu: GPU) -> Trial:
    logits = mx.zeros((1, _CLASSES))
    pair = Pair(Side(logits), Side(logits, scale=2.0, softcap=8.0), beta=0.5)
    # From these made-up statistics, q is 1 and p is 1 / e.
    zero, one = mx.zeros(1), mx.ones(1)
    divergence = Divergence(
        value=zero,
        student_max=zero,
        student_log_sum=zero,
        student_kl=zero,
        teacher_max=zero,
        teacher_log_sum=one,
        teacher_kl=zero,
    )
    student_grad, _ = gpu.divergence_gradient(pair, divergence, one, wanted=(True, False))
    assert student_grad is not None
    mixture = (1 + 1 / math.e) / 2
    return Trial("a JS divergence's gradient", student_grad[0, 1], -math.log(mixture) / 2)
