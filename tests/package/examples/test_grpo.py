"""examples/grpo.py trains a tiny model as the same loop on stored logits does."""

import math

import mlx.core as mx
import pytest

from ..support.architectures import VOCAB, build
from ..support.stored import assert_same_tree, both_ways, uncompiled  # noqa: F401

mlx_lm = pytest.importorskip("mlx_lm")
grpo = pytest.importorskip("examples.grpo")
pytestmark = [
    pytest.mark.filterwarnings("error:mlx_xent"),
    pytest.mark.usefixtures("tuned", "uncompiled"),
]


def test_grpo_equals_its_loop_on_stored_logits_and_takes_no_more_matmuls(folder):
    def run():
        model, tokenizer = mlx_lm.load(folder)
        figures = list(grpo.train(model, tokenizer, 2))
        return figures, model.trainable_parameters()

    ours, stored = both_ways(grpo, run)
    for got, want in zip(ours.result[0], stored.result[0], strict=True):
        assert got == pytest.approx(want, rel=1e-3, abs=1e-7)
        assert got["reward"] > 0 and got["kl"] > 0 and got["loss"] < 0
    assert_same_tree(ours.result[1], stored.result[1], 1e-5)
    assert ours.matmuls == stored.matmuls  # so two for the head in an update, and one otherwise


def test_grpo_projects_and_counts_only_the_completion(monkeypatch):
    model, prompt = build("llama"), list(range(1, 21))
    mx.random.seed(1)
    end = grpo.sample(model, prompt, end=-1)[1][0, 3].item()
    mx.random.seed(1)
    inputs, completions = grpo.sample(model, prompt, end)
    assert completions[0, 3] == end
    for tokens, row in zip(inputs.tolist(), completions.tolist(), strict=True):
        n = row.index(end) + 1 if end in row else len(row)
        assert [token != -100 for token in row] == [i < n for i in range(len(row))]
        assert tokens[: len(prompt) + n - 1] == prompt + row[: n - 1]

    monkeypatch.setattr(grpo, "token_stats", lambda logits, _: logits)
    logits = grpo.statistics(model, inputs, completions)
    assert logits.head is model.lm_head and logits.hidden.shape[:2] == completions.shape


def test_grpo_runs_as_a_program(folder, printed):
    (entropy,) = printed(grpo, "entropy", "--model", folder, "--steps", 1)
    assert 0 < entropy <= math.log(VOCAB)
