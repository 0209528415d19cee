"""`python -m mlx_xent check` passes on a sound back end, and fails on a planted fault."""

import mlx.core as mx
import pytest

import mlx_xent
from mlx_xent.backends import reference
from mlx_xent.compat.pacing import Pacer, Wait


def test_check_passes_every_case_and_can_require_a_tuned_back_end(lazy_backend, cli):
    status, report = cli("check", "--require-tuned")
    assert f"back end: {mlx_xent.backend()}" in report
    assert report.count("  ok\n") == 13 + 3 * (lazy_backend != "composed")
    assert status == (lazy_backend == "composed")


def test_check_fails_on_memory_if_the_chunks_are_not_paced(tuned, cli, monkeypatch):
    monkeypatch.setattr("mlx_xent.commands.check.CASES", [])
    monkeypatch.setattr("mlx_xent.commands.check.SOFTMAX_CASES", [])
    after = Pacer.after
    monkeypatch.setattr(
        Pacer, "after", lambda self, tree, work, *_: after(self, tree, work, Wait.NONE)
    )
    status, report = cli("check")
    assert status == 1 and "TOO MUCH" in report and "MISMATCH" not in report


def test_check_takes_the_cpu_beside_a_gpu_only_when_asked(cli, monkeypatch):
    def describe():
        raise LookupError(mx.default_device())

    streams, stream = [], mx.stream
    monkeypatch.setattr(mx, "default_device", lambda: streams[-1] if streams else mx.gpu)
    monkeypatch.setattr(mx, "stream", lambda device: streams.append(device) or stream(mx.cpu))
    monkeypatch.setattr("mlx_xent.commands.machine.describe", describe)
    for flags, device in ([], "gpu"), (["--cpu"], "cpu"):
        with pytest.raises(LookupError, match=device):
            cli("check", *flags)


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_check_fails_on_a_wrong_gradient(cli, monkeypatch, factor):
    monkeypatch.setenv("MLX_XENT_BACKEND", "composed")
    monkeypatch.setattr("mlx_xent.commands.check.CASES", [("tiny", (9, 9), 1, mx.float32, True)])
    assert cli("check")[0] == 0
    right = reference.gradient
    monkeypatch.setattr(reference, "gradient", lambda *arguments: factor * right(*arguments))
    status, report = cli("check")
    assert status == 1 and "MISMATCH" in report


@pytest.mark.parametrize("field", ["pz_sum", "argmax", "value", "teacher_kl"])
def test_check_fails_on_a_wrong_statistic(cli, monkeypatch, field):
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
    status, report = cli("check")
    assert status == 1 and "MISMATCH" in report
