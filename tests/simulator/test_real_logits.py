import mlx.core as mx
import numpy as np
import pytest

from tests.kernels.launch import HEADER, Kernels
from tests.kernels.reference import DTYPES

pytestmark = pytest.mark.slow


@pytest.fixture
def real_logits():
    pytest.importorskip("mlx_lm")
    from tests.simulator import real_logits

    return real_logits


def test_kernels_match_float64_on_a_real_model(real_logits, capsys):
    assert real_logits.main() == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-48:]]
    variants = [["10", "block"], ["101", "block"], ["4001", "block"], ["49152", "looped"]]
    assert [row[:3] for row in rows] == [[*v, dtype] for v in variants for dtype in DTYPES * 4]
    assert {row[7] for row in rows} == {"0.32.2,", "0.32.5,"}
    # Guessing among this model's classes would lose 10.8.
    assert all(0 < float(row[3]) < 4 for row in rows)


def test_the_run_on_real_logits_fails_on_a_wrong_kernel(real_logits, monkeypatch, capsys):
    header = HEADER.replace("precise::log(n.sum)", "precise::log(1.001f * n.sum)")
    monkeypatch.setattr(real_logits, "Kernels", lambda *_, **__: Kernels(jit=True, header=header))
    monkeypatch.setattr(real_logits, "model_logits", lambda: (mx.eye(2, 9), np.int32([0, 5])))
    assert real_logits.main() == 1
    assert "does not match float64" in capsys.readouterr().err
