"""All that leans on MLX's scheduler. tests/package/test_memory.py fails if that changes.

MLX allocates an op's output when it encodes the op, and frees its inputs once the device has
run it. The host encodes far ahead, so a dependency orders the work but not the memory. It
does stop while more than 10 tasks are unfinished, so we hold it back with empty tasks.
"""

import functools
import os
from collections.abc import Collection
from typing import Any

import mlx.core as mx

from .arithmetic import constant
from .autodiff import Named

# Given FEW and MANY in turn, or HALF twice, the host waits for the last step but one, so the
# device always has work. Given ALL, it waits for the last.
FEW, HALF, MANY, ALL = 2, 6, 9, 11

_CPU_OPS_PER_TASK = 5
# A GPU task ends once its arrays pass this many times 2**20 elements, on the largest devices.
_COMMIT_LIMIT = {"metal": 50, "cuda": 1000}
# Metal counts a buffer once however often it is bound.
_MAX_COPIES = {"metal": 1, "cuda": 32}


def platform() -> str:
    """That of the default device: "cpu", "metal" or "cuda"."""
    if mx.default_device() != mx.gpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


class Pacer:
    """Holds the host back between steps, so that memory is freed before more is taken.

    `ballast` is a large array that is alive anyway. It is not read.
    """

    def __init__(self, ballast: mx.array | None = None) -> None:
        self.platform, self.ballast = platform(), ballast

    def after(self, arrays: Named, step: Collection[mx.array], tasks: int) -> Named:
        """`arrays`, for use after `step` and that many empty tasks."""
        if not step or not arrays:
            return arrays
        waits = [mx.stop_gradient(x) for x in step]
        if tasks:
            token = mx.depends(constant((0,), mx.int32), waits)
            if self.platform == "cpu":
                for _ in range(tasks * _CPU_OPS_PER_TASK):
                    token = mx.cumsum(token, 0)  # which mx.compile keeps
            else:
                for _ in range(tasks):
                    token = _idle(self.platform, token, self._copies)
            waits = [token]
        return dict(zip(arrays, mx.depends(list(arrays.values()), waits), strict=True))

    @functools.cached_property
    def _copies(self) -> list[mx.array]:
        """What a kernel has to bind to end a GPU task."""
        setting = os.environ.get("MLX_MAX_MB_PER_BUFFER") or _COMMIT_LIMIT[self.platform]
        limit = (min(int(setting), _COMMIT_LIMIT["cuda"]) + 1) << 20
        ballast, least = self.ballast, limit // _MAX_COPIES[self.platform] + 1
        if ballast is None or ballast.size < least:
            ballast = _idle(self.platform, constant((0,), mx.int32), [], least, mx.uint8)
        return [ballast] * (limit // ballast.size + 1)


def _idle(
    platform: str, token: mx.array, bound: list[mx.array], size: int = 1, dtype: mx.Dtype = mx.int32
) -> mx.array:
    """The output of a kernel that binds some arrays and only copies the token."""
    return _idle_kernel(platform, len(bound))(
        inputs=[token, *bound],
        template=[("Out", dtype), *[("Ballast", x.dtype) for x in bound[:1]]],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        output_shapes=[(size,)],
        output_dtypes=[dtype],
        init_value=0 if size > 1 else None,
    )[0]


@functools.cache
def _idle_kernel(platform: str, copies: int) -> Any:
    return getattr(mx.fast, f"{platform}_kernel")(
        name=f"xent_idle_{copies}",
        input_names=["token", *(f"ballast{i}" for i in range(copies))],
        output_names=["out"],
        source="out[0] = Out(token[0]);",
        ensure_row_contiguous=False,
    )
