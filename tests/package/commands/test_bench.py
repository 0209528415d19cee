"""`python -m mlx_xent bench` reports the time and memory of our losses beside MLX's."""

import json

import mlx.core as mx
import pytest

import mlx_xent
from mlx_xent.commands import bench


def test_bench_reports_our_loss_beside_mlxs_as_json_or_text(tuned, cli, monkeypatch):
    monkeypatch.setattr("mlx_xent.commands.bench.SECONDS", 0)
    size = ["--rows", "32", "--classes", "1000", "--dtype", "float32"]
    data = json.loads(cli("bench", "--json", *size)[1])
    assert data["machine"]["back end"] == mlx_xent.backend()
    assert [result["loss"] for result in data["results"]] == ["mlx_xent", "mlx"] * 2
    assert all(result["peak_bytes"] >= 2 * 32 * 1000 * 4 for result in data["results"])
    assert "32 x 1000, float32" in cli("bench", *size)[1]
    with pytest.raises(SystemExit, match="2"):
        cli("bench", "--rows", "0")


def test_bench_reports_the_peak_memory_of_heads_and_training_steps(
    tuned, cli, monkeypatch, request
):
    pytest.importorskip("mlx_lm")
    monkeypatch.setattr(bench, "SECONDS", 0)
    monkeypatch.setattr(
        bench, "SIZES", dict.fromkeys(bench.SIZES, bench.Size((64, 64, 512), "tiny", (1, 32)))
    )
    mx.disable_compile()
    request.addfinalizer(mx.enable_compile)
    data = json.loads(cli("bench", "--json", "--rows", "1", "--head", "--step")[1])
    peaks = {(r["work"], r["loss"]): r["peak_bytes"] for r in data["heads"] + data["steps"]}
    assert len(peaks) == 14 + 8
    if tuned == "cpu":  # on a GPU, the ballast outweighs such a head
        assert peaks["4-bit, 64 chunks", "mlx_xent"] < peaks["4-bit", "mlx"] - 64 * 512 * 2
        assert peaks["4-bit, a quarter count", "mlx_xent"] < peaks["4-bit, a quarter count", "mlx"]
