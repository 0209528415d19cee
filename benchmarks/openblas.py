"""Running a benchmark on OpenBLAS. MLX's Linux CPU wheel comes with the slow reference BLAS."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx

# This wheel holds an OpenBLAS with the standard symbol names. Later ones add a prefix.
WHEEL = "scipy==1.11.4"
FOLDER = Path(__file__).resolve().parents[1] / "build" / "openblas"


def preloaded() -> bool:
    return "openblas" in os.environ.get("LD_PRELOAD", "")


def restart_with_openblas() -> None:
    """On a Linux CPU, replace this process by one that preloads OpenBLAS."""
    if sys.platform != "linux" or mx.default_device() == mx.gpu or preloaded():
        return
    if not FOLDER.exists():
        _fetch()
    (library,) = FOLDER.glob("libopenblas*")
    # LD_PRELOAD cannot hold a path with a space, so it gets the name alone.
    environment = dict(os.environ)
    for name, value in ("LD_PRELOAD", library.name), ("LD_LIBRARY_PATH", str(FOLDER)):
        environment[name] = ":".join(filter(None, [value, os.environ.get(name)]))
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _fetch() -> None:
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        command += ["--only-binary=:all:", "--python-version=3.11", "--target", scratch, WHEEL]
        subprocess.run(command, check=True)
        try:
            Path(scratch, "scipy.libs").rename(FOLDER)
        except OSError:
            if not FOLDER.exists():  # otherwise another process was first
                raise
