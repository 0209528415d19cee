"""A stand-in for `--wandb` that writes to a file. Trainers print only 3 or 4 decimals.

It adds what the host has spent so far to each report.
"""

import ctypes
import json
import time
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

_n_updates = 0  # In a compiled step, the optimizer's Python runs once for each trace.


def init(**_: Any) -> SimpleNamespace:
    update = Optimizer.update

    def count_and_update(*args: Any, **options: Any) -> None:
        global _n_updates
        _n_updates += 1
        update(*args, **options)

    Optimizer.update = count_and_update  # type: ignore[method-assign]
    return SimpleNamespace(log=log, finish=lambda: None)


def log(report: dict[str, Any], step: int) -> None:
    # MLX builds and traces graphs in this thread, and computes in others.
    host = {"n_updates": _n_updates, "thread_s": time.thread_time(), "heap_bytes": _heap_bytes()}
    with open("reports.jsonl", "a") as file:
        print(json.dumps(report | {"host": host}), file=file)


def _heap_bytes() -> int | None:
    """Return what `malloc` has given out, less the arrays of MLX's CPU build. It needs glibc."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd - mx.get_active_memory() - mx.get_cache_memory()


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())
