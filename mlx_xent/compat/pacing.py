"""All that leans on MLX's scheduler. tests/package/test_memory.py fails if that changes.

MLX allocates an op's output when it encodes the op, and frees its inputs once the device has
run it. The host encodes far ahead, so a dependency orders the work but not the memory. It
does stop while more than 10 tasks are unfinished, so we hold it back with empty tasks.
"""

import functools
import os
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import mlx.core as mx

from .arithmetic import constant

Tree = TypeVar("Tree")

# Given FEW and MANY in turn, or HALF twice, the host waits for the last step but one, so the
# device always has work. Given ALL, it waits for the last. That is a task more than it needs,
# since MLX counts a task as finished just before it frees the task's arrays.
FEW, HALF, MANY, ALL = 2, 6, 10, 12

_CPU_OPS_PER_TASK = 5
# A GPU task ends once its arrays pass this many times 2**20 elements, on the largest devices.
_COMMIT_LIMIT = {"metal": 50, "cuda": 1000}
_LOWEST_COMMIT_LIMIT = 40  # on any device
# Metal counts a buffer once however often it is bound.
_MAX_COPIES = {"metal": 1, "cuda": 32}
# Past this limit the ballast would take more memory than pacing saves.
_MAX_COMMIT_LIMIT = 1000
# The arrays of a step that one kernel binds. Metal allows 31 buffers in all.
_MAX_BOUND = 24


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

    def after(self, tree: Tree, step: Collection[mx.array], tasks: int) -> Tree:
        """Lists and dicts of arrays, for use after `step` and that many empty tasks."""
        arrays: list[mx.array] = []
        _mapped(arrays.append, tree)
        if not step or not arrays:
            return tree
        waits = [mx.stop_gradient(x) for x in step]
        if tasks and self.platform == "cpu":
            waits = [_after_cpu_tasks(waits, tasks)]
        elif tasks and self._copies:
            waits = [self._after_gpu_tasks(waits, tasks)]
        waiting = iter(mx.depends(arrays, waits))
        return _mapped(lambda _: next(waiting), tree)

    def _after_gpu_tasks(self, step: list[mx.array], tasks: int) -> mx.array:
        """On Metal a kernel waits only for the arrays that it binds, whatever it depends on."""
        token, step = constant((0,), mx.int32), [x for x in step if x.size]
        while len(step) > _MAX_BOUND:
            token, step = _idle(self.platform, token, step[:_MAX_BOUND]), step[_MAX_BOUND:]
        for _ in range(tasks):
            token, step = _idle(self.platform, token, [*self._copies, *step]), []
        return token

    @functools.cached_property
    def _copies(self) -> list[mx.array]:
        """What a kernel has to bind to end a GPU task. Nothing if that is out of reach."""
        if (limit := _commit_limit()) > _MAX_COMMIT_LIMIT:
            message = (
                f"MLX_MAX_MB_PER_BUFFER is {limit}, so mlx_xent cannot bound the memory of the "
                f"logits. Set it to at most {_MAX_COMMIT_LIMIT}."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return []
        if size := ballast_bytes(self.ballast):
            ballast = _idle(self.platform, constant((0,), mx.int32), [], size, mx.uint8)
        else:
            # A device counts the elements in memory, of which a broadcast array has few. This
            # copies a view, and shares the buffer of an ordinary or a transposed array.
            assert self.ballast is not None
            ballast = mx.contiguous(self.ballast, allow_col_major=True)
        return [ballast] * (((limit + 1) << 20) // ballast.size + 1)


def reached_in_order(arrays: list[mx.array], milestones: list[mx.array]) -> list[mx.array]:
    """`arrays`, at the end of a chain of ops that passes through these small arrays.

    `mx.compile` walks the graph by recursion, and a long chain overflows its stack. It takes an
    op's inputs in order and stops at what it has seen, so this leads it along the chain in stages.
    """
    stages = mx.depends(constant((0,), mx.int32), milestones)
    return mx.depends([stages, *arrays], [])[1:]


def ballast_bytes(at_hand: mx.array | None = None) -> int:
    """What a `Pacer` allocates, if the array that it is given is too small to end a task."""
    if platform() == "cpu" or (limit := _commit_limit()) > _MAX_COMMIT_LIMIT:
        return 0
    least = ((limit + 1) << 20) // _MAX_COPIES[platform()] + 1
    return least if at_hand is None or at_hand.size < least else 0


def is_a_task(size: int) -> bool:
    """Whether an op on this many elements ends a task, and so counts as one of the empty ones."""
    return platform() != "cpu" and size >> 20 > _commit_limit()


def _mapped(change: Callable[[mx.array], Any], tree: Any) -> Any:
    """`tree_map` for lists and flat dicts alone. An uncompiled step pays for it in every chunk."""
    if type(tree) is dict:
        return {name: change(x) for name, x in tree.items()}
    return [_mapped(change, x) for x in tree] if type(tree) is list else change(tree)


def _commit_limit() -> int:
    """The highest limit that the device may be using.

    Metal reads it from `mx.config` after every op. CUDA keeps the one that it started with, and so
    does Metal in MLX 0.32.2, which has no `mx.config`.
    """
    name = "MLX_MAX_MB_PER_BUFFER"
    at_start = int(os.environ.get(name) or _COMMIT_LIMIT[platform()])
    if not hasattr(mx, "config"):
        return at_start
    _let_the_device_set_its_defaults()
    return max(at_start, mx.config.get(name, _LOWEST_COMMIT_LIMIT))


@functools.cache
def _let_the_device_set_its_defaults() -> None:
    """`mx.config` keeps the first default that it is given, so an op has to come before we ask."""
    mx.eval(mx.arange(2))


def _after_cpu_tasks(step: list[mx.array], tasks: int) -> mx.array:
    token = mx.depends(constant((0,), mx.int32), step)
    for _ in range(tasks * _CPU_OPS_PER_TASK):
        token = mx.cumsum(token, 0)  # which mx.compile keeps
    return token


def _idle(
    platform: str, token: mx.array, bound: list[mx.array], size: int = 1, dtype: mx.Dtype = mx.int32
) -> mx.array:
    """The output of a kernel that binds some arrays and only copies the token."""
    return _idle_kernel(platform, len(bound), dtype)(
        inputs=[token, *bound],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        output_shapes=[(size,)],
        output_dtypes=[dtype],
        init_value=0 if size > 1 else None,
    )[0]


@functools.cache
def _idle_kernel(platform: str, n_bound: int, dtype: mx.Dtype) -> Any:
    """No template, whose arguments MLX would spell out in each of a chunk's many calls."""
    return getattr(mx.fast, f"{platform}_kernel")(
        name=f"xent_idle_{n_bound}_{dtype.size}",
        input_names=["token", *(f"bound{i}" for i in range(n_bound))],
        output_names=["out"],
        source="out[0] = token[0];",
        ensure_row_contiguous=False,
    )
