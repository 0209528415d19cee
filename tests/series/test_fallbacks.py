"""The series' changes to MLX core, compiled against the base's wheel.

The values are checked by the series' own tests in src/, run on that wheel with
our fast::cross_entropy preloaded.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.series.patch_text import PATCHES, added_lines
from tests.wheels import ROOT, unpacked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="scripts/build.sh covers a Mac")

HERE = ROOT / "tests/series/fallbacks"
PIECES = dict(zip(["vjp_fallback", "wide_targets", "forward_fallback"], PATCHES, strict=False))

# The stand-in for the primitives can be neither exported nor compiled shapeless.
NEED_REAL_PRIMITIVES = {"test_export", "test_shapeless_compile"}


def compile_cpp(*args):
    flags = ["-std=c++20", "-Wall", "-Werror"]
    flags += ["-isystem", unpacked("mlx-cpu") / "include"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *args], check=True)


def build(folder, fault=lambda text: text):
    for name, patch in PIECES.items():
        (folder / f"{name}.inc").write_text(fault(added_lines("mlx/fast.cpp", [patch])))
    library = folder / "cross_entropy.so"
    link = ["-shared", "-fPIC", "-L", unpacked("mlx-cpu") / "lib", "-lmlx", "-o", library]
    compile_cpp("-I", folder, HERE / "cross_entropy.cpp", *link)
    return library


def run(library, script, *args, **env):
    """Runs a file of src/ on the base's wheel."""
    env["PYTHONPATH"] = f"{unpacked('mlx').parent}:{HERE}"
    env["LD_LIBRARY_PATH"] = f"{unpacked('mlx-cpu') / 'lib'}:{library.parent}"
    env["LD_PRELOAD"] = library.name
    command = [sys.executable, "-B", ROOT / "src" / script, *args]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def failures(library, **env):
    output = run(library, "python/tests/test_fast_cross_entropy.py", **env).stderr
    assert re.search(r"^Ran [1-9]\d* tests", output, flags=re.M), output
    print(output)
    return set(re.findall(r"^(?:FAIL|ERROR): (\w+)", output, flags=re.M))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fallbacks"))


def test_as_the_cpu_runs_them(library):
    assert failures(library) == set()


def test_as_the_primitives_run_them(library):
    assert failures(library, AS_PRIMITIVE="1") - NEED_REAL_PRIMITIVES == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "old, new, caught_by",
    [
        ("stop_gradient(inputs[1], s)", "inputs[1]", "test_jvp"),
        ("x = subtract(x, stop_gradient(", "(void)subtract(x, stop_gradient(", "test_equal_logits"),
        ("t == uint32", "false", "test_targets_out_of_range"),
        ("passed_targets, lowest", "passed_targets, passed_targets", "test_targets_out_of_range"),
        ("probs = softmax(x,", "probs = softmax(stop_gradient(x, s),", "test_second_order"),
    ],
)
def test_planted_faults_are_caught(tmp_path, old, new, caught_by):
    faulty = build(tmp_path, lambda text: text.replace(old, new))
    assert caught_by in failures(faulty, AS_PRIMITIVE="1")


def test_the_state_rebuilds_each_exported_primitive(applied, tmp_path):
    (tmp_path / "primitives.inc").write_text(added_lines("mlx/export.cpp"))
    compile_cpp("-fsyntax-only", "-I", tmp_path, "-I", applied.mlx, HERE / "export.cpp")


def test_the_benchmark_runs(library):
    args = ["--rows", "64", "--classes", "1000", "--repeats", "1"]
    result = run(library, "benchmarks/python/fast_cross_entropy_bench.py", *args)
    assert result.returncode == 0, result.stderr
    rows = [line.split("|")[4:-1] for line in result.stdout.splitlines() if "| 1000 |" in line]
    assert len(rows) == 6
    # The peak includes the logits themselves.
    assert all(float(peak) >= 1 for row in rows for peak in row[2:])
