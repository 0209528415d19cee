"""A short fine-tune of SmolLM2, by benchmarks/finetune.py, follows mlx-lm's loss curve."""

import json
import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
ON_CPU = mx.default_device() == mx.cpu


@pytest.mark.parametrize(
    ("run", "float64"),
    [("float32:8x1x32", ON_CPU), ("4-bit:3x1x32", False)],
    ids=["plain", "4-bit"],
)
def test_fine_tuning_a_real_model_follows_mlx_lms_loss_curve(tmp_path, run, float64):
    out = tmp_path / "finetune.json"
    command = [sys.executable, "-m", "benchmarks.finetune", "--runs", run, "--out", out]
    strict = os.environ | {"PYTHONWARNINGS": "error:mlx_xent"}  # falling back is an error
    subprocess.run(command + ["--float64"] * float64, cwd=ROOT, env=strict, check=True)
    data = json.loads(out.read_text())
    theirs, ours = data["results"][:2]
    assert (theirs["method"], ours["method"]) == ("mlx-lm", "mlx_xent")
    assert data["back end"] != "composed"

    np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=0, atol=2e-3)
    assert ours["losses"][-1] < ours["losses"][0] - 0.2
    assert ours["after"] == theirs["after"] != ours["before"]
    if float64:
        np.testing.assert_allclose(ours["losses"], data["results"][2]["losses"], rtol=0, atol=5e-5)
