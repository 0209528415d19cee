"""The C++ kernels compile for arm64, and pass their tests on narrower x86 vectors."""

import itertools
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_xent.backends.cpu import build

ROOT = Path(__file__).parents[3]
KERNELS = sorted({path.name for path in build.SOURCE.glob("*.cpp")} - {"primitives.cpp"})
BY_DEFAULT = "statistics.cpp", "aarch64-macos"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        case if case == BY_DEFAULT else pytest.param(*case, marks=pytest.mark.slow)
        for case in itertools.product(KERNELS, ["aarch64-linux-gnu", "aarch64-macos"])
    ],
)
def test_the_kernels_compile_for_arm64(target, name, tmp_path):
    pytest.importorskip("ziglang")
    command = [sys.executable, "-m", "ziglang", "c++", "-target", target, "-std=c++20", "-g0"]
    command += ["-Wall", "-Werror", "-Wno-nullability-completeness", "-fno-sanitize=all"]
    subprocess.run([*command, "-c", build.SOURCE / name, "-o", tmp_path / "kernel.o"], check=True)
    machine = b"\x0c\x00\x00\x01" if "macos" in target else b"\xb7\x00"
    assert machine in (tmp_path / "kernel.o").read_bytes()[:20]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 instruction sets")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_the_kernels_pass_their_tests_with_narrower_vectors(flag, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow"]
    command += [
        Path(__file__).with_name(name) for name in ("test_cpu_backend.py", "test_backends.py")
    ]
    command += ["-k", "cpu"]
    environment = os.environ | {"CXXFLAGS": flag, "MLX_XENT_CACHE": str(tmp_path)}
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
