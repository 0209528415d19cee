"""Holds the host back, so that one chunk's memory is freed before the next one's is taken.

MLX allocates an op's output when the host encodes the op, and frees the inputs once the device has
run it. The host encodes far ahead, so a dependency orders the work but does not bound the memory.
A lazy graph has no op that makes the host wait.

But MLX groups ops into *tasks*, and blocks the host while more than 10 of them are unfinished. So
we queue empty tasks behind a piece of work: the host gets past the eleventh only when that work is
done. On the CPU an empty task is a few tiny ops. On a GPU a task ends when the arrays that it
binds pass a size, the *commit limit*, so an empty task is a no-op kernel that binds a large array,
the *ballast*.

See `test_the_host_waits_between_the_chunks_of_a_small_head`, which counts tasks by the rules in
MLX's source, and `test_the_memory_bound_fails_without_pacing`, which measures.
"""

import enum
import functools
import os
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import mlx.core as mx

from .arithmetic import constant

Tree = TypeVar("Tree")


class Wait(enum.IntEnum):
    """How far the device must have got before the host goes on, as a number of empty tasks."""

    # The arrays are only ordered after the work, and the host runs ahead.
    NONE = 0
    # The work has finished and its arrays are freed. That takes 11 tasks and one more, since MLX
    # counts a task as finished just before it frees the task's arrays.
    FOR_THIS_WORK = 12
    # In a row of equal blocks, the one before the last has finished. Two such waits add up to
    # FOR_THIS_WORK, so the device is never idle and two blocks are alive.
    FOR_PREVIOUS_BLOCK = 6
    # These two also add up to it. With one after each stage of a chunk, and the other after its
    # last matmul, the host encodes the next chunk while only that matmul is still running.
    INSIDE_CHUNK = 2
    FOR_PREVIOUS_CHUNK = 10


_CPU_OPS_PER_TASK = 5

# Commit limits are in units of 2**20 elements. These are the defaults of the largest devices.
_DEFAULT_COMMIT_LIMIT = {"metal": 50, "cuda": 1000}
_LOWEST_COMMIT_LIMIT = 40  # of any device
_MAX_COMMIT_LIMIT = 1000  # Past this, the ballast would take more memory than pacing saves.
_COMMIT_LIMIT_NAME = "MLX_MAX_MB_PER_BUFFER"
# CUDA counts a buffer each time that it is bound, and Metal only once.
_MAX_BALLAST_BINDINGS = {"metal": 1, "cuda": 32}
# One no-op kernel binds at most this many arrays of the work. Metal allows 31 buffers in all.
_MAX_BOUND_ARRAYS = 24


def platform() -> str:
    """Return the platform of the default device: "cpu", "metal" or "cuda"."""
    if mx.default_device() != mx.gpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


