"""Measuring MLX and PyTorch the same way, and keeping the results as data."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_xent.commands.measure import median_ms, peak_bytes

ON_GPU = mx.default_device() == mx.gpu
SECONDS = 0.25 if ON_GPU else 1.0
PACKAGES = ("mlx", "torch", "liger-kernel", "cut-cross-entropy")
Figures = dict[str, float]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--out", type=Path, help="write the results to this JSON file")
    return result


def shape(text: str) -> tuple[int, ...]:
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
    def __init__(self, out: Path | None) -> None:
        self.out = out
        spec = sys.modules["__main__"].__spec__
        flags = " ".join(sys.argv[1:]).replace(f"--out {out}", "").strip()
        limits = [f"{k}={v}" for k, v in os.environ.items() if k.startswith("MLX_MAX_")]
        self.data: dict[str, Any] = {
            "command": " ".join([*limits, "python -m", spec.name if spec else "", flags]).strip(),
            "device": _device(),
            "versions": {name: v for name in PACKAGES if (v := _version(name))},
            "results": [],
        }
        print(self.data["device"], self.data["versions"])

    def add(self, figures: Figures, **labels: Any) -> None:
        figures = {name: float(f"{value:.4g}") for name, value in figures.items()}
        self.data["results"].append(labels | figures)
        print(*labels.values(), *(f"{k}={v}" for k, v in figures.items()), sep="  ", flush=True)
        if self.out:
            rows = ",\n".join(json.dumps(row) for row in self.data["results"])
            text = json.dumps(self.data | {"results": []}).replace("[]", f"[\n{rows}\n]")
            self.out.write_text(text + "\n")


def _device() -> str:
    if ON_GPU:
        return str(mx.device_info()["device_name"])
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
