"""Cross entropy in float64, and how far float32 arithmetic may stray from it."""

import numpy as np

DTYPES = ["float32", "float16", "bfloat16"]

# Rounding the argument of exp, which reaches about 100, costs that many float32 roundings.
LOSS_RTOL = 1e-5
GRADIENT_RTOL = 3e-5
# The gradient is then rounded to its dtype once. Denormal float32 values may flush to zero.
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
UNDERFLOW = {"float32": 1e-37, "float16": 2.0**-25, "bfloat16": 1e-37}


def encode(values, dtype):
    """Values as a kernel takes them. bfloat16, which numpy lacks, is truncated to its bits."""
    if dtype == "bfloat16":
        return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.asarray(values, dtype)


def decode(array):
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


def dtype_of(array):
    return "bfloat16" if array.dtype == np.uint16 else array.dtype.name


def random_case(shape, dtype, seed=0):
    """Logits, targets and a cotangent."""
    rng = np.random.default_rng(seed)
    logits = encode(3 * rng.standard_normal(shape), dtype)
    targets = np.asarray(rng.integers(shape[-1], size=shape[:-1]), np.int32)
    return logits, targets, np.asarray(rng.uniform(-2, 2, shape[:-1]), np.float32)


def row_reference(x, target):
    if not -len(x) <= target < len(x) or not np.isfinite(x.max()):
        return np.nan, np.nan
    terms = np.exp(x - x.max())
    loss = (x.max() - x[target]) + np.log1p(np.delete(terms, x.argmax()).sum())
    gradient = terms / terms.sum()
    gradient[target] = -np.delete(gradient, target).sum()
    return loss, gradient


def reference(logits, targets, cotangent):
    logits = decode(logits)
    loss, gradient = np.empty(targets.shape), np.empty(logits.shape)
    for row in np.ndindex(targets.shape):
        loss[row], gradient[row] = row_reference(logits[row], int(targets[row]))
    return loss, gradient * np.asarray(cotangent)[..., None]


def assert_matches(loss, gradient, logits, targets, cotangent):
    """Compares every element by its own size. NaN and infinity must be in the same places."""
    dtype = dtype_of(logits)
    expected_loss, expected_gradient = reference(logits, targets, cotangent)
    np.testing.assert_allclose(
        decode(loss), expected_loss, LOSS_RTOL, UNDERFLOW["float32"], strict=True
    )
    rtol = GRADIENT_RTOL + ROUNDING[dtype]
    np.testing.assert_allclose(
        decode(gradient), expected_gradient, rtol, UNDERFLOW[dtype], strict=True
    )
