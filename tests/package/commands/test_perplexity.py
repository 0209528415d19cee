"""`python -m mlx_xent perplexity` prints what `mlx_lm.perplexity` does, and stores no logits."""

# ruff: noqa: F811 (the fixtures of lm_commands)

import re
from pathlib import Path

import pytest

from mlx_xent import __main__

from ..support import tiny_lm
from ..support.lm_commands import run, stored, texts  # noqa: F401

perplexity = pytest.importorskip("mlx_lm.perplexity")

FLAGS = "--model model --data-path data --num-samples 5 --batch-size 2 --sequence-length 16"


@pytest.mark.parametrize("name", ["granite", "gemma2"])
def test_perplexity_prints_mlx_lms_report_without_storing_logits(tuned, run, texts, stored, name):
    tiny_lm.save(Path("model"), name, tied=name == "gemma2")
    ours = run(__main__.main, f"perplexity {FLAGS}")
    assert set(stored()) == {False}
    theirs = run(perplexity.main, FLAGS)
    assert stored() == [True] * 3
    assert "logit-free loss is on" in ours.err and "mlx_xent: peak memory" in ours.err

    number = r"\d+\.\d+|(?<=per second: )\d+"
    assert re.sub(number, "", ours.out) == re.sub(number, "", theirs.out)
    got, want = (re.search(r"Perplexity: (.*) ± (.*)", x.out).groups() for x in (ours, theirs))
    assert [*map(float, got)] == pytest.approx([*map(float, want)], abs=1.5e-3)  # 3 digits
