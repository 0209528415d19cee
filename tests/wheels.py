"""Files from MLX's wheels, fetched on first use. None of them is committed."""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
BASE_VERSION = "0.32.2"  # the release whose files are those of the series' base

# The Metal wheel is fetched on Linux too, for its headers.
PLATFORMS = {"mlx-metal": "macosx_14_0_arm64"}


@functools.cache
def unpacked(name, version=BASE_VERSION):
    """The `mlx` folder of a wheel: `mlx`, `mlx-cpu` (Linux only) or `mlx-metal`."""
    target = BUILD / "wheels" / f"{name}-{version}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=target.parent))
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        command += ["--only-binary=:all:", "--target", scratch, f"{name}=={version}"]
        if name in PLATFORMS:
            command += ["--platform", PLATFORMS[name]]
        try:
            subprocess.run(command, check=True)
            scratch.rename(target)
        except OSError:
            if not target.exists():  # otherwise another test process was first
                raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return target / "mlx"
