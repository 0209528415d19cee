"""The GPU back end: kernels in Metal, which a prelude also compiles for CUDA."""

import math
from collections.abc import Iterator

import mlx.core as mx

from ..interface import ABSENT, Divergence, Formula, Pair, Rows, Side, Terms
from .backend import GPU, ONE_GROUP_ROWS

__all__ = ["GPU", "load"]

_CLASSES = 4104  # enough for a threadgroup to share a row
Trial = tuple[str, mx.array, float]  # what is computed, the result, and its right value


def load() -> GPU:
    """The back end for this machine's GPU, or a RuntimeError that says why there is none.

    Kernels compile when they are evaluated, too late to fall back. So some run now.
    """
    try:
        if mx.metal.is_available():
            gpu = GPU("metal", mx.fast.metal_kernel)
            trials = [*_each_file(gpu), *_other_branches(gpu)]
        else:
            # NVRTC takes seconds for a kernel, and unlike Apple's compiler it has been tested.
            gpu = GPU("cuda", mx.fast.cuda_kernel)
            trials = [*_each_file(gpu)]
        mx.eval([result for _, result, _ in trials])
        for name, result, want in trials:
            if not math.isclose(got := result.item(), want, rel_tol=2e-3):  # type: ignore[arg-type]
                raise RuntimeError(f"{name} of {want:.4g} came out as {got}")
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise RuntimeError(f"the GPU kernels do not run on this MLX: {error}") from error
    return gpu


def _each_file(gpu: GPU) -> Iterator[Trial]:
    """Three kernels, which between them include every file."""
    logits, label = mx.zeros((1, _CLASSES), mx.float16), mx.array([0])
    formula = Formula("sum", -100, False, 1.0, 0.0, None, None)
    yield "a loss", gpu.loss(Rows(logits, label, 1), formula)[0], math.log(_CLASSES)

    # One class in four is masked on both sides, and one for the teacher alone: p is 1.5 * q.
    student = mx.array([[0.0, 0.0, 0.0, -math.inf] * (_CLASSES // 4)])
    teacher = mx.array([[0.0, 0.0, -math.inf, -math.inf] * (_CLASSES // 4)], mx.float16)
    pair = Pair(Side(student), Side(teacher, 2.0), mx.array([True]))
    found, _ = gpu.divergence_and_gradient(pair, mx.ones(1), (True, True))
    yield "a KL with masked classes", found.value, math.log(1.5)


def _other_branches(gpu: GPU) -> Iterator[Trial]:
    """Six more, after which the compiler has seen every line under an `#if`."""
    logits, one = mx.zeros((1, _CLASSES)), mx.ones(1)
    soft = mx.array([1.0, 0.0]), logits, mx.ones(_CLASSES)
    rows = Rows(logits, mx.array([ABSENT]), 1, 2.0, 8.0, *soft, with_entropy=True, with_argmax=True)
    _, grad = gpu.statistics_and_gradient(rows, Terms(0 * one, one, 0 * one, one, one))
    yield "a softmax", grad[0, 1], 2 / _CLASSES

    n = ONE_GROUP_ROWS + 1
    rows = Rows(mx.zeros((n, 8)), mx.zeros(n, mx.int32), 1)
    formula = Formula("mean", None, False, 1.0, 0.0, mx.ones(n), mx.ones(8))
    loss, *saved = gpu.loss(rows, formula)
    yield "a mean", loss, math.log(8)
    yield "a mean's gradient", gpu.loss_gradient(rows, formula, one, *saved)[0, 1], 1 / (8 * n)

    # From these statistics q is 1 and p is 1 / e.
    known = Divergence(*[0 * one] * 7)._replace(teacher_log_sum=one)
    pair = Pair(Side(logits), Side(logits, 2.0, 8.0), beta=0.5)
    student_grad, _ = gpu.divergence_gradient(pair, known, one, (True, False))
    assert student_grad is not None
    yield "a JS divergence's gradient", student_grad[0, 1], -math.log((1 + 1 / math.e) / 2) / 2
