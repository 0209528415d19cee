"""Files from MLX's wheels, fetched on first use. None of them is committed."""

from pathlib import Path

from benchmarks.support.download import unpack_wheel

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
BASE_VERSION = "0.32.2"  # the release whose files are those of the series' base
LATER_VERSION = "0.32.5"  # one that has a Metal kernel of its own

# The Metal wheel is fetched on Linux too, for its headers.
PLATFORMS = {"mlx-metal": "macosx_14_0_arm64"}


def unpacked(name, version=BASE_VERSION):
    """The `mlx` folder of a wheel: `mlx`, `mlx-cpu` (Linux only) or `mlx-metal`."""
    target = BUILD / "wheels" / f"{name}-{version}"
    flags = ["--platform", PLATFORMS[name]] if name in PLATFORMS else []
    unpack_wheel(f"{name}=={version}", target, *flags)
    return target / "mlx"
