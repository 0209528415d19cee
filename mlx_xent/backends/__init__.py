"""The back ends, which implement the kernels, and the choice among them.

`interface.py` says what a back end computes. `cpu/` and `gpu/` are the tuned back ends. If the one
for the default device cannot be loaded, the plain MLX ops of `composed.py` take its place.
"""

import functools
import os
import threading
import warnings

import mlx.core as mx

from . import cpu, gpu
from .composed import Composed
from .interface import Backend, Rows, Side

reference = Composed()

# Without the lock, threads that start together would each load the back end, and each warn.
_load_lock = threading.RLock()


def current() -> Backend:
    """Return the back end for the default device, or the one that MLX_XENT_BACKEND forces."""
    forced = os.environ.get("MLX_XENT_BACKEND")
    if not forced:
        with _load_lock:
            return _load_tuned(on_gpu=mx.default_device() == mx.gpu)
    if forced != "composed":
        raise ValueError(f"MLX_XENT_BACKEND is {forced!r}; it needs to be 'composed' or unset.")
    return reference


def select(rows: Rows | Side) -> Backend:
    """Return the back end for these logits. A kernel cannot be launched on an empty array."""
    return current() if rows.logits.size else reference


@functools.cache
def _load_tuned(on_gpu: bool) -> Backend:
    """Return the device's tuned back end. If it does not load, warn and return the reference."""
    try:
        return gpu.load() if on_gpu else cpu.load()
    except RuntimeError as error:
        message = f"mlx_xent is using plain MLX ops, which take more time and memory: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return reference
