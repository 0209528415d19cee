"""How rows are dealt to threads."""

import functools
from typing import NamedTuple

# These match cross_entropy.h and rows.h.
SIMD_SIZE = 32
N_READS = 8
STEP = 2 * N_READS  # classes that a thread takes at once

# Under every pipeline's thread limit, which a custom kernel cannot ask for.
THREADS = 256

LONGEST_THREAD_ROW = 64
LONGEST_SIMD_ROW = 4096
BUSY_THREADS = 65536  # about what fills a large GPU
SPLIT_STEPS = 4  # a row of more steps is worth splitting, into parts of at least MIN_STEPS
MIN_STEPS = 2
MAX_PARTS = 32  # every thread merges them
MAX_STEPS = 128  # keeps a thread's running sums accurate
WEIGHTED_STEPS = 32  # keeps a part's class weights in the nearest cache
MAX_GRID_WIDTH = 65536  # threadgroups; keeps a grid dimension within 32 bits


class Plan(NamedTuple):
    lanes: int  # threads that share a part: 1, a SIMD group or the threadgroup
    parts: int  # per row
    steps: int  # per thread
    grid: tuple[int, int, int]  # in threads


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


@functools.lru_cache(maxsize=1024)
def plan(rows: int, classes: int, strided: bool, weighted: bool) -> Plan:
    """`weighted` rows read all the class weights, which are twice as large as half logits."""
    max_steps = MAX_STEPS
    if strided or classes <= LONGEST_THREAD_ROW:
        lanes = 1
    elif classes <= LONGEST_SIMD_ROW:
        lanes = SIMD_SIZE
    elif weighted and rows >= THREADS:
        lanes, max_steps = SIMD_SIZE, WEIGHTED_STEPS  # so that a threadgroup's rows share them
    else:
        lanes = THREADS

    # Shared reads are aligned, so they can begin N_READS - 1 classes early.
    steps = ceildiv(classes + (N_READS - 1 if lanes > 1 else 0), lanes * STEP)
    parts = ceildiv(steps, max_steps)
    if steps > SPLIT_STEPS:
        parts = max(parts, min(BUSY_THREADS // (rows * lanes), steps // MIN_STEPS, MAX_PARTS))

    groups = ceildiv(rows * parts * lanes, THREADS)
    height = ceildiv(groups, MAX_GRID_WIDTH)
    grid = (ceildiv(groups, height) * THREADS, height, 1)
    return Plan(lanes, parts, ceildiv(steps, parts), grid)
