import tempfile

import numpy as np
import pytest

from benchmarks.support.series_kernels import dispatches
from tests.kernels.launch import Kernels
from tests.kernels.reference import DTYPES, assert_matches, decode, encode, random_case

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize("jit", [False, True], ids=["metal", "jit"]),
]
# Rows that share a SIMD group, a block that takes a threadgroup, and the looped variant.
every_variant = pytest.mark.parametrize(
    "size", [37, 1027, 16387], ids=["shared", "block", "looped"]
)


def check(kernels, *case, **options):
    loss, gradient = kernels(*case, **options)
    assert_matches(loss, gradient, *case)
    return loss, decode(gradient)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 10, 100, 249, 1000, 4095, 50257])
def test_the_kernels_match_float64_for_short_and_long_rows(jit, dtype, size):
    # Eight rows of an odd size begin at every possible alignment.
    logits, targets, cotangent = random_case((8, size), dtype)
    targets[:4] = [0, size - 1, 0, size - 1]
    check(Kernels(jit), logits, targets, cotangent)


def test_the_kernels_match_float64_around_each_size_at_which_the_threads_change(jit, dtype):
    """A row's threads double from 1 to 32, become a threadgroup, and after 32 KiB loop."""
    for size in [16 << n for n in range(11)]:
        for classes in size - 1, size, size + 1:
            logits, targets, cotangent = random_case((9, classes), dtype)
            targets[:2] = 0, -1
            check(Kernels(jit), logits, targets, cotangent, donate=True)


@pytest.mark.parametrize("size", [3, 100, 500])
def test_rows_in_a_last_threadgroup_that_is_not_full_match_float64(jit, dtype, size):
    row_bytes = encode(np.zeros(size), dtype).nbytes
    full = 2**20 // dispatches(2**20, row_bytes)[0].groups
    assert full > 1
    for rows in 1, full - 1, full, full + 1, 3 * full - 1:
        check(Kernels(jit), *random_case((rows, size), dtype), donate=True)


@pytest.mark.parametrize("limit", [32, 64, 96, 448])
def test_the_kernels_match_float64_under_a_low_thread_limit(jit, dtype, limit):
    """Under a low one, a row that its threads cannot hold is looped, however short."""
    holds = limit * 64 // encode(0, dtype).itemsize
    for shape in (101, 5), (7, 300), (3, holds), (3, holds + 1), (3, 4096), (3, 9001):
        check(Kernels(jit, limit), *random_case(shape, dtype), donate=True)


@pytest.mark.parametrize("threads", [896, 1024])
def test_the_kernels_work_in_larger_threadgroups_than_the_host_code_takes(jit, dtype, threads):
    for size in 1025, 16 * threads + 8:
        check(Kernels(jit, threads=threads), *random_case((3, size), dtype), donate=True)


@every_variant
def test_the_kernels_take_logits_and_gradients_at_every_alignment(jit, dtype, size):
    case = random_case((1, size), dtype)
    for offset in range(8):
        check(Kernels(jit), *case, offsets=(offset, 0))
        check(Kernels(jit), *case, offsets=(3, offset))


def test_the_kernels_take_every_positive_and_negative_target(jit, dtype):
    logits, _, cotangent = random_case((74, 37), dtype)
    check(Kernels(jit), logits, np.arange(-37, 37, dtype=np.int32), cotangent)


@pytest.mark.parametrize("size", [10, 37, 4096, 50257])
def test_donation_gives_the_same_bits(jit, dtype, size):
    case = random_case((3, size), dtype)
    _, separate = check(Kernels(jit), *case)
    _, donated = check(Kernels(jit), *case, donate=True)
    np.testing.assert_array_equal(donated, separate)


@every_variant
def test_a_target_out_of_range_makes_only_its_row_nan(jit, dtype, size):
    logits, _, cotangent = random_case((7, size), dtype)
    targets = np.array([-size - 1, -size, 2**31 - 1, -1, -(2**31), size - 1, size], np.int32)
    loss, gradient = check(Kernels(jit), logits, targets, cotangent, donate=True)
    assert np.isnan(loss[::2]).all() and np.isnan(gradient[::2]).all()
    assert np.isfinite(loss[1::2]).all() and np.isfinite(gradient[1::2]).all()


