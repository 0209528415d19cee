"""Finds the binary that fits this installation, and has it built if it is missing or damaged."""

import functools
import os
import platform
import subprocess
import sys
from importlib import machinery
from pathlib import Path
from types import ModuleType

import mlx.core as mx

from . import build
from .probe import import_binary


@functools.cache
def extension() -> ModuleType:
    path = binary()
    try:
        return import_binary(path)
    except ImportError as error:
        raise RuntimeError(f"{error}; delete {path.parent} to compile it again") from error


def binary() -> Path:
    """The path of a binary that has been tried in another process."""
    if sys.platform == "win32":
        raise RuntimeError("the CPU kernels need Linux or macOS")
    entry = _root() / f"cpu-{_key()}"
    try:
        return build.find(entry) or _build_once(entry)
    except OSError as error:
        raise RuntimeError(
            f"cannot build in {entry} ({error}); set MLX_XENT_CACHE to a writable folder"
        ) from error


def _build_once(entry: Path) -> Path:
    import fcntl

    entry.mkdir(parents=True, exist_ok=True)
    with open(entry / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            # Another process may have been first.
            return build.find(entry) or build.build(entry, lock.fileno())
        finally:
            # Closing is not enough if a compiler's daemon has inherited the lock.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _root() -> Path:
    if setting := os.environ.get("MLX_XENT_CACHE"):
        return Path(setting).expanduser().absolute()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser().absolute() / "mlx_xent"


def _key() -> str:
    # A rebuilt MLX may keep its version, so its files count too.
    mlx_files = [Path(mx.__file__), *sorted(build.MLX_ROOT.glob("lib*/libmlx.*"))]
    sources = [p for p in build.SOURCE.iterdir() if p.suffix in (".h", ".cpp", ".txt")]
    return build.digest(
        build.MLX_VERSION,
        [build.stamp(path) for path in mlx_files],
        build.require("nanobind").__version__,
        machinery.EXTENSION_SUFFIXES[0],  # sysconfig is empty while another thread sets it up
        [path.read_bytes() for path in (*sorted(sources), build.FORMULA)],
        os.environ.get("CXXFLAGS"),
        platform.libc_ver(),
        _processor(),
    )


def _processor() -> str:
    """The instruction set: machines that share a cache may not share a binary."""
    try:
        if sys.platform == "darwin":
            return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
        with open("/proc/cpuinfo") as lines:
            return next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return f"{platform.machine()} {platform.node()}"
