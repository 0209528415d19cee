"""Prepares a program that `trainer_runs` launches, on stock MLX and through `run` alike.

Python imports this module at startup. It seeds MLX, adds a field that only Metal reports, and
writes the CPU time, the peak memory and the head's work to cost.json at exit.
"""

import atexit
import ctypes
import json
import os
import time
from pathlib import Path


def prepare_process(vocabulary_size: int) -> None:
    import mlx.core as mx

    mx.random.seed(0)  # mlx-lm-lora draws its adapters before it seeds MLX
    if not mx.metal.is_available():
        info = mx.device_info() | {"max_recommended_working_set_size": 1 << 40}  # which it reads
        vars(mx)["device_info"] = lambda *_: info

    process = ctypes.CDLL(None)
    head_work = ctypes.c_int64(0)
    if hasattr(process, "head_multiplications"):  # head_work.c is preloaded
        ctypes.c_int.in_dll(process, "vocabulary_size").value = vocabulary_size
        head_work = ctypes.c_int64.in_dll(process, "head_multiplications")

    def write_cost() -> None:
        cost = {"cpu_s": time.process_time(), "peak_bytes": mx.get_peak_memory()}
        Path("cost.json").write_text(json.dumps(cost | {"head_work": head_work.value}))

    atexit.register(write_cost)


if size := os.environ.pop("MEASURE_WITH_VOCABULARY", None):  # this process, and not its children
    prepare_process(int(size))
