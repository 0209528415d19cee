"""Describes this machine and its packages, for the reports of `check` and `bench`."""

import os
import platform
from importlib import metadata
from pathlib import Path

import mlx.core as mx

from ..losses import backend


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def device_name() -> str:
    """Return the name of MLX's default device."""
    if on_gpu():
        return str(mx.device_info()["device_name"])
    return f"{_cpu_name()}, {os.cpu_count()} cores"


def _cpu_name() -> str:
    """Return the CPU's model if Linux names it, or else its architecture."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.machine()


def version(package: str) -> str | None:
    """Return the version of `package`, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe() -> dict[str, str]:
    return {
        "mlx_xent": version("mlx-xent") or "not installed",
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "device": device_name(),
        "back end": backend(),
    }


def print_description(description: dict[str, str]) -> None:
    for name, value in description.items():
        print(f"{name + ':':10}{value}")
    print()
