"""All that leans on MLX's scheduler. tests/package/test_memory.py fails if that changes.

MLX allocates an op's output when it encodes the op, and frees its inputs once the device has
run it. The host encodes far ahead, so a dependency orders the work but not the memory. It
does stop while more than 10 tasks are unfinished, so we hold it back with empty tasks.
"""

import functools
import os
from typing import Any

import mlx.core as mx

from .. import backends
from ..arithmetic import constant

# Each stays below MLX's limit of 10, and the two together pass it.
FEW, MANY = 2, 9

_CPU_OPS_PER_TASK = 5
# A GPU task ends once its inputs pass this many times 2**20 elements, on the largest devices.
_COMMIT_LIMITS = {"metal": 50, "cuda": 1000}
# Metal counts a buffer once however often it is bound.
_MAX_COPIES = {"metal": 1, "cuda": 32}


def after(
    arrays: list[mx.array], step: list[mx.array], tasks: int, ballast: mx.array
) -> list[mx.array]:
    """`arrays`, for use after `step` and that many empty tasks.

    Give steps FEW and MANY in turn, and the host waits for the last step but one: the device
    always has work, and memory is freed before more is taken. `ballast` is any large array
    that is alive anyway. It is not read.
    """
    token = mx.depends(constant((0,), mx.int32), step)
    if copies := _copies_to_commit(ballast):
        for _ in range(tasks):
            token = _idle_kernel(copies)(
                inputs=[token, *[ballast] * copies],
                template=[("T", ballast.dtype)],
                grid=(1, 1, 1),
                threadgroup=(1, 1, 1),
                output_shapes=[token.shape],
                output_dtypes=[token.dtype],
            )[0]
    else:
        # Works anywhere, but a GPU idles during the round trip. mx.compile keeps a cumsum.
        for _ in range(tasks * _CPU_OPS_PER_TASK):
            token = mx.cumsum(token, 0, stream=mx.cpu)
    return mx.depends(arrays, token)


def _copies_to_commit(ballast: mx.array) -> int:
    """How often a kernel has to bind `ballast` to end a GPU task, or 0 if it cannot."""
    name = backends.current().name
    if mx.default_device() != mx.gpu or name not in _COMMIT_LIMITS:
        return 0
    limit = int(os.environ.get("MLX_MAX_MB_PER_BUFFER") or _COMMIT_LIMITS[name])
    copies = ((limit + 1) << 20) // max(ballast.size, 1) + 1
    return copies if copies <= _MAX_COPIES[name] else 0


@functools.cache
def _idle_kernel(copies: int) -> Any:
    make_kernel = mx.fast.metal_kernel if mx.metal.is_available() else mx.fast.cuda_kernel
    return make_kernel(
        name=f"xent_idle_{copies}",
        input_names=["token", *(f"ballast{i}" for i in range(copies))],
        output_names=["out"],
        source="out[0] = token[0];",
        ensure_row_contiguous=False,
    )
