"""Measures MLX and PyTorch in the same way, and records the results as JSON.

A benchmark parses its flags with `make_parser`, and records into a `Results`. It measures each
method on its own with `Results.add`, or holds a race with `Results.race`. In a race the methods,
called rivals, take turns for several rounds, so that a drift in the machine's speed cancels out of
their ratio.
"""

import argparse
import gc
import json
import os
import re
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_xent.commands.machine import device_name, version
from mlx_xent.commands.measure import median_ms, peak_bytes
from mlx_xent.loop import chunking

ON_GPU = mx.default_device() == mx.gpu
SECONDS = 0.25 if ON_GPU else 1.0
PACKAGES = ("mlx", "torch", "liger-kernel", "cut-cross-entropy")
Figures = dict[str, float]
# The recorded command includes the environment variables that start with these.
_SETTING_VARIABLES = "MLX_MAX_", "MLX_ENABLE_TF32"
Rival = Callable[[], Figures]  # measures one way to do some work: its "ms" and "peak_gib"


def setting() -> str:
    """Return how far the environment variables make a CUDA GPU resemble a Mac.

    "Metal's limits" has a Mac's smaller command buffers. "Mac-like" also has matmuls as slow as a
    Mac's. docs/benchmarks.md gives the variables.
    """
    if os.environ.get("MLX_MAX_MB_PER_BUFFER") != "50":
        return "default"
    return "Mac-like" if os.environ.get("MLX_ENABLE_TF32") == "0" else "Metal's limits"


def head_dtype() -> mx.Dtype:
    return mx.float32 if setting() == "Mac-like" else mx.bfloat16


def chunk_bytes(classes: int) -> int | None:
    """Return the size of Metal's chunk of 512 rows, or None in the default setting."""
    return None if setting() == "default" else 512 * classes * head_dtype().size


def use_the_settings_default_chunks() -> None:
    """Outside the default setting, give CUDA the chunks that a Mac has by default."""
    if setting() != "default":
        chunking.DEFAULT_ROWS["cuda"] = chunking.DEFAULT_ROWS["metal"]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    parser.add_argument("--only", default="", help="a regular expression for the methods to run")
    return parser


def parse_shape(text: str) -> tuple[int, ...]:
    """Parse a shape such as "8192x2048x128256"."""
    return tuple(int(size) for size in text.split("x"))


def _times(call: Callable[[], Any], queue: Callable[[], Any], wait: Callable[[], Any]) -> Figures:
    """`ms` waits for each call. `queued_ms` lets the host run ahead, as in a training step."""
    figures = {"ms": median_ms(call, SECONDS, warm_up=3 if ON_GPU else 1)}
    if ON_GPU:
        calls = max(3, min(50, int(50 / figures["ms"])))

        def batch() -> None:
            for _ in range(calls):
                queue()
            wait()

        figures["queued_ms"] = median_ms(batch, SECONDS) / calls
    return figures


def measure_mlx(function: Callable[[], Any]) -> Figures:
    figures = _times(lambda: mx.eval(function()), lambda: mx.async_eval(function()), mx.synchronize)
    figures["peak_gib"] = peak_bytes(function) / 2**30
    mx.clear_cache()
    return figures


def measure_turn(function: Callable[[], Any]) -> Figures:
    """Measure one turn of a race. On the CPU, there is only time for a single call."""
    start, peak = time.perf_counter(), peak_bytes(function)
    ms = 1e3 * (time.perf_counter() - start)
    ms = median_ms(lambda: mx.eval(function()), 0.05, warm_up=0) if ON_GPU else ms
    return {"ms": ms, "peak_gib": peak / 2**30}


def measure_torch(function: Callable[[], Any]) -> Figures:
    import torch

    if not ON_GPU:
        return _times(function, function, lambda: None)

    def call() -> None:
        function()
        torch.cuda.synchronize()

    figures = _times(call, function, torch.cuda.synchronize)
    torch.cuda.reset_peak_memory_stats()
    call()
    figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.empty_cache()
    return figures


class Results:
    """A benchmark's results, with its command and device, kept in the file that --out names."""

    def __init__(self, args: argparse.Namespace, launcher: str = "") -> None:
        self.out, self.only = args.out, args.only
        spec = sys.modules["__main__"].__spec__
        flags = shlex.join(sys.argv[1:]).replace(f"--out {self.out}", "")
        limits = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_SETTING_VARIABLES)]
        self.data: dict[str, Any] = {
            "command": " ".join(
                [*limits, launcher, "python -m", spec.name if spec else "", flags]
            ).strip(),
            "device": device_name(),
            "versions": {name: v for name in PACKAGES if (v := version(name))},
            "results": [],
        }
        print(self.data["device"], self.data["versions"])

    def add(
        self, measure: Callable[[Any], Figures], function: Any, method: str, **labels: Any
    ) -> None:
        """Record `measure(function)`, unless --only leaves the method out."""
        if not re.search(self.only, method):
            return
        figures = {name: float(f"{value:.4g}") for name, value in measure(function).items()}
        print(*labels.values(), method, figures, sep="  ", flush=True)
        self.keep(labels | {"method": method} | figures)

    def race(self, make: Callable[[], dict[str, Rival]], work: str, rounds: int = 7) -> None:
        """Record rivals that take turns, unless --only leaves the work out."""
        if not re.search(self.only, work):
            return
        rivals = make()
        turns = [{name: measure() for name, measure in rivals.items()} for _ in range(rounds)]
        self.compare(work, turns)
        del rivals
        gc.collect()
        mx.clear_cache()

    def compare(self, work: str, turns: list[dict[str, Figures]]) -> None:
        """Record each rival's median figures, and its ratio to the first rival, with its range."""
        for name in turns[0]:
            ratios = [turn[name]["ms"] / next(iter(turn.values()))["ms"] for turn in turns]
            figures = {k: statistics.median(t[name][k] for t in turns) for k in turns[0][name]}
            figures |= {"ratio": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}
            figures = {key: float(f"{value:.4g}") for key, value in figures.items()}
            print(work, name, figures, sep="  ", flush=True)
            self.keep({"work": work, "setting": setting(), "method": name} | figures)

    def keep(self, row: dict[str, Any]) -> None:
        """Add a row and rewrite the file, so that an interrupted run leaves its results."""
        self.data["results"].append(row)
        if self.out:
            rows = ",\n".join(json.dumps(row) for row in self.data["results"])
            text = json.dumps(self.data | {"results": []}).replace("[]", f"[\n{rows}\n]")
            self.out.write_text(text + "\n")
