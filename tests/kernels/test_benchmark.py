"""`benchmarks.series`, which runs the series' kernels as custom kernels on a stock MLX.

Without a GPU, its path for Metal runs in the simulator.
"""

import json
import sys

import mlx.core as mx
import pytest

from benchmarks import series
from benchmarks.support import harness, series_kernels
from tests import simulator
from tests.wheels import LATER_VERSION, unpacked

HAS_GPU = mx.default_device() == mx.gpu
REFUSED = object()  # This is an output that fails only when it is evaluated, as on Metal.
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
                return [REFUSED]
            launches.append(threadgroup[0])
            return kernel(threadgroup=threadgroup, **keywords)

        return call

    def evaluate(*arrays):
        if any(x is REFUSED for x in arrays):
            raise ValueError("more than the maximum allowed threads per threadgroup (448).")
        real_eval(*arrays)

    real_metal_kernel, real_eval = mx.fast.metal_kernel, mx.eval
    monkeypatch.setattr(mx, "eval", evaluate)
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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])  # A whole run checks bfloat16.
def test_the_custom_kernels_match_float64_in_every_threadgroup(dtype):
    header = series_kernels.series_header()
    limit = series_kernels.thread_limit(header, getattr(mx, dtype))
    assert series.faults(header, limit, dtype) == []


@only_in_the_simulator
def test_a_run_checks_times_and_tries_the_threadgroups_that_the_gpu_allows(
    launches, monkeypatch, tmp_path, capsys
):
    out = tmp_path / "results.json"
    run(monkeypatch, "--shapes", "8x20000", "300x100", "--dtypes", "bfloat16", "--out", out)

    results = json.loads(out.read_text())["results"]
    methods = [result["method"] for result in results if result["passes"] in ("copy", "both")]
    assert methods == ["copy", "series", "MLX Metal"] * 2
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
    with pytest.raises(SystemExit, match="FAILED: the kernels do not match float64"):
        run(monkeypatch, "--shapes", "8x10", "--dtypes", "bfloat16")
    _, after_the_tables = capsys.readouterr().out.split("by threadgroup size")
    assert "WRONG in bfloat16, at " in after_the_tables


@pytest.mark.parametrize("shape", ["7x100", "100"])
def test_a_shape_that_cannot_run_is_refused(shape, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, "--shapes", shape)
    assert "with 8 rows or more" in capsys.readouterr().err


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
