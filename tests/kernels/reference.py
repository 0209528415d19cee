"""Inputs for the kernels as NumPy arrays, and a comparison of their outputs with float64."""

import numpy as np

from benchmarks.support.series_check import assert_near_reference, reference

DTYPES = ["float32", "float16", "bfloat16"]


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


def assert_matches(loss, gradient, logits, targets, cotangent):
    expected = reference(decode(logits), targets, cotangent)
    assert_near_reference(decode(loss), decode(gradient), expected, dtype_of(logits))
