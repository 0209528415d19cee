"""What a report says about the machine."""

import os
import platform
from importlib import metadata
from pathlib import Path

import mlx.core as mx

from ..losses import backend


def device_name() -> str:
    if mx.default_device() == mx.gpu:
        return str(mx.device_info()["device_name"])
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"


def version(package: str) -> str | None:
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
