"""Takes files from a wheel without installing it."""

import subprocess
import sys
import tempfile
from pathlib import Path


def unpack_wheel(requirement: str, target: Path, *pip_flags: str) -> None:
    """Put the wheel's files at `target`, unless they are there. Processes may race."""
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        files = Path(scratch, "files")
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        command += ["--only-binary=:all:", *pip_flags, "--target", str(files), requirement]
        subprocess.run(command, check=True)
        try:
            files.rename(target)
        except OSError:
            if not target.exists():  # otherwise another process was first
                raise
