"""Checks that a result is close enough to its reference. This module needs no PyTorch."""

import mlx.core as mx
import numpy as np

# Half the spacing of each dtype's numbers: relative, and among the subnormals.
ROUNDING = {
    mx.float64: (2.0**-53, 2.0**-1022),
    mx.float32: (2.0**-24, 2.0**-126),
    mx.bfloat16: (2.0**-8, 2.0**-126),
    mx.float16: (2.0**-11, 2.0**-25),
}
WRAPS = {"eager": lambda f: f, "compiled": mx.compile, "checkpoint": mx.checkpoint}


def to_numpy(x):
    if x.dtype == mx.bfloat16:
        x = x.astype(mx.float32)
    mx.eval(x)  # MLX 0.32.2 aborts on an error in an evaluation that NumPy starts
    return np.array(x).astype(np.float64 if mx.issubdtype(x.dtype, mx.floating) else np.int64)


def assert_loss(got, want, rtol=1e-5, atol=1e-6):
    want = _expected(want)
    assert got.shape == want.shape
    np.testing.assert_allclose(to_numpy(got), want, rtol=rtol, atol=atol)


def assert_gradient(got, want, axis=-1):
    """Right to the dtype's rounding, but for float32 error in the largest term of a row."""
    want = _expected(want).astype(float)
    assert got.shape == want.shape
    relative, smallest = ROUNDING[got.dtype]
    got = to_numpy(got)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    got, want = np.nan_to_num(got), np.nan_to_num(want)
    largest = np.abs(want).max(axis, keepdims=True, initial=0)
    bound = (relative + 2e-5) * np.abs(want) + 2e-6 * largest + smallest
    assert (np.abs(got - want) <= bound).all(), (np.abs(got - want) / bound).max()


def assert_near(got, want, tolerance):
    """In norm, for results of matmuls."""
    want = _expected(want)
    assert got.shape == want.shape
    error = np.linalg.norm(to_numpy(got) - want)
    assert error <= tolerance * np.linalg.norm(want), error / np.linalg.norm(want)


def _expected(want):
    """A reference from PyTorch or NumPy, as a NumPy array."""
    return np.asarray(want.detach() if hasattr(want, "detach") else want)