@every_variant
@pytest.mark.parametrize(
    "columns, value",
    [(5, np.inf), (-1, np.inf), (5, np.nan), (0, np.nan), (-1, np.nan), (slice(None), -np.inf)],
    ids=["inf target", "inf other", "nan target", "nan first", "nan last", "all masked"],
)
def test_a_row_without_a_softmax_is_nan_and_its_neighbours_are_not(
    jit, dtype, size, columns, value
):
    logits, targets, cotangent = random_case((3, size), dtype)
    targets[1] = 5
    logits[1, columns] = encode(value, dtype)
    loss, gradient = check(Kernels(jit), logits, targets, cotangent, donate=True)
    assert np.isnan(loss[1]) and np.isnan(gradient[1]).all()
    assert np.isfinite(loss[::2]).all() and np.isfinite(gradient[::2]).all()


@every_variant
def test_a_nan_among_masked_logits_makes_the_loss_nan(jit, dtype, size):
    logits = np.full((1, size), -np.inf)
    logits[0, [0, -1]] = [1, np.nan]
    loss, _ = check(Kernels(jit), encode(logits, dtype), np.int32([0]), np.float32([1]))
    assert np.isnan(loss).all()


@every_variant
def test_masked_target_has_infinite_loss_and_finite_gradient(jit, dtype, size):
    logits, targets, cotangent = random_case((3, size), dtype)
    logits[np.arange(3), targets] = encode(-np.inf, dtype)
    loss, gradient = check(Kernels(jit), logits, targets, cotangent, donate=True)
    assert np.isposinf(loss).all() and np.isfinite(gradient).all()


@every_variant
def test_long_runs_of_masked_classes_add_nothing_to_the_loss(jit, dtype, size):
    logits, _, cotangent = random_case((3, size), dtype)
    logits[0, :-3] = logits[1, 3:] = logits[2, 1:] = encode(-np.inf, dtype)
    loss, gradient = check(Kernels(jit), logits, np.int32([-1, 0, 0]), cotangent)
    assert loss[2] == 0 and not gradient[2].any()


@every_variant
def test_losses_from_tiny_to_huge_match_float64(jit, dtype, size):
    scores = [60, 40, 30, 20, 0, -15, -20, -25, -30, -100, -6e4]
    scores += [] if dtype == "float16" else [-1e10, -1e30, 1e30]
    logits, targets, cotangent = random_case((len(scores), size), dtype)
    logits[np.arange(len(scores)), targets] = encode(scores, dtype)
    loss, _ = check(Kernels(jit), logits, targets, cotangent, donate=True)
    assert 0 < loss[0] < 1e-18 and loss[10] > 5e4


def test_small_losses_keep_their_digits(jit, dtype):
    # The losses run from 5e-2 to 2e-9. With the fast log 4.5e-5 is 0.8% off and 3e-7 is 0.
    logits = encode([[0, -gap] for gap in range(3, 21)], dtype)
    check(Kernels(jit), logits, np.zeros(18, np.int32), np.ones(18, np.float32))


@every_variant
def test_equal_logits_give_log_n(jit, dtype, size):
    levels = 10.0 ** np.arange(5 if dtype == "float16" else 21)
    levels = np.concatenate([levels, -levels])
    _, targets, cotangent = random_case((len(levels), size), dtype)
    logits = encode(np.repeat(levels[:, None], size, axis=1), dtype)
    loss, _ = check(Kernels(jit), logits, targets, cotangent)
    np.testing.assert_allclose(loss, np.log(size), rtol=3e-7)


def test_a_huge_loss_leaves_its_neighbours_bits_alone(jit, dtype):
    logits, targets, cotangent = random_case((8, 37), dtype)
    _, before = check(Kernels(jit), logits, targets, cotangent)
    logits[0, targets[0]] = encode(-100, dtype)
    _, after = check(Kernels(jit), logits, targets, cotangent)
    np.testing.assert_array_equal(after[1:], before[1:])


@pytest.mark.parametrize("size", [511, 4093, 262145], ids=["shared", "block", "looped"])
def test_the_kernels_reach_rows_past_32_bit_offsets(jit, dtype, size):
    row, target, cotangent = random_case((1, size), dtype)
    rows = (2**32 // size // 8 + 2) * 8
    targets, last = np.full(rows, target[0]), rows - 1
    # The file is sparse: only the last threadgroup's rows, which alone run, take space.
    with tempfile.TemporaryFile() as file:
        logits = np.memmap(file, row.dtype, "w+", shape=(rows, size))
        logits[-1] = row
        loss = Kernels(jit).forward(logits, targets, only=last)
        Kernels(jit).backward(logits, targets, loss, cotangent.repeat(rows), logits, only=last)
        assert_matches(loss[-1:], np.array(logits[-1:]), row, target, cotangent)
