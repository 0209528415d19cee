"""The language-model losses of mlx-tune. Its SFT trainer is mlx-lm's."""

from functools import partial

import mlx.core as mx
import pytest
from mlx_tune import cpt_trainer, llm_jepa, losses, rl_trainers

from .harness import (
    LENGTH,
    PROMPT,
    UNPADDED_ROWS,
    answers,
    check,
    check_head_work,
    inner,
    lengths,
    policy,
    tokens,
)

CHOSEN, REJECTED = tokens(0), tokens(1)
PAIRS = CHOSEN, REJECTED, lengths(), lengths()


def dpo_with_a_shared_prompt(model):
    """It takes one pair, and runs their prompt once, through a cache."""
    chosen, rejected, n = CHOSEN.reshape(1, -1), REJECTED.reshape(1, -1), CHOSEN.size
    sizes = {"prompt_length": PROMPT, "chosen_length_py": n, "rejected_length_py": n}
    return losses.dpo_loss(model, chosen, rejected, mx.array([n]), mx.array([n]), **sizes)


def grpo_loss(model):
    loss = inner(rl_trainers.GRPOTrainer._train_native, "pg_loss_fn")
    return loss(model, CHOSEN, lengths(), mx.array([1.0, -0.5]))


def cpt_loss(model):
    loss = inner(cpt_trainer.CPTTrainer._train_with_decoupled_lr, "loss_fn")
    return loss(model, CHOSEN, lengths())


def jepa_loss(model):
    """Three views of one example."""
    module, views = llm_jepa._JEPAModule(model, 0, 0), tokens(batch=3)[:, : 2 * LENGTH // 3]
    return llm_jepa.llm_jepa_loss(module, views, mx.array([60, 50, 40]), 1, True)


MAIN = {
    "SFT": lambda model: losses.sft_loss(model, CHOSEN, lengths()),
    "DPO": lambda model: losses.dpo_loss(model, *PAIRS),
    "ORPO": lambda model: losses.orpo_loss(model, *PAIRS),
    "GRPO": grpo_loss,
}
OTHERS = {
    "DPO with a shared prompt": dpo_with_a_shared_prompt,
    "SimPO": lambda model: losses.simpo_loss(model, *PAIRS),
    "KTO": lambda model: losses.kto_loss(model, CHOSEN, lengths(), mx.array([1, 0])),
    "CPT": cpt_loss,
    "LLM-JEPA": jepa_loss,
}


@pytest.mark.parametrize("head", [False, True], ids=["frozen head", "LoRA on the head"])
@pytest.mark.parametrize("name", MAIN)
def test_mlx_tunes_main_losses_are_unchanged_and_logit_free(name, head):
    model = policy(head)
    check(model, partial(MAIN[name], model))


@pytest.mark.parametrize("name", OTHERS)
def test_mlx_tunes_less_common_losses_are_unchanged_and_logit_free(name):
    model = policy()
    check(model, partial(OTHERS[name], model))


def test_mlx_tunes_log_probabilities_are_unchanged_and_logit_free():
    model = policy().eval()
    check(model, lambda: losses.compute_log_probs(model, CHOSEN, answers()), differentiate=False)


@pytest.mark.parametrize(
    ("name", "n_matmuls"),
    [("SFT", 2), ("DPO", 4), ("ORPO", 4), ("GRPO", 2), ("SimPO", 4), ("KTO", 2), ("CPT", 2)],
)
def test_mlx_tunes_losses_project_no_padding(name, n_matmuls):
    model, loss = policy(), (MAIN | OTHERS)[name]
    # Their masks keep the prompts, and the first token of the padding.
    check_head_work(model, loss, n_matmuls=n_matmuls, rows=UNPADDED_ROWS, arguments=(model,))
