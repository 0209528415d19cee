"""Runs a benchmark on OpenBLAS. MLX's Linux CPU wheel comes with the slow reference BLAS."""

import os
import sys

import mlx.core as mx

from .. import ROOT
from .download import unpack_wheel

# This wheel holds an OpenBLAS with the standard symbol names. Later ones add a prefix.
WHEEL = "scipy==1.11.4"
FOLDER = ROOT / "build" / "wheels" / "scipy" / "scipy.libs"


def preloaded() -> bool:
    return "openblas" in os.environ.get("LD_PRELOAD", "")


def restart_with_openblas() -> None:
    """On a Linux CPU, replace this process by one that preloads OpenBLAS."""
    if sys.platform != "linux" or mx.default_device() == mx.gpu or preloaded():
        return
    unpack_wheel(WHEEL, FOLDER.parent, "--python-version=3.11")
    (library,) = FOLDER.glob("libopenblas*")
    # LD_PRELOAD cannot hold a path with a space, so it gets the name alone.
    environment = dict(os.environ)
    for name, value in ("LD_PRELOAD", library.name), ("LD_LIBRARY_PATH", str(FOLDER)):
        environment[name] = ":".join(filter(None, [value, os.environ.get(name)]))
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
