"""The series' header, compiled for CUDA and run on a real GPU."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.support.series_on_cuda import cross_entropy

from .reference import DTYPES, assert_matches, decode, encode, random_case

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs MLX on CUDA")


@pytest.mark.parametrize("classes", [1, 7, 10, 33, 100, 512, 513, 1024, 1025, 4096, 4097, 50257])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_series_kernels_match_float64_on_cuda(dtype, classes):
    logits, targets, cotangent = random_case((139, classes), dtype)
    values = decode(logits)
    values[1, targets[1]], values[2], values[3, -1], values[4, 0] = -np.inf, -np.inf, np.inf, np.nan
    values[5], values[6, targets[6]], values[7, targets[7]] = 6e4, 30, -60
    targets[8:11] = -1, classes, -classes - 1
    x = mx.array(values.astype(np.float32)).astype(getattr(mx, dtype))

    (loss,), (gradient,) = mx.vjp(
        lambda x: cross_entropy(x, mx.array(targets)), [x], [mx.array(cotangent)]
    )
    gradient, logits = (encode(a.astype(mx.float32), dtype) for a in (gradient, x))
    assert_matches(np.array(loss), gradient, logits, targets, cotangent)
