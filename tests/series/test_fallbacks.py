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
from tests.wheels import BASE_VERSION, LATER_VERSION, ROOT, unpacked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="scripts/build.sh covers a Mac")

HERE = ROOT / "tests/series/fallbacks"
PIECES = dict(zip(["vjp_fallback", "wide_targets", "forward_fallback"], PATCHES, strict=False))

KERNEL_TESTS = "test_fast_cross_entropy"
FIX_TESTS = [f"{KERNEL_TESTS}_{name}" for name in ["vjp", "targets", "fallback", "export"]]
ALL_TESTS = [KERNEL_TESTS, *FIX_TESTS, "together"]

# The fallbacks are no kernels, and the stand-in for the primitives can be neither exported
# nor compiled shapeless.
NEED_KERNELS = {
    "test_cpu_and_gpu_agree",
    "test_donation",
    "test_nn_losses_is_fused_on_the_gpu",
    "test_small_losses",
}
NEED_REAL_PRIMITIVES = {"test_export", "test_shapeless_compile"}


def compile_cpp(*args, version=BASE_VERSION):
    flags = ["-std=c++20", "-Wall", "-Werror"]
    flags += ["-isystem", unpacked("mlx-cpu", version) / "include"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *args], check=True)


def build(folder, fault=lambda text: text, version=BASE_VERSION):
    for name, patch in PIECES.items():
        (folder / f"{name}.inc").write_text(fault(added_lines("mlx/fast.cpp", [patch])))
    library = folder / "cross_entropy.so"
    link = ["-shared", "-fPIC", "-L", unpacked("mlx-cpu", version) / "lib", "-lmlx", "-o", library]
    compile_cpp("-I", folder, HERE / "cross_entropy.cpp", *link, version=version)
    return library


def run(library, *args, version=BASE_VERSION, **env):
    """Runs Python on a wheel of MLX, as it is if `library` is None."""
    env["PYTHONPATH"] = f"{unpacked('mlx', version).parent}:{HERE}:{ROOT / 'src/python/tests'}"
    env["LD_LIBRARY_PATH"] = str(unpacked("mlx-cpu", version) / "lib")
    if library:
        env["LD_LIBRARY_PATH"] += f":{library.parent}"
        env["LD_PRELOAD"] = library.name
    env = os.environ | {"FIXES": "123"} | env
    command = [sys.executable, "-B", *args]
    return subprocess.run(command, cwd=HERE, env=env, capture_output=True, text=True)


def failures(library, *modules, **env):
    output = run(library, "-m", "unittest", *modules, **env).stderr
    assert re.search(r"^Ran [1-9]\d* test", output, flags=re.M), output
    print(output)
    return set(re.findall(r"^(?:FAIL|ERROR): (\w+)", output, flags=re.M))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fallbacks"))


def test_the_fallbacks_pass_the_series_tests_as_the_cpu_runs_them(library):
    assert failures(library, *ALL_TESTS, AS_KERNELS="1") == NEED_KERNELS


def test_the_fallbacks_pass_the_series_tests_as_the_primitives_run_them(library):
    failed = failures(library, *ALL_TESTS, AS_KERNELS="1", AS_PRIMITIVE="1")
    assert failed - NEED_REAL_PRIMITIVES == NEED_KERNELS


@pytest.mark.slow
def test_the_fallbacks_pass_the_series_tests_on_a_later_release(tmp_path):
    library = build(tmp_path, version=LATER_VERSION)
    settings = {"version": LATER_VERSION, "AS_KERNELS": "1"}
    assert failures(library, *ALL_TESTS, **settings) == NEED_KERNELS
    failed = failures(library, *ALL_TESTS, **settings, AS_PRIMITIVE="1")
    assert failed - NEED_REAL_PRIMITIVES == NEED_KERNELS


@pytest.mark.parametrize(
    "fix, proof",
    [
        (1, "second_order vmap_with_a_masked_target"),
        (2, "wide_targets_do_not_wrap_into_range checkpoint targets_computed_from_the_logits"),
        (3, "jvp equal_logits half_precision"),
    ],
)
def test_a_fixs_test_needs_that_fix_and_no_other(library, fix, proof):
    module = FIX_TESTS[fix - 1]
    assert failures(library, module, FIXES=str(fix)) == set()
    assert failures(library, module, FIXES=str(fix), AS_PRIMITIVE="1") == set()

    # Unfixed, the test of a target far out of range would crash.
    names = {f"test_{name}" for name in proof.split()}
    chosen = [word for name in names for word in ["-k", name]]
    others = "123".replace(str(fix), "")
    assert failures(library, module, *chosen, FIXES=others, AS_PRIMITIVE="1") == names


def test_the_kernel_and_export_tests_need_no_fix_on_the_cpu():
    assert failures(None, KERNEL_TESTS, FIX_TESTS[3]) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "old, new, caught_by",
    [
        ("stop_gradient(inputs[1], s)", "inputs[1]", "test_jvp"),
        ("x = subtract(x, stop_gradient(", "(void)subtract(x, stop_gradient(", "test_equal_logits"),
        ("t == uint32", "false", "test_wide_targets_out_of_range"),
        (
            "passed_targets, lowest",
            "passed_targets, passed_targets",
            "test_wide_targets_out_of_range",
        ),
        ("probs = softmax(x,", "probs = softmax(stop_gradient(x, s),", "test_second_order"),
    ],
)
def test_the_series_tests_catch_a_fault_planted_in_the_fallbacks(tmp_path, old, new, caught_by):
    faulty = build(tmp_path, lambda text: text.replace(old, new))
    assert caught_by in failures(faulty, *ALL_TESTS, AS_PRIMITIVE="1")


def test_each_exported_primitive_can_be_rebuilt_from_its_state(applied, tmp_path):
    (tmp_path / "primitives.inc").write_text(added_lines("mlx/export.cpp"))
    compile_cpp("-fsyntax-only", "-I", tmp_path, "-I", applied.mlx, HERE / "export.cpp")


def test_the_series_benchmark_runs_and_reports_peak_memory(library):
    args = ["--rows", "64", "--classes", "1000", "--repeats", "1"]
    result = run(library, ROOT / "src/benchmarks/python/fast_cross_entropy_bench.py", *args)
    assert result.returncode == 0, result.stderr
    rows = [line.split("|")[4:-1] for line in result.stdout.splitlines() if "| 1000 |" in line]
    assert len(rows) == 6
    # The peak includes the logits themselves.
    assert all(float(peak) >= 1 for row in rows for peak in row[2:])
