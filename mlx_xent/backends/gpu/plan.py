"""How rows are dealt to threads."""

import functools
from typing import NamedTuple

# These match cross_entropy.h.
SIMD_SIZE = 32
N_READS = 8

# Under every pipeline's thread limit, which a custom kernel cannot ask for.
THREADS = 256

LONGEST_THREAD_ROW = 64
LONGEST_SIMD_ROW = 2048
BUSY_THREADS = 65536  # about what fills a large GPU
MIN_STEPS = 4  # reads per thread that pay for a part's statistics
SPLIT_STEPS = 16  # reads per thread that pay for merging the parts
MAX_STEPS = 256  # keeps a thread's running sums accurate
MAX_GRID_WIDTH = 65536  # threadgroups; keeps a grid dimension within 32 bits


class Plan(NamedTuple):
    lanes: int  # threads that share a part: 1, a SIMD group or the threadgroup
    parts: int  # per row
    steps: int  # reads per thread
    grid: tuple[int, int, int]  # in threads


def _ceildiv(a: int, b: int) -> int:
    return -(-a // b)


@functools.lru_cache(maxsize=1024)
def plan(rows: int, classes: int, strided: bool) -> Plan:
    if strided or classes <= LONGEST_THREAD_ROW:
        lanes = 1
    elif classes <= LONGEST_SIMD_ROW:
        lanes = SIMD_SIZE
    else:
        lanes = THREADS

    # Shared reads are aligned, so they can begin N_READS - 1 classes early.
    steps = _ceildiv(classes + (N_READS - 1 if lanes > 1 else 0), lanes * N_READS)
    parts = _ceildiv(steps, MAX_STEPS)
    if steps > SPLIT_STEPS:
        parts = max(parts, min(BUSY_THREADS // (rows * lanes), steps // MIN_STEPS))

    groups = _ceildiv(rows * parts * lanes, THREADS)
    height = _ceildiv(groups, MAX_GRID_WIDTH)
    grid = (_ceildiv(groups, height) * THREADS, height, 1)
    return Plan(lanes, parts, _ceildiv(steps, parts), grid)
