"""A temporary folder for each process that runs beside others.

MLX 0.32.2 links `mx.compile`'s CPU kernels in place under `$TMPDIR/mlx`, so a process
that shares the folder may load a library which another is still writing.
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx

PREAMBLE = "mlx/backend/cpu/compiled_preamble.h"


def use_own_folder():
    os.environ["TMPDIR"] = folder = tempfile.mkdtemp(prefix=f"xent-{os.getpid()}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if sys.platform == "linux" and shutil.which("g++"):
        link = Path(folder, "mlx", mx.__version__, "cpu", f"{PREAMBLE}.gch")
        link.parent.mkdir(parents=True)
        link.symlink_to(precompiled_preamble())


def precompiled_preamble():
    """Every kernel includes this header. Beside its source, it compiles five times as fast.

    The flags are MLX's. If they or the folder change, g++ just reads the header again.
    """
    path = Path(__file__).parents[1] / "build" / "preambles" / f"{mx.__version__}.gch"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        include, partial = Path(mx.__file__).parent / "include", path.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O3", "-w", "-fPIC", "-I", include, "-x", "c++-header"]
        subprocess.run(["g++", *flags, include / PREAMBLE, "-o", partial], check=True)
        partial.replace(path)
    return path


def own_kernels():
    """The libraries that MLX has built in a folder of this process alone."""
    folder = Path(os.environ.get("TMPDIR", ""))
    is_own = folder.name.startswith(f"xent-{os.getpid()}-")
    return set(folder.glob("mlx/*/cpu/*.so")) if is_own else set()
