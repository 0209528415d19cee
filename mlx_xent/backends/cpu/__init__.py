"""The CPU back end. Its kernels are in C++, with vector instructions and threads.

A binary fits only one build of MLX, so it is compiled on first use. `cache.py` finds it, `build.py`
compiles it, `probe.py` tests it, and `backend.py` calls it.
"""

import os

from . import cache
from .backend import CpuBackend

__all__ = ["CpuBackend", "load"]


def load() -> CpuBackend:
    """Return the back end, or raise a RuntimeError that says why not and what to do about it."""
    threads = _thread_count()  # A bad setting fails before a build is paid for.
    return CpuBackend(cache.load_extension(), threads)


def _thread_count() -> int:
    """Return MLX_XENT_THREADS, or else the number of cores that this process may use."""
    setting = os.environ.get("MLX_XENT_THREADS")
    if not setting:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
    is_valid = setting.isdecimal() and 0 < int(setting) < 2**31
    if not is_valid:
        raise RuntimeError(f"MLX_XENT_THREADS must be a positive integer, got {setting!r}")
    return int(setting)
