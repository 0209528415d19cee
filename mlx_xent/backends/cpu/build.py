"""Compiles the extension against the installed MLX, and tests it.

Nothing on disk is used unless it matches its checksum, since importing a damaged library kills
the process. A binary has its checksum as its name. A failed build leaves a checksum, the seal,
beside its object files, so that the next process can trust them and pay only for what is missing.
"""

import contextlib
import hashlib
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

import mlx.core as mx

from . import probe

SOURCE = Path(__file__).parent
FORMULA = SOURCE.parent / "gpu" / "formula.h"  # This is the only source outside that folder.
MLX_ROOT = Path(mx.__file__).parent
MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]

_STEP_TIMEOUT_SECONDS = 900


def find_binary(entry: Path) -> Path | None:
    """Return the binary that `build_binary` left in the folder `entry`, if it is undamaged."""
    for path in entry.glob("*.so"):
        with contextlib.suppress(OSError):  # The file may be unreadable, or being replaced.
            if path.stem == _checksum([path]):
                return path
    return None


def build_binary(entry: Path, lock_fd: int) -> Path:
    """Put a working binary in the folder `entry` and return its path, or leave none and raise.

    The caller holds the entry's file lock, whose descriptor is `lock_fd`.
    """
    compiler = _find_compiler()
    _check_python_headers()
    cmake = _find_program("cmake", "CMAKE_BIN_DIR")
    configure = [cmake, "-S", str(SOURCE), *_cmake_options()]

    # CMake remembers its tools, so other tools get another folder.
    tool_settings = [os.environ.get("CXX"), os.environ.get("LDFLAGS")]
    tools_digest = digest(configure, file_stamp(compiler), tool_settings)
    objects = entry / f"objects-{tools_digest}"
    log = entry / "build.log"
    print(f"mlx_xent: compiling the CPU kernels into {entry}", file=sys.stderr)
    log.write_text("")

    can_resume = _seal_path(objects).exists()
    if not can_resume:
        shutil.rmtree(objects, ignore_errors=True)
        status = _run_step([*configure, "-B", str(objects)], log, lock_fd)
        if status != 0:
            raise RuntimeError(f"CMake could not configure the CPU kernels; see {log}")

    binary = objects / f"{probe.MODULE}.so"
    try:
        status = _run_step([cmake, "--build", str(objects)], log, lock_fd)
        if status != 0:
            raise RuntimeError(f"the CPU kernels did not compile (they need C++20); see {log}")
        _probe_binary(binary, log, lock_fd)
    except RuntimeError:
        _seal_path(objects).mkdir(exist_ok=True)
        raise
    return _install_binary(binary, entry)


def require_package(package: str) -> ModuleType:
    """Import a package, or raise a RuntimeError that says how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RuntimeError(f"{package} is missing; run `pip install {package}`") from error


def digest(*parts: object) -> str:
    """Return a short hash of the parts' `repr`, for use in a file name."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def file_stamp(path: Path) -> tuple[str, int, int]:
    """Return a value that changes when the file is replaced, without loading the file."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _checksum(files: Iterable[Path]) -> str:
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in files))


def _seal_path(folder: Path) -> Path:
    """Return the path of the seal for the files that are now under `folder`.

    The seal is an empty folder, so that it is not among the files whose checksum names it.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return folder / f"seal-{_checksum(files)}"


def _install_binary(binary: Path, entry: Path) -> Path:
    """Move a tested binary to where `find_binary` looks, and delete what builds have left."""
    for damaged in entry.glob("*.so"):
        damaged.unlink()
    installed = binary.replace(entry / f"{_checksum([binary])}.so")
    for objects in entry.glob("objects-*"):
        shutil.rmtree(objects, ignore_errors=True)
    return installed


def _find_compiler() -> Path:
    """Return the C++ compiler that CXX names, or else the first usual one on PATH."""
    setting = os.environ.get("CXX", "").strip()
    # CXX may be a path with spaces in it, or a command with flags.
    commands = [[setting], shlex.split(setting)] if setting else [["c++"], ["g++"], ["clang++"]]
    remedy = "run `xcode-select --install`" if sys.platform == "darwin" else "install g++"
    for name, *flags in commands:
        path = shutil.which(name)
        if path is None:
            continue
        # A Mac without developer tools has shims in their place, which fail when they are run.
        trial = subprocess.run([path, *flags, "--version"], capture_output=True)
        if trial.returncode != 0:
            reason = trial.stderr.decode(errors="replace").strip() or "it gives no reason"
            raise RuntimeError(f"{path} does not run ({reason}); {remedy}, or set CXX")
        return Path(path)
    if setting:
        raise RuntimeError(f"no C++ compiler at CXX={setting}; correct or unset it")
    raise RuntimeError(f"no C++ compiler was found; {remedy}, or set CXX")


def _check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError("Python.h was not found; install Python's headers (python3-dev)")


def _find_program(name: str, folder_attribute: str) -> str:
    """Return a program's path from the pip package of that name, or else from PATH.

    The package's programs need not be on PATH. Its `folder_attribute` says where they are.
    """
    try:
        package_folder = getattr(importlib.import_module(name), folder_attribute)
    except (ImportError, AttributeError):
        package_folder = None
    path = shutil.which(name, path=package_folder)
    if path is None:
        path = shutil.which(name)
    if path is None:
        raise RuntimeError(f"{name} is missing; run `pip install {name}`")
    return path


def _cmake_options() -> list[str]:
    ninja = _find_program("ninja", "BIN_DIR")
    nanobind = require_package("nanobind")
    return [
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={ninja}",
        f"-DCMAKE_PREFIX_PATH={MLX_ROOT};{sys.prefix}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind.cmake_dir()}",
    ]


def _run_step(command: Sequence[str], log: Path, lock_fd: int, **environment: str) -> int:
    """Run a command with its output appended to the log, and return its exit status."""
    with log.open("a") as output:
        print(f"$ {shlex.join(command)}", file=output, flush=True)
        try:
            process = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # The child holds the lock too. If this process is killed, the next one then waits
                # for the orphan.
                pass_fds=[lock_fd],
                env=os.environ | environment,
                timeout=_STEP_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RuntimeError(f"could not run {command[0]}: {error}") from error
        print(f"exit status {process.returncode}", file=output)
    return process.returncode


def _probe_binary(binary: Path, log: Path, lock_fd: int) -> None:
    """Test the binary in another process, and raise a RuntimeError if it does not work."""
    command = [sys.executable, probe.__file__, str(binary)]
    python_path = os.pathsep.join(map(str, sys.path))
    status = _run_step(command, log, lock_fd, PYTHONPATH=python_path)
    if status == probe.WRONG_NANOBIND:
        installed = require_package("nanobind").__version__
        raise RuntimeError(
            f"nanobind {installed} does not match MLX {MLX_VERSION}; {_nanobind_remedy()}"
        )
    if status != 0:
        binary.unlink(missing_ok=True)  # The next build then links it again.
        raise RuntimeError(f"the CPU kernels do not run with MLX {MLX_VERSION}; see {log}")


def _nanobind_remedy() -> str:
    """Say how to install the nanobind with which this release of MLX was built."""
    release = tuple(int(part) for part in re.findall(r"\d+", MLX_VERSION)[:3])
    if release <= (0, 32, 2):
        return "run `pip install 'nanobind==2.15.*'`"
    if release <= (0, 32, 5):
        return "run `pip install 'nanobind==3.1.*'`"
    return "run `pip install -U nanobind`, or install the one in that MLX's CMakeLists.txt"
