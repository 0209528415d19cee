"""`python -m mlx_xent check` and `bench`, and the choice of back end that they report."""

import json
import sys

import mlx.core as mx
import pytest

import mlx_xent
from mlx_xent import backends
from mlx_xent.__main__ import main
from mlx_xent.backends import cpu, gpu, reference
from mlx_xent.commands import bench
from mlx_xent.compat.pacing import Pacer, Wait


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mlx_xent", *arguments])
        return main(), capsys.readouterr().out

    return run


@pytest.fixture
def choose_afresh(monkeypatch):
    monkeypatch.delenv("MLX_XENT_BACKEND", raising=False)
    backends._load_tuned.cache_clear()
    yield
    backends._load_tuned.cache_clear()


def test_check_passes_every_case_and_can_require_a_tuned_back_end(lazy_backend, command):
    status, report = command("check", "--require-tuned")
    assert f"back end: {mlx_xent.backend()}" in report
    assert report.count("  ok\n") == 13 + 3 * (lazy_backend != "composed")
    assert status == (lazy_backend == "composed")


def test_check_fails_on_memory_if_the_chunks_are_not_paced(tuned, command, monkeypatch):
    monkeypatch.setattr("mlx_xent.commands.check.CASES", [])
    monkeypatch.setattr("mlx_xent.commands.check.SOFTMAX_CASES", [])
    after = Pacer.after
    monkeypatch.setattr(
        Pacer, "after", lambda self, tree, work, *_: after(self, tree, work, Wait.NONE)
    )
    status, report = command("check")
    assert status == 1 and "TOO MUCH" in report and "MISMATCH" not in report


def test_check_takes_the_cpu_beside_a_gpu_only_when_asked(command, monkeypatch):
    def describe():
        raise LookupError(mx.default_device())

    streams, stream = [], mx.stream
    monkeypatch.setattr(mx, "default_device", lambda: streams[-1] if streams else mx.gpu)
    monkeypatch.setattr(mx, "stream", lambda device: streams.append(device) or stream(mx.cpu))
    monkeypatch.setattr("mlx_xent.commands.machine.describe", describe)
    for flags, device in ([], "gpu"), (["--cpu"], "cpu"):
        with pytest.raises(LookupError, match=device):
            command("check", *flags)


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_check_fails_on_a_wrong_gradient(command, monkeypatch, factor):
    monkeypatch.setenv("MLX_XENT_BACKEND", "composed")
    monkeypatch.setattr("mlx_xent.commands.check.CASES", [("tiny", (9, 9), 1, mx.float32, True)])
    assert command("check")[0] == 0
    right = reference.gradient
    monkeypatch.setattr(reference, "gradient", lambda *arguments: factor * right(*arguments))
    status, report = command("check")
    assert status == 1 and "MISMATCH" in report


@pytest.mark.parametrize("field", ["pz_sum", "argmax", "value", "teacher_kl"])
def test_check_fails_on_a_wrong_statistic(command, monkeypatch, field):
    monkeypatch.setenv("MLX_XENT_BACKEND", "composed")
    monkeypatch.setattr("mlx_xent.commands.check.CASES", [])
    monkeypatch.setattr("mlx_xent.commands.check.SOFTMAX_CASES", [((9, 9), mx.float32, True)])
    method = "statistics" if field in ("pz_sum", "argmax") else "divergence"
    right = getattr(reference, method)

    def wrong(rows):
        found = right(rows)
        x = getattr(found, field)
        return found if x is None else found._replace(**{field: x + 1})

    monkeypatch.setattr(reference, method, wrong)
    status, report = command("check")
    assert status == 1 and "MISMATCH" in report


def test_bench_reports_our_loss_beside_mlxs_as_json_or_text(tuned, command, monkeypatch):
    monkeypatch.setattr("mlx_xent.commands.bench.SECONDS", 0)
    size = ["--rows", "32", "--classes", "1000", "--dtype", "float32"]
    data = json.loads(command("bench", "--json", *size)[1])
    assert data["machine"]["back end"] == mlx_xent.backend()
    assert [result["loss"] for result in data["results"]] == ["mlx_xent", "mlx"] * 2
    assert all(result["peak_bytes"] >= 2 * 32 * 1000 * 4 for result in data["results"])
    assert "32 x 1000, float32" in command("bench", *size)[1]
    with pytest.raises(SystemExit, match="2"):
        command("bench", "--rows", "0")


def test_bench_reports_the_peak_memory_of_heads_and_training_steps(
    tuned, command, monkeypatch, request
):
    pytest.importorskip("mlx_lm")
    monkeypatch.setattr(bench, "SECONDS", 0)
    monkeypatch.setattr(
        bench, "SIZES", dict.fromkeys(bench.SIZES, bench.Size((64, 64, 512), "tiny", (1, 32)))
    )
    mx.disable_compile(), request.addfinalizer(mx.enable_compile)
    data = json.loads(command("bench", "--json", "--rows", "1", "--head", "--step")[1])
    peaks = {(r["work"], r["loss"]): r["peak_bytes"] for r in data["heads"] + data["steps"]}
    assert len(peaks) == 14 + 8
    if tuned == "cpu":  # on a GPU, the ballast outweighs such a head
        assert peaks["4-bit, 64 chunks", "mlx_xent"] < peaks["4-bit", "mlx"] - 64 * 512 * 2
        assert peaks["4-bit, a quarter count", "mlx_xent"] < peaks["4-bit, a quarter count", "mlx"]


def test_an_unknown_back_end_is_an_error(monkeypatch):
    monkeypatch.setenv("MLX_XENT_BACKEND", "fast")
    with pytest.raises(ValueError, match="MLX_XENT_BACKEND is 'fast'"):
        mlx_xent.backend()


def test_a_back_end_that_does_not_load_gives_plain_ops_and_one_warning(choose_afresh, monkeypatch):
    def fail():
        raise RuntimeError("no compiler")

    monkeypatch.setattr(cpu, "load", fail)
    with mx.stream(mx.cpu), pytest.warns(RuntimeWarning, match="no compiler") as record:
        loss = mlx_xent.cross_entropy(mx.zeros((1, 2)), mx.array([0]))
        assert mlx_xent.backend() == "composed"
    assert len(record) == 1
    assert loss.item() == pytest.approx(0.693147)


def test_gpu_kernels_that_fail_or_miscompute_are_not_used(monkeypatch):
    def rejecting(**_):
        raise RuntimeError("syntax error")

    def wrong(**_):
        return lambda output_shapes, **_: [mx.ones(shape) for shape in output_shapes]

    for make_kernel, reason in (rejecting, "syntax error"), (wrong, "came out as 1.0"):
        monkeypatch.setattr(mx.fast, "metal_kernel", make_kernel)
        monkeypatch.setattr(mx.fast, "cuda_kernel", make_kernel)
        with pytest.raises(RuntimeError, match=f"do not run on this MLX: .*{reason}"):
            gpu.load()
