"""Each fault is written into the real header, and must be caught."""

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
    "barrier in one SIMD group": (DONATION, f"if (p.simd_id == 0) {DONATION}", "divergent"),
    "scratch reused": ("scratch + SIMD_SIZE", "scratch", "race: .* scratch"),
    "scratch too small": ("scratch[2 * xent::", "scratch[xent::", "out of bounds: .* scratch"),
    "idle SIMD groups read": ("p.lane < p.n_simds", "p.lane < 32", "unwritten memory"),
    "wide loads unaligned": ("% 16 / sizeof(T)", "% 8 / sizeof(T)", "misaligned"),
    "read past the row": ("s.edge < size ?", "s.edge <= size ?", "race|out of bounds"),
    "target unchecked": ("target < size ?", "size > 0 ?", "out of bounds: read"),
    "unpaired read skipped": ("i < s.end; i += s.stride", "false;", "unwritten output: grad"),
}

WRONG = {
    "negative targets do not wrap": ("target < 0 ? size : 0u", "target < 0 ? size + size : 0u"),
    "maximum starts at -inf": ("{-FLT_MAX, 0.0f}", "{-INFINITY, 0.0f}"),
    "log added first": (
        "(n.maxval - score) + precise::log(n.sum)",
        "(n.maxval + precise::log(n.sum)) - score",
    ),
    "softmax always from the loss": ("LOSS = 32.0f", "LOSS = INFINITY"),
    "target at an edge counted twice": (" && s.edge != target", ""),
    "bare log of a small loss": ("precise::log(xp1)", "log(xp1)"),
    "fast log of an empty sum": ("precise::log(n.sum)", "fast::log(n.sum)"),
}


def run(header):
    # Rows start at every alignment, and 64 threads take a pair of reads and one more.
    logits, _, cotangent = random_case((6, 767), "float32")
    targets = np.int32([3, -1, 7, 7, 0, 900])
    logits[0, 3] = 19
    logits[1, -1] = 9
    logits[2] = 1e8
    logits[3, :300] = -np.inf
    logits[4] = -np.inf
    case = logits, targets, cotangent
    assert_matches(*Kernels(jit=True, threads=64, header=header)(*case, donate=True), *case)


def planted(old, new):
    assert old in HEADER
    return HEADER.replace(old, new)


def test_the_case_passes_without_a_fault():
    run(HEADER)


@pytest.mark.parametrize("name", UNDEFINED)
def test_simulator_catches(name):
    old, new, message = UNDEFINED[name]
    with pytest.raises(Fault, match=message):
        run(planted(old, new))


@pytest.mark.parametrize("name", WRONG)
def test_reference_catches(name):
    header = planted(*WRONG[name])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run(header)
