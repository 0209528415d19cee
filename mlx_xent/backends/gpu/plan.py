"""Decides how the GPU's threads share the rows.

A row is split into one or more parts, and each part is shared by some threads, its lanes. They
go through their part in steps, in each of which a lane takes `STEP` classes.
"""

import functools
from typing import NamedTuple

from ...compat.arithmetic import ceildiv

SIMD_SIZE = 32
STEP = 16  # This many classes make whole pairs of 16-byte loads.

# The size of a threadgroup. A custom kernel cannot ask for its pipeline's limit, so this is under
# every pipeline's.
THREADS = 256

# These are the longest rows, in classes, that go to one thread and to one SIMD group.
LONGEST_THREAD_ROW = 64
LONGEST_SIMD_ROW = 4096

BUSY_THREADS = 65536  # About this many threads fill a large GPU.
SPLIT_STEPS = 4  # A row of more steps is worth splitting to fill the GPU.
MIN_STEPS = 2  # Such a split leaves each part at least this many steps.
MAX_PARTS = 32  # Such a split makes few parts, because every thread merges them all.
MAX_STEPS = 128  # A longer part would make a thread's running sums inaccurate.
MAX_GRID_WIDTH = 65536  # This many threadgroups keep a dimension of the grid within 32 bits.


class Plan(NamedTuple):
    """How one launch deals its rows to threads."""

    lanes: int  # threads that share a part: 1, a SIMD group or the threadgroup
    parts: int  # per row
    span: int  # classes per part
    grid: tuple[int, int, int]  # in threads


@functools.lru_cache(maxsize=1024)
def plan(n_rows: int, classes: int, strided: bool, split: bool = True) -> Plan:
    """Return the plan for logits of this size.

    `strided` says that other axes follow the class axis. Without `split`, each row is one part.
    """
    # With strided classes, neighbouring threads take neighbouring rows, so their loads coalesce.
    if strided or classes <= LONGEST_THREAD_ROW:
        lanes = 1
    elif classes <= LONGEST_SIMD_ROW:
        lanes = SIMD_SIZE
    else:
        lanes = THREADS

    steps = ceildiv(classes, lanes * STEP)
    parts = ceildiv(steps, MAX_STEPS) if split else 1
    if split and steps > SPLIT_STEPS:
        parts_to_fill_gpu = BUSY_THREADS // (n_rows * lanes)
        parts_worth_making = min(parts_to_fill_gpu, steps // MIN_STEPS, MAX_PARTS)
        parts = max(parts, parts_worth_making)
    span = ceildiv(steps, parts) * lanes * STEP

    threadgroups = ceildiv(n_rows * parts * lanes, THREADS)
    height = ceildiv(threadgroups, MAX_GRID_WIDTH)
    width = ceildiv(threadgroups, height)
    return Plan(lanes, parts, span, grid=(width * THREADS, height, 1))
