"""Each fault is written into the real header, and must be caught."""

import re

import numpy as np
import pytest

from tests.kernels.launch import HEADER, Kernels
from tests.kernels.reference import assert_matches, random_case
from tests.simulator import Fault

DONATION = "threadgroup_barrier(mem_flags::mem_device);"
SCRATCH = "threadgroup_barrier(mem_flags::mem_threadgroup);"

UNDEFINED = {
    "no donation barrier": (DONATION, "", "race: .* grad"),
    "donation barrier on threadgroup memory": (DONATION, SCRATCH, "race: .* grad"),
    "no scratch barrier": (SCRATCH, "", "(race|unwritten memory): .* scratch"),
    "scratch barrier on device memory": (SCRATCH, DONATION, "race: .* scratch"),
    "barrier in one SIMD group": (DONATION, f"if (lid < 32) {DONATION}", "divergent"),
    "scratch reused": ("scratch + SIMD_SIZE", "scratch", "race: .* scratch"),
    "scratch too small": ("scratch[2 * xent::", "scratch[xent::", "out of bounds: .* scratch"),
    "idle SIMD groups read": ("lane < threads.size / SIMD_SIZE", "lane < 32", "unwritten memory"),
    "wide loads unaligned": ("% 16 / sizeof(T)", "% 8 / sizeof(T)", "misaligned"),
    "read past the row": ("i < row.n_edges", "i <= row.n_edges", "race|out of bounds"),
    "target unchecked": (
        "row.target < row.axis_size ?",
        "row.axis_size > 0 ?",
        "out of bounds: read",
    ),
    "blocks skipped": (
        "+= BLOCK_READS * row.stride",
        "+= 8 * row.stride",
        "unwritten output: grad",
    ),
    "an edge a thread": ("i += row.threads.size", "i += SIMD_SIZE", "unwritten output: grad"),
    "threads not those of the host": ("THREAD < axis", "THREAD <= axis", "unwritten output: loss"),
}

WRONG = {
    "negative targets do not wrap": ("< 0 ? axis_size : 0u", "< 0 ? 2 * axis_size : 0u"),
    "maximum starts at -inf": ("{-FLT_MAX, 0.0f}", "{-INFINITY, 0.0f}"),
    "log added first": (
        "(n.maxval - xent::target_logit(row)) + precise::log(n.sum)",
        "(n.maxval + precise::log(n.sum)) - xent::target_logit(row)",
    ),
    "softmax always from the loss": ("LOSS = 32.0f", "LOSS = INFINITY"),
    "target at an edge counted twice": ("<1>(n, &val, row.target - col)", "<1>(n, &val, 1)"),
    "a SIMD group for a short row": ("threads.size >= SIMD_SIZE", "true"),
    "bare log of a small loss": ("precise::log(xp1)", "log(xp1)"),
    "fast log of an empty sum": ("precise::log(n.sum)", "fast::log(n.sum)"),
}


def run(header):
    # Rows start at every alignment. 64 threads loop over the first size, and hold the second.
    for size in 1283, 767, 19, 16:
        logits, _, cotangent = random_case((6, size), "float32")
        targets = np.int32([3, -1, 7, 7, 0, size + 99])
        logits[0, 3] = 19
        logits[1, -1] = 9
        logits[2] = 1e8
        logits[3, : size // 2] = -np.inf
        logits[4] = -np.inf
        case = logits, targets, cotangent
        assert_matches(*Kernels(jit=True, limit=64, header=header)(*case, donate=True), *case)


def planted(old, new):
    assert old in HEADER
    return HEADER.replace(old, new)


def test_the_header_passes_the_fault_checks_when_no_fault_is_planted():
    run(HEADER)


def test_the_kernels_keep_a_nan_even_with_a_max_that_drops_it():
    """The simulator's bare one keeps it, and a GPU's may do either."""
    kernels = Kernels(jit=True, header=re.sub(r"\bmax\(", "precise::max(", HEADER))
    for size in 37, 4099:
        logits, targets, cotangent = random_case((4, size), "float32")
        logits[0, 0] = logits[1, size // 2] = logits[2, targets[2]] = np.nan
        assert_matches(*kernels(logits, targets, cotangent), logits, targets, cotangent)


@pytest.mark.parametrize("name", UNDEFINED)
def test_the_simulator_catches_undefined_behaviour_planted_in_the_header(name):
    old, new, message = UNDEFINED[name]
    with pytest.raises(Fault, match=message):
        run(planted(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_the_float64_reference_catches_wrong_arithmetic_planted_in_the_header(name):
    header = planted(*WRONG[name])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run(header)
