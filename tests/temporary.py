"""Where and how MLX builds its CPU kernels in the tests: each process has a folder of its own.

MLX 0.32.2 links `mx.compile`'s CPU kernels in place under `$TMPDIR/mlx`, so a process
that shares the folder may load a library which another is still writing.
"""

import atexit
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def use_own_folder():
    os.environ["TMPDIR"] = folder = tempfile.mkdtemp(prefix=f"xent-{os.getpid()}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def use_fast_compiler():
    """Puts bin/g++ before the real one, for this process and those that it starts."""
    real, zig = shutil.which("g++"), importlib.util.find_spec("ziglang")
    if sys.platform != "linux" or real is None or "TESTS_GXX" in os.environ:
        return
    os.environ["TESTS_GXX"] = real
    os.environ["TESTS_ZIG"] = str(Path(zig.origin).with_name("zig")) if zig else ""
    os.environ["TESTS_KERNELS"] = str(HERE.parent / "build" / "kernels")
    os.environ["PATH"] = f"{HERE / 'bin'}{os.pathsep}{os.environ['PATH']}"


def own_kernels():
    """The libraries that MLX has built in a folder of this process alone."""
    folder = Path(os.environ.get("TMPDIR", ""))
    is_own = folder.name.startswith(f"xent-{os.getpid()}-")
    return set(folder.glob("mlx/*/cpu/*.so")) if is_own else set()
