"""The losses of mlx-lm-lora."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm_lora.trainer import cpo_trainer as cpo
from mlx_lm_lora.trainer import dpo_trainer as dpo
from mlx_lm_lora.trainer import dsla_trainer as dsla
from mlx_lm_lora.trainer import ftpo_trainer as ftpo
from mlx_lm_lora.trainer import grpo_trainer as grpo
from mlx_lm_lora.trainer import klpo_trainer as klpo
from mlx_lm_lora.trainer import online_dpo_trainer as online_dpo
from mlx_lm_lora.trainer import orpo_trainer as orpo
from mlx_lm_lora.trainer import ppo_trainer as ppo
from mlx_lm_lora.trainer import rlhf_reinforce_trainer as reinforce
from mlx_lm_lora.trainer import sft_trainer as sft
from mlx_lm_lora.trainer import xpo_trainer as xpo

from .harness import (
    ANSWER_ROWS,
    BATCH,
    LENGTH,
    PADDING,
    PROMPT,
    ROWS,
    UNPADDED_ROWS,
    VOCAB,
    answers,
    assert_logit_free,
    assert_same,
    check,
    check_head_work,
    enabled,
    imported_again,
    inner,
    lengths,
    measure,
    policy,
    reference,
    tokens,
)

CHOSEN, REJECTED, MASK = tokens(0), tokens(1), answers().astype(mx.float32)
PAIRS = CHOSEN, REJECTED, MASK, MASK
SPANS = mx.stack([mx.full(BATCH, PROMPT), lengths()], axis=1)
REWARDS = mx.array([1.0, -0.5])


def unpadded(batch):
    return [row[:n] for row, n in zip(batch, lengths().tolist(), strict=True)]


def rollouts():
    return {
        "batch": [CHOSEN[:, :PROMPT].tolist()],
        "completions": [row[PROMPT:] for row in unpadded(CHOSEN)],
        "batch_indices": list(range(BATCH)),
    }


def sft_loss(model, _, kind="nll"):
    return sft.get_sft_loss(kind)(model, CHOSEN, SPANS)


def dpo_loss(model, ref_model):
    given = {"args": dpo.DPOTrainingArgs(), "loss_fn": dpo.dpo_loss, "loss_type": "sigmoid"}
    # Scores of whole sequences differ by so much that a sigmoid would be flat.
    given["args"].beta = 0.01
    return inner(dpo.train_dpo, "loss_wrapper", model=model, ref_model=ref_model, **given)(*PAIRS)


def grpo_loss(model, ref_model, module=grpo):
    return module.grpo_loss(model, ref_model, advantages=REWARDS, **rollouts())


def dsla_loss(model, ref_model, kind):
    args = dsla.DSLATrainingArgs(loss_type=kind, beta=0.01)
    return dsla.dsla_loss(model, *PAIRS, 1 - MASK, 1 - MASK, args, ref_model)


def ftpo_loss(model, ref_model):
    batch = CHOSEN[:, 1:], lengths() - 1, REJECTED[:, :3], mx.ones((BATCH, 3)), REJECTED[:, 3]
    return ftpo._batch_loss(model, ref_model, batch, ftpo.FTPOTrainingArgs())


def online_loss(model, ref_model, objective, **options):
    pairs = unpadded(CHOSEN), unpadded(REJECTED)
    scores = online_dpo._score_preference_batch(model, ref_model, *pairs, "ipo")
    return objective(*scores, beta=0.1, **options)


def reinforce_loss(model, ref_model, objective=reinforce.rlhf_reinforce_loss):
    sequences = unpadded(CHOSEN)
    return reinforce._rlhf_loss_from_sequences(model, ref_model, sequences, REWARDS, 0.1, objective)


def kl_penalty(model, ref_model):
    logits = model(CHOSEN[:, :-1]), mx.stop_gradient(ref_model(CHOSEN[:, :-1]))
    return reinforce.compute_kl_penalty(*logits, MASK[:, 1:]).mean()


MAIN = {
    "SFT": sft_loss,
    "DFT": partial(sft_loss, kind="dft"),
    "chunked NLL": partial(sft_loss, kind="chunked_nll"),
    "DPO": dpo_loss,
    "CPO": lambda model, _: cpo.cpo_loss_from_model(model, *PAIRS, beta=0.01, delta=50),
    "ORPO": lambda model, _: orpo.orpo_loss_from_model(model, *PAIRS, mx.ones(BATCH)),
    "GRPO": grpo_loss,
    "KL": kl_penalty,
}
OTHERS = {
    **{f"DSLA, {kind}": partial(dsla_loss, kind=kind) for kind in ("dpo", "orpo")},
    "online DPO": partial(online_loss, objective=online_dpo.online_dpo_loss, delta=50),
    "XPO": partial(online_loss, objective=xpo.xpo_loss, delta=50, alpha=0.1),
    "PPO": partial(online_loss, objective=ppo.ppo_loss),
    "REINFORCE": reinforce_loss,
    # Any other function than its own is given both models' logits.
    "REINFORCE from logits": partial(
        reinforce_loss, objective=partial(reinforce.rlhf_reinforce_loss, targets=CHOSEN[:, 1:])
    ),
}


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    """Chunked NLL would take so short a sequence whole."""
    monkeypatch.setattr(sft, "_CHUNKED_NLL_CHUNK_SIZE", 40)


@pytest.mark.parametrize("head", [False, True], ids=["frozen head", "LoRA on the head"])
@pytest.mark.parametrize("name", MAIN)
def test_mlx_lm_loras_main_losses_are_unchanged_and_logit_free(name, head):
    model, ref_model = policy(head), reference()
    check(model, partial(MAIN[name], model, ref_model), ref_model)


@pytest.mark.parametrize("name", OTHERS)
def test_mlx_lm_loras_dsla_and_online_losses_are_unchanged_and_logit_free(name):
    model, ref_model = policy(), reference()
    check(model, partial(OTHERS[name], model, ref_model), ref_model)


def test_mlx_lm_loras_ftpo_loss_is_unchanged_and_logit_free():
    model, ref_model = policy(), reference()
    check(model, partial(ftpo_loss, model, ref_model), ref_model)


@pytest.mark.parametrize("route", ["token", "sequence"])
@pytest.mark.parametrize(
    ("estimator", "stores"), [("binary", False), ("topk", False), ("mc", False), ("full", True)]
)
def test_mlx_lm_loras_klpo_loss_is_unchanged_and_three_estimators_are_logit_free(
    estimator, route, stores
):
    def record(completion):
        n = completion.size
        found = {"action_logps": mx.full(n, -9.0)}
        if estimator == "full":
            return found | {"full_logps": nn.log_softmax(mx.random.normal((n, VOCAB)))}
        kind = "mc" if estimator == "mc" else "head"
        ids = mx.random.randint(0, VOCAB, (n, 2))
        return found | {f"{kind}_ids": ids, f"{kind}_logps": mx.random.normal((n, 2)) - 9}

    model, given = policy(), rollouts()
    records = [record(completion) for completion in given["completions"]]
    given |= {"rollout_records": records, "rewards": REWARDS, "kl_estimator": estimator}
    loss = partial(klpo.klpo_loss, model, route=route, **given)
    check(model, loss, records, stores=stores)
    if (estimator, route) == ("mc", "token"):  # Its KL term has no mask, so padding counts.
        check_head_work(model, loss, n_matmuls=2, rows=ANSWER_ROWS + PADDING)
    elif estimator == "binary" or (estimator, route) == ("topk", "token"):
        check_head_work(model, loss, n_matmuls=2)


@pytest.mark.parametrize(
    ("name", "n_matmuls", "rows"),
    [
        # These masks keep the first token of the padding.
        *((name, 2, ANSWER_ROWS + 1) for name in ("SFT", "DFT", "chunked NLL")),
        *((name, 6, ANSWER_ROWS) for name in ("DPO", "DSLA, dpo")),
        *((name, 4, ANSWER_ROWS) for name in ("CPO", "DSLA, orpo")),
        *((name, 3, ANSWER_ROWS) for name in ("GRPO", "KL")),
        # These score their prompts too.
        *((name, 3, 2 * UNPADDED_ROWS) for name in ("online DPO", "XPO", "PPO")),
        ("REINFORCE", 3, UNPADDED_ROWS),
        # These report a mean over all rows.
        ("ORPO", 4, ROWS),
        ("REINFORCE from logits", 3, ROWS),
    ],
)
def test_mlx_lm_loras_losses_project_only_the_rows_that_count(name, n_matmuls, rows):
    model, ref_model = policy(), reference()
    loss = (MAIN | OTHERS)[name]
    check_head_work(model, loss, n_matmuls=n_matmuls, rows=rows, arguments=(model, ref_model))


@pytest.mark.parametrize("imported", ["before enable", "after enable"])
def test_grpo_is_logit_free_through_a_helper_that_is_compiled_at_import(imported):
    mx.enable_compile()
    model, ref_model = policy(), reference()
    mx.eval(model, ref_model)
    step = nn.value_and_grad(model, partial(grpo_loss, model, ref_model))
    want = measure(step).result
    with enabled():
        module = grpo if imported == "before enable" else imported_again(grpo)
        got = measure(partial(step, module))
    assert_same(got.result, want)
    assert_logit_free(got)
    assert_same(step(module), want)  # and it outlives the hooks


@pytest.mark.parametrize("wrapped", ["before enable", "after enable"])
def test_mlx_lm_loras_qat_is_logit_free_though_it_wraps_every_linear_layer(wrapped, monkeypatch):
    """Its temporaries are as large as the head, so there are more rows here than elsewhere."""
    model, batch, stock_call = policy(), tokens(batch=4 * BATCH), nn.Linear.__call__
    mx.eval(model)
    spans = mx.array([[PROMPT, LENGTH]])
    step = partial(nn.value_and_grad(model, sft.default_loss), model, batch, spans)
    args = sft.SFTTrainingArgs(qat_enable=True, qat_bits=3)
    monkeypatch.setattr(nn.Linear, "__call__", stock_call)  # to be put back
    sft._install_qat_hooks(model, args)
    want = measure(step).result
    if wrapped == "after enable":
        nn.Linear.__call__ = stock_call
    with enabled():
        if wrapped == "after enable":
            sft._install_qat_hooks(model, args)
        got = measure(step, 4 * ROWS)
    assert_same(got.result, want)
    assert_logit_free(got)
