"""`benchmarks.series`, which runs the series' kernels as custom kernels on a stock MLX.

Without a GPU, its path for Metal runs in the simulator.
"""

import json
import sys

import mlx.core as mx
import pytest

from benchmarks import series
from benchmarks.support import harness, series_check, series_kernels
from tests import simulator
from tests.kernels.reference import DTYPES
from tests.wheels import LATER_VERSION, unpacked

HAS_GPU = mx.default_device() == mx.gpu
only_in_the_simulator = pytest.mark.skipif(HAS_GPU, reason="changes the simulated GPU")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Stands in for a Mac whose pipelines take 448 threads, and lists each launch's threads."""
    if HAS_GPU:
        yield None
        return
    launches = []

    def metal_kernel(*arguments):
        with monkeypatch.context() as context:
            context.setattr(mx.fast, "metal_kernel", real_metal_kernel)
            kernel = simulator.metal_kernel(*arguments)

        def call(*, threadgroup, **keywords):
            if threadgroup[0] > 448:
                raise ValueError("more than the maximum allowed threads per threadgroup (448).")
            launches.append(threadgroup[0])
            return kernel(threadgroup=threadgroup, **keywords)

        return call

    real_metal_kernel = mx.fast.metal_kernel
    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    monkeypatch.setattr(mx, "compile", lambda function: function)  # The simulator cannot be traced.
    monkeypatch.setattr(harness, "ON_GPU", True)
    monkeypatch.setattr(harness, "SECONDS", harness.SECONDS)  # `main` changes it.
    series_kernels._custom_kernel.cache_clear()
    yield launches
    series_kernels._custom_kernel.cache_clear()


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["series", "--seconds", "0", *map(str, arguments)])
    monkeypatch.setattr(harness, "median_ms", lambda call, *_, **__: call() or 50.0)
    series.main()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_custom_kernels_match_float64(dtype):
    header = series_kernels.series_header()
    limit = series_kernels.thread_limit(header, getattr(mx, dtype))
    for classes in series_check.CLASSES:
        series_check.check(series_kernels.Kernels(header, limit=limit).loss, classes, dtype)


@pytest.mark.parametrize("size", [32, 256, 448])
def test_the_custom_kernels_match_float64_at_other_threadgroup_sizes(size):
    kernels = series_kernels.Kernels(series_kernels.series_header(), limit=size, shared=size)
    for classes in 10, 100, 4096, 16385:
        series_check.check(kernels.loss, classes, "bfloat16")


@only_in_the_simulator
def test_a_run_checks_times_and_tries_the_threadgroups_that_the_gpu_allows(
    launches, monkeypatch, tmp_path, capsys
):
    out = tmp_path / "results.json"
    run(monkeypatch, "--shapes", "8x20000", "300x100", "--dtypes", "bfloat16", "--out", out)

    results = json.loads(out.read_text())["results"]
    methods = [result["method"] for result in results if result["passes"] in ("copy", "both")]
    assert methods == ["copy", "series", "MLX Metal", "MLX unfused"] * 2
    tried = [result["threads"] for result in results if result["passes"] == "threadgroups"]
    assert tried == [448, 32, 64, 128, 256] + [128, 32, 64, 256, 448]
    assert set(tried) <= set(launches)

    printed = capsys.readouterr().out
    assert "| MLX Metal / series |" in printed
    assert printed.count(" * |") == 2
    assert printed.endswith("OK: the kernels match float64 in bfloat16.\n")


@only_in_the_simulator
def test_a_run_fails_if_a_kernel_is_wrong(monkeypatch, capsys):
    wrong = series_kernels.series_header().replace("precise::log(xp1)", "fast::log(xp1)")
    monkeypatch.setattr(series_kernels, "series_header", lambda: wrong)
    with pytest.raises(SystemExit, match="FAILED: the kernels do not match float64 in bfloat16"):
        run(monkeypatch, "--shapes", "8x10", "--dtypes", "bfloat16")
    assert "bfloat16: WRONG at " in capsys.readouterr().out


def test_a_run_without_a_gpu_says_what_it_needs(monkeypatch, capsys):
    monkeypatch.setattr(harness, "ON_GPU", False)
    with pytest.raises(SystemExit):
        run(monkeypatch)
    assert "this needs a GPU" in capsys.readouterr().err


def test_the_shapes_for_a_mac_keep_their_classes_and_fit_its_memory(monkeypatch):
    monkeypatch.setattr(mx.cuda, "is_available", lambda: False)
    shapes = series.default_shapes(mx.float32)
    assert [classes for _, classes in shapes] == [classes for _, classes in series.SHAPES]
    assert shapes[0] == (512, 128256) and shapes[-1] == series.SHAPES[-1]


def test_mlx_on_metal_words_its_refusal_of_a_threadgroup_as_expected():
    library = unpacked("mlx-metal", LATER_VERSION) / "lib/libmlx.dylib"
    assert b"maximum allowed threads per threadgroup" in library.read_bytes()
