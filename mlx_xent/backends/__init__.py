"""Choosing the back end."""

import functools
import os
import threading
import warnings

import mlx.core as mx

from . import cpu, gpu
from .composed import Composed
from .interface import Backend, Rows, Side

reference = Composed()
_first_use = threading.RLock()


def current() -> Backend:
    """The back end for the default device."""
    forced = os.environ.get("MLX_XENT_BACKEND")
    if not forced:
        with _first_use:  # or each thread would load it, and warn, for itself
            return _tuned(on_gpu=mx.default_device() == mx.gpu)
    if forced != "composed":
        raise ValueError(f"MLX_XENT_BACKEND is {forced!r}; it needs to be 'composed' or unset.")
    return reference


def select(rows: Rows | Side) -> Backend:
    # There is nothing to launch a kernel on in an empty array.
    return current() if rows.logits.size else reference


@functools.cache
def _tuned(on_gpu: bool) -> Backend:
    try:
        return gpu.load() if on_gpu else cpu.load()
    except RuntimeError as error:
        message = f"mlx_xent is using plain MLX ops, which take more time and memory: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return reference