class Pacer:
    """Makes arrays wait for earlier work.

    Args:
        ballast: A large array that is alive anyway, such as the head's weight. Its values are not
            used. If there is none, or it is too small, the pacer allocates one.
    """

    def __init__(self, ballast: mx.array | None = None) -> None:
        self.platform = platform()
        self.ballast = ballast

    def after(
        self, tree: Tree, work: Collection[mx.array], wait: Wait, last_op_size: int = 0
    ) -> Tree:
        """Return the same lists and dicts of arrays, for ops that must come after `work`.

        `last_op_size` is how many elements the last ops of `work` bind. If that passes the commit
        limit they are a task of their own, which stands in for one of the empty ones.
        """
        arrays: list[mx.array] = []
        _map_arrays(arrays.append, tree)
        if not work or not arrays:
            return tree
        n_tasks = int(wait)
        if wait is Wait.FOR_PREVIOUS_CHUNK and self._ends_a_task(last_op_size):
            n_tasks -= 1

        dependencies = [mx.stop_gradient(x) for x in work]
        if n_tasks and self.platform == "cpu":
            dependencies = [_queue_cpu_tasks(dependencies, n_tasks)]
        elif n_tasks and self._ballast_bindings:
            dependencies = [self._queue_gpu_tasks(dependencies, n_tasks)]
        waiting = iter(mx.depends(arrays, dependencies))
        return _map_arrays(lambda _: next(waiting), tree)

    def _ends_a_task(self, n_elements: int) -> bool:
        return self.platform != "cpu" and n_elements >> 20 > self._commit_limit

    def _queue_gpu_tasks(self, work: list[mx.array], n_tasks: int) -> mx.array:
        """Return the output of the last task.

        On Metal a kernel waits only for the arrays that it binds, whatever `mx.depends` says, so
        the first kernel binds the work.
        """
        baton = constant((0,), mx.int32)  # Each kernel passes it on to the next.
        unbound = [x for x in work if x.size]  # Metal has no buffer for an empty array.
        while len(unbound) > _MAX_BOUND_ARRAYS:
            baton = _no_op(self.platform, baton, unbound[:_MAX_BOUND_ARRAYS])
            unbound = unbound[_MAX_BOUND_ARRAYS:]
        for _ in range(n_tasks):
            baton = _no_op(self.platform, baton, [*self._ballast_bindings, *unbound])
            unbound = []
        return baton

    @functools.cached_property
    def _commit_limit(self) -> int:
        return _commit_limit()

    @functools.cached_property
    def _ballast_bindings(self) -> list[mx.array]:
        """What a kernel has to bind to end a GPU task, or nothing if that is out of reach."""
        limit = self._commit_limit
        if limit > _MAX_COMMIT_LIMIT:
            message = (
                f"{_COMMIT_LIMIT_NAME} is {limit}, so mlx_xent cannot bound the memory of the "
                f"logits. Set it to at most {_MAX_COMMIT_LIMIT}."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return []
        n_bytes = ballast_bytes(self.ballast)
        if n_bytes:
            ballast = _no_op(self.platform, constant((0,), mx.int32), [], n_bytes, mx.uint8)
        else:
            # A device counts the elements in memory, of which a broadcast array has few. This
            # copies a view, and shares the buffer of an ordinary or a transposed array.
            assert self.ballast is not None
            ballast = mx.contiguous(self.ballast, allow_col_major=True)
        return [ballast] * (((limit + 1) << 20) // ballast.size + 1)


def ballast_bytes(at_hand: mx.array | None = None) -> int:
    """Return what a `Pacer` allocates. That is 0 if the array at hand is large enough."""
    if platform() == "cpu":
        return 0
    limit = _commit_limit()
    if limit > _MAX_COMMIT_LIMIT:
        return 0
    least = ((limit + 1) << 20) // _MAX_BALLAST_BINDINGS[platform()] + 1
    return least if at_hand is None or at_hand.size < least else 0


def reached_in_order(arrays: list[mx.array], milestones: list[mx.array]) -> list[mx.array]:
    """Return `arrays`, which end a long chain of ops that passes through these small arrays.

    `mx.compile` walks the graph by recursion, and a long chain overflows its stack. It takes an
    op's inputs in order and stops at what it has seen, so this leads it along the chain in stages.
    See `test_compiling_many_chunks_takes_no_deep_stack`.
    """
    stages = mx.depends(constant((0,), mx.int32), milestones)
    return mx.depends([stages, *arrays], [])[1:]


def _map_arrays(change: Callable[[mx.array], Any], tree: Any) -> Any:
    """A quicker `tree_map`, for lists and flat dicts. Uncompiled, it runs for every chunk."""
    if type(tree) is dict:
        return {name: change(x) for name, x in tree.items()}
    if type(tree) is list:
        return [_map_arrays(change, x) for x in tree]
    return change(tree)


def _commit_limit() -> int:
    """Return the highest limit that the device may be using.

    Metal takes it from `mx.config` after every op. CUDA keeps the one that it started with, and so
    does Metal in MLX 0.32.2, which has no `mx.config`.
    """
    at_start = int(os.environ.get(_COMMIT_LIMIT_NAME) or _DEFAULT_COMMIT_LIMIT[platform()])
    if not hasattr(mx, "config"):
        return at_start
    _let_the_device_set_its_defaults()
    return max(at_start, mx.config.get(_COMMIT_LIMIT_NAME, _LOWEST_COMMIT_LIMIT))


@functools.cache
def _let_the_device_set_its_defaults() -> None:
    """Run an op before we ask, because `mx.config` keeps the first default that it is given.

    See `test_the_device_gives_mx_config_its_default_before_we_ask`.
    """
    mx.eval(mx.arange(2))


def _queue_cpu_tasks(work: list[mx.array], n_tasks: int) -> mx.array:
    """Return the output of the last task."""
    baton = mx.depends(constant((0,), mx.int32), work)
    for _ in range(n_tasks * _CPU_OPS_PER_TASK):
        baton = mx.cumsum(baton, 0)  # mx.compile would fuse or drop a simpler op.
    return baton


def _no_op(
    platform: str, baton: mx.array, bound: list[mx.array], size: int = 1, dtype: mx.Dtype = mx.int32
) -> mx.array:
    """Return the output of a kernel that binds some arrays, and only copies the baton."""
    kernel = _no_op_kernel(platform, len(bound), dtype)
    (output,) = kernel(
        inputs=[baton, *bound],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        output_shapes=[(size,)],
        output_dtypes=[dtype],
        init_value=0 if size > 1 else None,
    )
    return output


@functools.cache
def _no_op_kernel(platform: str, n_bound: int, dtype: mx.Dtype) -> Any:
    """Return the kernel. It has no template, whose arguments MLX would spell out in every call."""
    make_kernel = getattr(mx.fast, f"{platform}_kernel")
    return make_kernel(
        name=f"xent_idle_{n_bound}_{dtype.size}",
        input_names=["baton", *(f"bound{i}" for i in range(n_bound))],
        output_names=["out"],
        source="out[0] = baton[0];",
        ensure_row_contiguous=False,
    )
