"""MLX's own kernels, taken from its wheels: one as a control, one for comparison."""

import numpy as np
import pytest

from benchmarks.support.series_check import ROUNDING
from tests.kernels.launch import METAL_TYPES, Kernels, instantiation
from tests.kernels.reference import DTYPES, assert_matches, decode, random_case
from tests.simulator import UTILS, Fault, compile_library, jit_source
from tests.wheels import LATER_VERSION


def logsumexp(function, logits, dtype, threads):
    source = UTILS + jit_source("logsumexp.h")
    for name in ["logsumexp", "logsumexp_looped"]:
        source += "".join(instantiation(f"{name}_{d}", name, METAL_TYPES[d]) for d in DTYPES)
    out = np.empty(len(logits), logits.dtype)
    arrays = [logits, out, np.array(logits.shape[1], np.int32)]
    kernel = compile_library(source)[f"{function}_{dtype}"]
    kernel(arrays, (threads * len(logits), 1, 1), (threads, 1, 1))
    return decode(out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function, size, threads",
    [("logsumexp", 37, 32), ("logsumexp", 4096, 1024), ("logsumexp_looped", 50257, 1024)],
)
def test_mlxs_logsumexp_is_right_and_has_no_fault(dtype, function, size, threads):
    logits, _, _ = random_case((3, size), dtype)
    expected = np.log(np.exp(decode(logits)).sum(axis=1))
    result = logsumexp(function, logits, dtype, threads)
    np.testing.assert_allclose(result, expected, rtol=2e-6 + ROUNDING[dtype])


def test_mlxs_looped_logsumexp_faults_with_fewer_than_32_simd_groups():
    logits, _, _ = random_case((1, 5000), "float32")
    with pytest.raises(Fault, match="local_max"):
        logsumexp("logsumexp_looped", logits, "float32", 896)


def later_mlx(logits, targets, cotangent):
    """The loss and gradient of the cross entropy kernel that MLX added after the base."""
    source = UTILS + jit_source("cross_entropy.h", LATER_VERSION, ours=False)
    source += instantiation("forward", "cross_entropy", "float")
    source += instantiation("backward", "cross_entropy_vjp", "float")
    kernels = compile_library(source, LATER_VERSION, warnings=False)
    loss, gradient = np.empty_like(cotangent), np.empty_like(logits)
    size, launch = np.array(logits.shape[1], np.int32), [(32 * len(logits), 1, 1), (32, 1, 1)]
    kernels["forward"]([logits, targets, loss, size], *launch)
    kernels["backward"]([logits, targets, loss, cotangent, gradient, size], *launch)
    return loss, gradient


def test_our_kernels_handle_extreme_rows_that_a_later_mlxs_get_wrong():
    logits, _, cotangent = random_case((5, 100), "float32")
    targets = np.int32([-1, 7, 7, 7, 100])
    logits[1:4, 7] = [-np.inf, 40, -1e10]
    case = logits, targets, cotangent
    loss, gradient = Kernels()(*case)
    assert_matches(loss, gradient, *case)
    their_loss, their_gradient = later_mlx(*(x[:4] for x in case))

    # An ordinary row.
    np.testing.assert_allclose(their_loss[0], loss[0], rtol=1e-5)
    np.testing.assert_allclose(their_gradient[0], gradient[0], rtol=1e-4)
    # A -inf target.
    assert np.isfinite(gradient[1]).all() and np.isnan(their_gradient[1]).all()
    # A tiny loss.
    assert loss[2] > 0 and their_loss[2] == 0
    # A huge loss: the other classes' probabilities should sum to 1.
    assert np.delete(gradient[3], 7).sum() == pytest.approx(cotangent[3], rel=1e-4)
    assert np.delete(their_gradient[3], 7).sum() == pytest.approx(99 * cotangent[3], rel=1e-4)
    # A target out of range.
    assert np.isnan(loss[4])
    with pytest.raises(Fault, match="out of bounds: read"):
        later_mlx(*case)
