"""Compares cross-entropy kernels with float64, element by element."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_xent.compat.arithmetic import to_numpy

Loss = Callable[[mx.array, mx.array], mx.array]

# Rounding the argument of exp, which reaches about 100, costs that many float32 roundings.
LOSS_RTOL = 1e-5
GRADIENT_RTOL = 3e-5
# The gradient is then rounded to its dtype once. Denormal float32 values may flush to zero.
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
UNDERFLOW = {"float32": 1e-37, "float16": 2.0**-25, "bfloat16": 1e-37}

# A row's threads double, or its loop takes another turn, just above a power of two.
CLASSES = [1, 7, 10, *(2**k + extra for k in range(4, 15) for extra in (0, 1)), 50257]


def _row_reference(logits: np.ndarray, target: int) -> tuple[Any, Any]:
    if not -len(logits) <= target < len(logits) or not np.isfinite(logits.max()):
        return np.nan, np.nan
    terms = np.exp(logits - logits.max())
    loss = (logits.max() - logits[target]) + np.log1p(np.delete(terms, logits.argmax()).sum())
    gradient = terms / terms.sum()
    gradient[target] = -np.delete(gradient, target).sum()
    return loss, gradient


def reference(
    logits: np.ndarray, targets: np.ndarray, cotangent: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loss (...) and the gradient (..., classes) of logits that are in float64."""
    loss, gradient = np.empty(targets.shape), np.empty(logits.shape)
    for row in np.ndindex(targets.shape):
        loss[row], gradient[row] = _row_reference(logits[row], int(targets[row]))
    return loss, gradient * np.asarray(cotangent)[..., None]


def assert_near_reference(
    loss: np.ndarray, gradient: np.ndarray, expected: tuple[np.ndarray, np.ndarray], dtype: str
) -> None:
    """Judge every element by its own size. NaN and infinity must be in the same places."""
    expected_loss, expected_gradient = expected
    np.testing.assert_allclose(loss, expected_loss, LOSS_RTOL, UNDERFLOW["float32"], strict=True)
    rtol = GRADIENT_RTOL + ROUNDING[dtype]
    np.testing.assert_allclose(gradient, expected_gradient, rtol, UNDERFLOW[dtype], strict=True)


def check(loss_fn: Loss, classes: int, dtype: str) -> None:
    """Raise AssertionError unless `loss_fn` is right on random rows and on extreme ones."""
    rows = 139 if classes <= 1024 else 19  # Short rows fill a threadgroup and part of another.
    rng = np.random.default_rng(0)
    values = 3 * rng.standard_normal((rows, classes), np.float32)
    targets = rng.integers(classes, size=rows, dtype=np.int32)
    cotangent = rng.uniform(-2, 2, rows).astype(np.float32)

    values[1, targets[1]] = -np.inf  # The target is masked, but the gradient is finite.
    values[2] = -np.inf  # These three rows have no softmax.
    values[3, -1] = np.inf
    values[4, 0] = np.nan
    values[5] = 6e4  # The log of the sum is lost if it is added to the maximum.
    values[6, targets[6]] = 30  # The loss is tiny.
    values[7, targets[7]] = -60  # The loss is huge.
    targets[8:11] = -1, classes, -classes - 1  # The first wraps, and the others are out of range.

    logits = mx.array(values).astype(getattr(mx, dtype))
    (loss,), (gradient,) = mx.vjp(
        lambda x: loss_fn(x, mx.array(targets)), [logits], [mx.array(cotangent)]
    )
    expected = reference(to_numpy(logits), targets, cotangent)
    assert_near_reference(to_numpy(loss), to_numpy(gradient), expected, dtype)
