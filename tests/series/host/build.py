"""Compiles the series' host code: against a fake device to run it, and for a Mac to check it."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.series.patch_text import added_lines
from tests.simulator.toolchain import ZIG, cached, run
from tests.wheels import BASE_VERSION, ROOT, unpacked

HERE = Path(__file__).parent
METAL = "mlx/backend/metal"
HOST_CODE = (ROOT / "src" / METAL / "cross_entropy.cpp").read_text()
PATCHED = ["kernels.h", "jit/includes.h", "jit_kernels.cpp", "nojit_kernels.cpp"]
FLAGS = ["-std=c++20", "-Wall", "-Werror"]
CXX = shutil.which(os.environ.get("CXX", "c++"))


class Driver(NamedTuple):
    path: Path
    version: str  # of the MLX that it is linked to


def compile_with(name, host_code, command):
    """Runs `command` with the host code and the text of the patches on its include path."""
    files = {f"added/{path}": added_lines(f"{METAL}/{path}") for path in PATCHED}
    files[f"{METAL}/cross_entropy.cpp"] = host_code
    files[f"{METAL}/kernels.h"] = (HERE / "kernels.h").read_text()

    def build(output):
        for path, text in files.items():
            (output.parent / path).parent.mkdir(parents=True, exist_ok=True)
            (output.parent / path).write_text(text)
        run(*command, "-I", output.parent, "-o", output)

    harness = [
        path.read_text() for path in sorted(HERE.rglob("*")) if path.suffix in (".h", ".cpp")
    ]
    return cached(name, [*files.values(), *harness, *map(str, command)], build)


def build_driver(host_code=HOST_CODE, version=BASE_VERSION):
    # The wheel's library uses libstdc++, which zig does not ship.
    mlx = unpacked("mlx-cpu", version)
    command = [CXX, *FLAGS, "-I", HERE / "fake", "-isystem", mlx / "include", HERE / "driver.cpp"]
    command += ["-L", mlx / "lib", "-lmlx", f"-Wl,-rpath,{mlx / 'lib'}"]
    return Driver(compile_with("driver", host_code, command), version)


def build_for_mac(host_code=HOST_CODE, version=BASE_VERSION):
    """An arm64 macOS object file, made with MLX's real Metal headers and metal-cpp."""
    include = unpacked("mlx-metal", version) / "include"
    command = [ZIG, "c++", "-target", "aarch64-macos", "-fblocks", "-g0", *FLAGS]
    for folder in [include, include / "metal_cpp", HERE / "apple"]:
        command += ["-isystem", folder]
    return compile_with("mac.o", host_code, [*command, "-c", HERE / "mac.cpp"])
