"""Compiles the extension against the installed MLX, and tries it.

Nothing on disk is used unless it matches its checksum, since importing a damaged library
kills the process. A binary has the checksum in its name. A failed build leaves one beside its
object files, so that the next process pays only for what is missing.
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
FORMULA = SOURCE.parent / "gpu" / "formula.h"  # the one source from outside
MLX_ROOT = Path(mx.__file__).parent
MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]

_TIMEOUT = 900  # seconds, for one step


def find(entry: Path) -> Path | None:
    """The binary that `build` left in the folder `entry`, if it is undamaged."""
    for path in entry.glob("*.so"):
        with contextlib.suppress(OSError):  # unreadable, or being replaced
            if path.stem == _checksum([path]):
                return path
    return None


def build(entry: Path, lock: int) -> Path:
    """Put a working binary in `entry`, or none. The caller holds the file lock `lock`."""
    compiler = _compiler()
    _check_python_headers()
    cmake = _program("cmake", "CMAKE_BIN_DIR")
    configure = [cmake, "-S", str(SOURCE), *_cmake_options()]
    # CMake remembers its tools, so other tools get another folder.
    tools = digest(configure, stamp(compiler), [os.environ.get(v) for v in ("CXX", "LDFLAGS")])
    folder, log = entry / f"objects-{tools}", entry / "build.log"
    print(f"mlx_xent: compiling the CPU kernels into {entry}", file=sys.stderr)

    log.write_text("")
    if not _seal(folder).exists():
        shutil.rmtree(folder, ignore_errors=True)
        if _run([*configure, "-B", str(folder)], log, lock):
            raise RuntimeError(f"CMake could not configure the CPU kernels; see {log}")
    binary = folder / f"{probe.MODULE}.so"
    try:
        if _run([cmake, "--build", str(folder)], log, lock):
            raise RuntimeError(f"the CPU kernels did not compile (they need C++20); see {log}")
        _try(binary, log, lock)
    except RuntimeError:
        _seal(folder).mkdir(exist_ok=True)
        raise

    for damaged in entry.glob("*.so"):
        damaged.unlink()
    binary = binary.replace(entry / f"{_checksum([binary])}.so")
    for objects in entry.glob("objects-*"):
        shutil.rmtree(objects, ignore_errors=True)
    return binary


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RuntimeError(f"{package} is missing; run `pip install {package}`") from error


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def stamp(path: Path) -> tuple[str, int, int]:
    """Changes when the file is replaced."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _checksum(files: Iterable[Path]) -> str:
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in files))


def _seal(folder: Path) -> Path:
    """An empty folder, whose name changes with any file under `folder`."""
    return folder / f"seal-{_checksum(sorted(p for p in folder.rglob('*') if p.is_file()))}"


def _compiler() -> Path:
    setting = os.environ.get("CXX", "").strip()
    commands = [[setting], shlex.split(setting)] if setting else [["c++"], ["g++"], ["clang++"]]
    install = "run `xcode-select --install`" if sys.platform == "darwin" else "install g++"
    for name, *flags in commands:
        if path := shutil.which(name):
            # With no developer tools, a Mac has shims in their place.
            trial = subprocess.run([path, *flags, "--version"], capture_output=True)
            if trial.returncode:
                why = trial.stderr.decode(errors="replace").strip() or "it gives no reason"
                raise RuntimeError(f"{path} does not run ({why}); {install}, or set CXX")
            return Path(path)
    if setting:
        raise RuntimeError(f"no C++ compiler at CXX={setting}; correct or unset it")
    raise RuntimeError(f"no C++ compiler was found; {install}, or set CXX")


def _check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError("Python.h was not found; install Python's headers (python3-dev)")


def _program(name: str, attribute: str) -> str:
    """A program from its pip package, which need not be on PATH, or else from PATH."""
    try:
        folder = getattr(importlib.import_module(name), attribute)
    except (ImportError, AttributeError):
        folder = None
    if path := shutil.which(name, path=folder) or shutil.which(name):
        return path
    raise RuntimeError(f"{name} is missing; run `pip install {name}`")


def _cmake_options() -> list[str]:
    return [
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={_program('ninja', 'BIN_DIR')}",
        f"-DCMAKE_PREFIX_PATH={MLX_ROOT};{sys.prefix}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={require('nanobind').cmake_dir()}",
    ]


def _run(command: Sequence[str], log: Path, lock: int, **variables: str) -> int:
    # The child inherits the lock: if this process is killed, the next waits for the orphan.
    with log.open("a") as output:
        print(f"$ {shlex.join(command)}", file=output, flush=True)
        try:
            status = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock],
                env=os.environ | variables,
                timeout=_TIMEOUT,
            ).returncode
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RuntimeError(f"could not run {command[0]}: {error}") from error
        print(f"exit status {status}", file=output)
    return status


def _try(binary: Path, log: Path, lock: int) -> None:
    command = [sys.executable, probe.__file__, str(binary)]
    status = _run(command, log, lock, PYTHONPATH=os.pathsep.join(map(str, sys.path)))
    if status == probe.WRONG_NANOBIND:
        installed = require("nanobind").__version__
        raise RuntimeError(
            f"nanobind {installed} does not match MLX {MLX_VERSION}; {_nanobind_remedy()}"
        )
    if status:
        binary.unlink(missing_ok=True)  # so that it is linked again
        raise RuntimeError(f"the CPU kernels do not run with MLX {MLX_VERSION}; see {log}")


def _nanobind_remedy() -> str:
    release = tuple(int(part) for part in re.findall(r"\d+", MLX_VERSION)[:3])
    if release <= (0, 32, 2):
        return "run `pip install 'nanobind==2.15.*'`"
    if release <= (0, 32, 5):
        return "run `pip install 'nanobind==3.1.*'`"
    return "run `pip install -U nanobind`, or install the one in that MLX's CMakeLists.txt"
