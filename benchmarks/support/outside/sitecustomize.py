"""Prepares a program that `trainer_runs` launches, on stock MLX and through `run` alike.

Python imports this module at startup. It seeds MLX, adds a field that only Metal reports, and
writes the CPU time and the peak memory to cost.json at exit.
"""

import atexit
import json
import os
import time
from pathlib import Path


def prepare_process() -> None:
    import mlx.core as mx

    mx.random.seed(0)  # mlx-lm-lora draws its adapters before it seeds MLX
    if not mx.metal.is_available():
        info = mx.device_info() | {"max_recommended_working_set_size": 1 << 40}  # which it reads
        vars(mx)["device_info"] = lambda *_: info

    def write_cost() -> None:
        cost = {"cpu_s": time.process_time(), "peak_bytes": mx.get_peak_memory()}
        Path("cost.json").write_text(json.dumps(cost))

    atexit.register(write_cost)


if os.environ.pop("MEASURE_THIS_PROCESS", None):  # and not its children
    prepare_process()
