"""How rows are dealt to threads."""

import functools
from typing import NamedTuple

from ...compat.arithmetic import ceildiv

SIMD_SIZE = 32
STEP = 16  # classes for one thread: whole pairs of 16 byte reads

# Under every pipeline's thread limit, which a custom kernel cannot ask for.
THREADS = 256

LONGEST_THREAD_ROW = 64
LONGEST_SIMD_ROW = 4096
BUSY_THREADS = 65536  # about what fills a large GPU
SPLIT_STEPS = 4  # a row of more steps is worth splitting, into parts of at least MIN_STEPS
MIN_STEPS = 2
MAX_PARTS = 32  # every thread merges them
MAX_STEPS = 128  # keeps a thread's running sums accurate
MAX_GRID_WIDTH = 65536  # threadgroups; keeps a grid dimension within 32 bits


class Plan(NamedTuple):
    lanes: int  # threads that share a part: 1, a SIMD group or the threadgroup
    parts: int  # per row
    span: int  # classes per part
    grid: tuple[int, int, int]  # in threads


@functools.lru_cache(maxsize=1024)
def plan(rows: int, classes: int, strided: bool, split: bool = True) -> Plan:
    if strided or classes <= LONGEST_THREAD_ROW:
        lanes = 1
    elif classes <= LONGEST_SIMD_ROW:
        lanes = SIMD_SIZE
    else:
        lanes = THREADS

    steps = ceildiv(classes, lanes * STEP)
    parts = ceildiv(steps, MAX_STEPS) if split else 1
    if split and steps > SPLIT_STEPS:
        parts = max(parts, min(BUSY_THREADS // (rows * lanes), steps // MIN_STEPS, MAX_PARTS))

    groups = ceildiv(rows * parts * lanes, THREADS)
    height = ceildiv(groups, MAX_GRID_WIDTH)
    grid = (ceildiv(groups, height) * THREADS, height, 1)
    return Plan(lanes, parts, ceildiv(steps, parts) * lanes * STEP, grid)
