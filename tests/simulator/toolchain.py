"""Clang, from the ziglang wheel, and a cache of what it builds."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.wheels import BUILD

HERE = Path(__file__).parent
CACHE = BUILD / "simulator"
ZIG = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")

# For the native target zig would link against Xcode's SDK, and it fails on that of 26.4 and later.
# With a target named it takes its own stubs.
_MAC_TARGETS = {"arm64": "aarch64-macos", "x86_64": "x86_64-macos"}


class CompileError(Exception):
    """The source is not valid Metal, or uses something that is not modelled."""


def run(*command, source=None):
    environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(CACHE / "zig")}
    environment["ZIG_LOCAL_CACHE_DIR"] = environment["ZIG_GLOBAL_CACHE_DIR"]
    result = subprocess.run(
        command, input=source, env=environment, capture_output=True, encoding="utf-8"
    )
    if result.returncode != 0:
        raise CompileError(result.stderr)
    return result.stdout


def clang(source, *flags):
    """Runs clang on C++14 text with no system headers, and returns its output."""
    language = ["-x", "c++", "-std=c++14", "-nostdinc", "-fno-exceptions", "-fno-rtti"]
    # Metal has no double: 0.5 is a float.
    language += ["-Xclang", "-cl-single-precision-constant", "-fsigned-char"]
    return run(ZIG, "clang", *language, *flags, "-", source=source)


def target():
    """The flags that name the host to `zig cc` and `zig build-lib`."""
    return ["-target", _MAC_TARGETS[platform.machine()]] if sys.platform == "darwin" else []


def link(object_file, library):
    """Makes a shared library whose missing symbols are found when it is loaded."""
    # `zig cc` would first spend seconds building runtime libraries that nothing here uses.
    flags = ["-dynamic", "-fno-compiler-rt", "-fno-ubsan-rt", "-fallow-shlib-undefined"]
    run(ZIG, "build-lib", *target(), *flags, object_file, f"-femit-bin={library}")


def cached(name, inputs, build):
    """The file that `build(path)` makes, built once for each list of texts `inputs`."""
    machine = [sys.platform, platform.machine(), importlib.metadata.version("ziglang")]
    digest = hashlib.sha256("\0".join([*machine, *inputs]).encode()).hexdigest()[:20]
    path = CACHE / digest / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # The rename is atomic, so test processes may build at the same time.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            build(Path(scratch) / name)
            (Path(scratch) / name).replace(path)
    return path
