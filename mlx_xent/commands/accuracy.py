"""Runs each public loss on random logits, and measures how far it is from float64, for `check`."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..compat.arithmetic import to_numpy
from ..divergences import js_div, kl_div
from ..logits import Logits
from ..losses import cross_entropy, linear_cross_entropy
from ..statistics import token_stats
from . import float64

# A case with options gives these to `cross_entropy`, with class weights, or to a `Logits`.
_LOSS_OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 30.0, "z_loss": 1e-3}
_LOGITS_OPTIONS = {"scale": 0.5, "softcap": 30.0}


class Errors(NamedTuple):
    """The largest errors of a case, each relative to the largest exact value in its row."""

    loss: float
    gradient: float


def cross_entropy_errors(
    shape: tuple[int, int], class_axis: int, dtype: mx.Dtype, with_options: bool
) -> Errors:
    rng = np.random.default_rng(0)
    classes = shape[class_axis]
    rows = shape[1 - class_axis]
    logits = _random_logits(rng, shape, dtype)
    targets = rng.integers(classes, size=rows, dtype=np.int32)
    targets[1::7] = -100  # These rows are ignored.
    numpy_options: dict[str, Any] = {}
    mlx_options: dict[str, Any] = {}
    if with_options:
        class_weights = rng.uniform(0.5, 2, classes).astype(np.float32)
        numpy_options = _LOSS_OPTIONS | {"class_weights": class_weights}
        mlx_options = _LOSS_OPTIONS | {"class_weights": mx.array(class_weights)}

    def sum_and_losses(logits: mx.array) -> tuple[mx.array, mx.array]:
        losses = cross_entropy(logits, mx.array(targets), axis=class_axis, **mlx_options)
        return losses.sum(), losses

    (_, losses), gradient = mx.value_and_grad(sum_and_losses)(logits)
    exact_logits = np.moveaxis(to_numpy(logits), class_axis, 1)  # (N, V)
    exact_losses, exact_gradient = float64.cross_entropy(exact_logits, targets, **numpy_options)
    return Errors(
        loss=_relative_error(losses[:, None], exact_losses[:, None]),
        gradient=_relative_error(mx.moveaxis(gradient, class_axis, 1), exact_gradient),
    )


def linear_head_errors(dtype: mx.Dtype) -> Errors:
    """Measure `linear_cross_entropy` over several chunks, with the gradient of its weight.

    The hidden states are the identity, so the logits are the transposed weight. That makes the
    matmuls exact, and the tolerances for stored logits apply.
    """
    rng = np.random.default_rng(0)
    rows, classes = 24, 5003
    weight = _random_logits(rng, (classes, rows), dtype)
    targets = rng.integers(classes, size=rows, dtype=np.int32)

    def summed_loss(weight: mx.array) -> mx.array:
        hidden = mx.eye(rows, dtype=weight.dtype)
        return linear_cross_entropy(
            hidden, weight, mx.array(targets), reduction="sum", max_logit_bytes=weight.nbytes // 3
        )

    loss, gradient = mx.value_and_grad(summed_loss)(weight)
    exact_losses, exact_gradient = float64.cross_entropy(to_numpy(weight).T, targets)
    return Errors(
        loss=_relative_error(loss[None], exact_losses.sum(keepdims=True)),
        gradient=_relative_error(gradient.T, exact_gradient),
    )


def token_stats_errors(shape: tuple[int, int], dtype: mx.Dtype, with_options: bool) -> Errors:
    """Measure the three float statistics, and the gradient of their sum.

    A wrong argmax counts as an infinite error in the loss.
    """
    rng = np.random.default_rng(0)
    rows, classes = shape
    logits = _random_logits(rng, shape, dtype)
    targets = rng.integers(classes, size=rows, dtype=np.int32)
    options: dict[str, Any] = _LOGITS_OPTIONS if with_options else {}

    def sum_and_stats(logits: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        stats: Any = token_stats(Logits(logits, None, **options), mx.array(targets))
        floats = mx.stack([stats.logprob, stats.logsumexp, stats.entropy], 1)  # (N, 3)
        return floats.sum(), floats, stats.argmax

    (_, floats, argmax), gradient = mx.value_and_grad(sum_and_stats)(logits)
    softmax = float64.log_softmax(to_numpy(logits), **options)
    exact_floats, exact_gradient = float64.token_stats(softmax, targets)
    floats_error = _relative_error(floats, exact_floats)
    argmax_is_right = argmax.tolist() == softmax.log_p.argmax(1).tolist()
    return Errors(
        loss=floats_error if argmax_is_right else np.inf,
        gradient=_relative_error(gradient, exact_gradient),
    )


def divergence_errors(
    shape: tuple[int, int],
    dtype: mx.Dtype,
    with_options: bool,
    beta: float | None = None,
    noise: float = 2.0,
) -> Errors:
    """Measure `js_div` with `beta`, or `kl_div` if `beta` is None.

    The student is the teacher plus normal noise of the deviation `noise`. The gradient's error is
    the larger of the student's and the teacher's.
    """
    rng = np.random.default_rng(0)
    teacher_logits = 3 * rng.standard_normal(shape, np.float32)
    student_logits = teacher_logits + noise * rng.standard_normal(shape, np.float32)
    student = mx.array(student_logits).astype(dtype)
    teacher = mx.array(teacher_logits).astype(dtype)
    options: dict[str, Any] = _LOGITS_OPTIONS if with_options else {}

    def divergence(student: mx.array, teacher: mx.array) -> mx.array:
        q = Logits(student, None, **options)
        p = Logits(teacher, None, **options)
        return kl_div(q, p) if beta is None else js_div(q, p, beta=beta)

    (values,), gradients = mx.vjp(divergence, [student, teacher], [mx.ones(shape[0])])
    exact_values, exact_student_gradient, exact_teacher_gradient = float64.divergence(
        float64.log_softmax(to_numpy(student), **options),
        float64.log_softmax(to_numpy(teacher), **options),
        beta,
    )
    student_error = _relative_error(gradients[0], exact_student_gradient)
    teacher_error = _relative_error(gradients[1], exact_teacher_gradient)
    return Errors(
        loss=_relative_error(values[:, None], exact_values),
        gradient=float(np.maximum(student_error, teacher_error)),  # `max` could drop a NaN.
    )


def _random_logits(rng: np.random.Generator, shape: tuple[int, int], dtype: mx.Dtype) -> mx.array:
    return mx.array(3 * rng.standard_normal(shape, np.float32)).astype(dtype)


def _relative_error(actual: mx.array, exact: np.ndarray) -> float:
    """Return the largest error, relative to the largest exact value in its row."""
    errors = np.abs(to_numpy(actual) - exact)
    row_largest = np.abs(exact).max(-1, keepdims=True)
    return float((errors / np.maximum(row_largest, 1e-30)).max())
