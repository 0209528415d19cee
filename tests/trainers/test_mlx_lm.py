"""The losses and scores of mlx-lm."""

import importlib
import sys
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx_lm import perplexity
from mlx_lm.quant import dwq, dynamic_quant
from mlx_lm.tuner import losses, trainer

from .harness import (
    ANSWER_ROWS,
    BATCH,
    LENGTH,
    PROMPT,
    check,
    check_head_work,
    inner,
    lengths,
    partly_greedy,
    policy,
    reference,
    tokens,
)

SPANS = mx.stack([mx.full(BATCH, PROMPT), lengths()], axis=1)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("head", [False, True], ids=["frozen head", "LoRA on the head"])
def test_mlx_lms_sft_loss_is_unchanged_and_logit_free(head, tied):
    model = policy(head, tie_word_embeddings=tied)
    check(model, lambda: trainer.default_loss(model, tokens(), SPANS))


@pytest.mark.parametrize(("is_trained", "n_matmuls"), [(False, 2), (True, 3)])
def test_mlx_lms_sft_loss_projects_only_the_rows_that_count(is_trained, n_matmuls):
    model = policy()
    if is_trained:
        model.lm_head.unfreeze()
    # Its mask keeps the first token of the padding.
    work = {"n_matmuls": n_matmuls, "rows": ANSWER_ROWS + 1}
    check_head_work(model, trainer.default_loss, arguments=(model, tokens(), SPANS), **work)


@pytest.mark.parametrize("module", [perplexity, dynamic_quant], ids=lambda m: m.__name__)
def test_mlx_lms_perplexity_is_unchanged_and_logit_free(module):
    model = reference()
    check(model, lambda: mx.array(module.eval_ppl(model, tokens())), differentiate=False)


@pytest.mark.parametrize("divergence", [losses.kl_div_loss, losses.js_div_loss])
def test_mlx_lms_divergences_are_unchanged_and_logit_free_except_on_metal(divergence):
    model, teacher, ids = policy(), reference(), tokens(batch=2 * BATCH)[:, 1:]

    def loss():
        return divergence(model(ids), mx.stop_gradient(teacher(ids))).mean()

    # On Metal each has a kernel of its own. Elsewhere JS has 18 arrays of a chunk's size.
    check(model, loss, teacher, stores=losses.can_run_metal(), rows=ids.size)


def test_mlx_lms_dwq_loss_on_top_classes_is_unchanged_and_logit_free():
    model, ids = policy(), tokens()[:, 1:]
    targets = mx.random.normal((*ids.shape, 64)), mx.random.randint(0, 9999, (*ids.shape, 64))
    loss = inner(dwq.dwq_quantize, "loss_fn", model=model, dtype=mx.float32, scale=0.5)
    check(model, lambda: loss(model.trainable_parameters(), ids, targets, SPANS), targets)


@pytest.fixture
def scorer(monkeypatch):
    """The class behind `mlx_lm.evaluate`, which takes only a base and a decorator from lm-eval."""
    stand_in = SimpleNamespace(LM=object, register_model=lambda _: lambda cls: cls)
    for name in "lm_eval", "lm_eval.api.model", "lm_eval.api.registry":
        monkeypatch.setitem(sys.modules, name, stand_in)
    evaluate = importlib.import_module("mlx_lm.evaluate")
    monkeypatch.setattr(evaluate, "load", lambda *_, **__: (reference(), None))
    return evaluate.MLXLM("", use_chat_template=False)


def test_mlx_lms_evaluation_scores_are_unchanged_and_logit_free(scorer):
    ids = partly_greedy(tokens(), scorer._model)
    *_, is_greedy = check(scorer._model, lambda: scorer._score_fn(ids), differentiate=False)
    assert is_greedy.any()


def test_mlx_lms_evaluation_of_a_prompt_is_unchanged_and_logit_free(scorer):
    prompt = tokens().flatten()[: BATCH * (LENGTH - 1)].tolist()
    check(scorer._model, lambda: scorer._process_prompt(prompt)[0], differentiate=False)
