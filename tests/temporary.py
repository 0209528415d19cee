"""A temporary folder for each process that runs beside others.

MLX 0.32.2 links `mx.compile`'s CPU kernels in place under `$TMPDIR/mlx`, so a process
that shares the folder may load a library which another is still writing.
"""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def use_own_folder():
    os.environ["TMPDIR"] = folder = tempfile.mkdtemp(prefix=f"xent-{os.getpid()}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def own_kernels():
    """The libraries that MLX has built in a folder of this process alone."""
    folder = Path(os.environ.get("TMPDIR", ""))
    is_own = folder.name.startswith(f"xent-{os.getpid()}-")
    return set(folder.glob("mlx/*/cpu/*.so")) if is_own else set()
