"""examples/dpo.py teaches a tiny model its preferences, as the same loop on stored logits does."""

import math

import mlx.core as mx
import numpy as np
import pytest

from ..support.reference import to_torch
from ..support.stored import assert_same_tree, both_ways, uncompiled  # noqa: F401

mlx_lm = pytest.importorskip("mlx_lm")
dpo = pytest.importorskip("examples.dpo")
pytestmark = [pytest.mark.filterwarnings("error:mlx_xent"), pytest.mark.usefixtures("uncompiled")]


def log_probability(model, tokenizer, question, answer):
    tokens = [*tokenizer.encode(f"{question}|{answer}"), tokenizer.eos_token_id]
    log_p = to_torch(model(mx.array([tokens]))[0]).log_softmax(-1)
    return sum(log_p[i - 1, tokens[i]].item() for i in range(len(question) + 1, len(tokens)))


def preferences(model, tokenizer):
    """Return each pair's difference in log-probability, from the full logits."""
    return np.array(
        [
            log_probability(model, tokenizer, question, preferred)
            - log_probability(model, tokenizer, question, other)
            for question, preferred, other in dpo.PAIRS
        ]
    )


def test_dpo_widens_the_margin_of_the_preferred_answers(tuned, folder):
    model, tokenizer = mlx_lm.load(folder)
    reference = preferences(model, tokenizer)
    last = np.zeros(len(dpo.PAIRS))
    for loss, margin in dpo.train(model, tokenizer, 4):
        assert margin == pytest.approx(last.mean(), abs=1e-4)
        assert loss == pytest.approx(np.logaddexp(0, -dpo.BETA * last).mean(), abs=1e-5)
        margins = preferences(model, tokenizer) - reference
        assert (margins > last + 0.01).all()
        last = margins
    assert last.all()


def test_dpo_equals_its_loop_on_stored_logits_and_takes_no_more_matmuls(tuned, folder):
    def run():
        model, tokenizer = mlx_lm.load(folder)
        return list(dpo.train(model, tokenizer, 2)), model.trainable_parameters()

    ours, stored = both_ways(dpo, run)
    np.testing.assert_allclose(ours.result[0], stored.result[0], atol=1e-4)
    assert_same_tree(ours.result[1], stored.result[1], 1e-5)
    assert ours.matmuls == stored.matmuls  # so two for the head in a step


def test_dpo_runs_as_a_program(tuned, folder, printed):
    first, second = printed(dpo, "loss", "--model", folder, "--steps", 2)
    assert second < first == round(math.log(2), 4)
