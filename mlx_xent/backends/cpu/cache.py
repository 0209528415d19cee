"""Finds the binary that fits this installation, and has it built if it is missing or damaged.

The cache has one folder, an entry, for each combination of all that a binary depends on.
"""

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
def load_extension() -> ModuleType:
    """Import the compiled kernels, building them first if necessary."""
    path = ensure_binary()
    try:
        return import_binary(path)
    except ImportError as error:
        raise RuntimeError(f"{error}; delete {path.parent} to compile it again") from error


def ensure_binary() -> Path:
    """Return the path of a binary that has been tested in another process, cached or new."""
    if sys.platform == "win32":
        raise RuntimeError("the CPU kernels need Linux or macOS")
    entry = _cache_root() / f"cpu-{_cache_key()}"
    try:
        binary = build.find_binary(entry)
        if binary is None:
            binary = _build_under_lock(entry)
        return binary
    except OSError as error:
        raise RuntimeError(
            f"cannot build in {entry} ({error}); set MLX_XENT_CACHE to a writable folder"
        ) from error


def _build_under_lock(entry: Path) -> Path:
    """Build the entry's binary. Processes that start together share one build."""
    import fcntl  # Windows has no fcntl, and the package has to import there.

    entry.mkdir(parents=True, exist_ok=True)
    with open(entry / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            # Another process may have built it while this one waited.
            binary = build.find_binary(entry)
            if binary is None:
                binary = build.build_binary(entry, lock.fileno())
            return binary
        finally:
            # Closing is not enough if a compiler's daemon has inherited the lock.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _cache_root() -> Path:
    """Return MLX_XENT_CACHE, or else this package's folder in the user's cache."""
    setting = os.environ.get("MLX_XENT_CACHE")
    if setting:
        return Path(setting).expanduser().absolute()
    platform_default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    user_cache = os.environ.get("XDG_CACHE_HOME") or platform_default
    return Path(user_cache).expanduser().absolute() / "mlx_xent"


def _cache_key() -> str:
    """Return a digest of all that a binary depends on."""
    # A rebuilt MLX may keep its version, so its files count too.
    mlx_files = [Path(mx.__file__), *sorted(build.MLX_ROOT.glob("lib*/libmlx.*"))]
    sources = [path for path in build.SOURCE.iterdir() if path.suffix in (".h", ".cpp", ".txt")]
    # This names Python's ABI. sysconfig does too, but is empty while another thread sets it up.
    python_abi = machinery.EXTENSION_SUFFIXES[0]
    return build.digest(
        build.MLX_VERSION,
        [build.file_stamp(path) for path in mlx_files],
        build.require_package("nanobind").__version__,
        python_abi,
        [path.read_bytes() for path in (*sorted(sources), build.FORMULA)],
        os.environ.get("CXXFLAGS"),
        platform.libc_ver(),
        _instruction_set(),
    )


def _instruction_set() -> str:
    """Identify the processor's instructions. Machines that share a cache may differ in them."""
    try:
        if sys.platform == "darwin":
            return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
        with open("/proc/cpuinfo") as lines:
            return next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        # If the instructions are unknown, the binary is for this machine alone.
        return f"{platform.machine()} {platform.node()}"
