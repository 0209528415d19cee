"""The losses of mlx-vlm, and those of mlx-tune that take its models."""

from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_tune import vlm as tune
from mlx_vlm.models import qwen3_5
from mlx_vlm.speculative.drafters.qwen3_5_mtp.config import Qwen3_5MTPConfig
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel
from mlx_vlm.trainer.common.qat import apply_qat
from mlx_vlm.trainer.peft.lora import LoRaLayer
from mlx_vlm.trainer.peft.lora_layers import LoRALinear
from mlx_vlm.trainer.vlm import mtp
from mlx_vlm.trainer.vlm.cross_entropy.runtime import vlm_sft_loss
from mlx_vlm.trainer.vlm.cross_entropy.trainer import vision_language_loss_fn
from mlx_vlm.trainer.vlm.grpo import trainer as grpo
from mlx_vlm.trainer.vlm.grpo.config import GRPOTrainConfig
from mlx_vlm.trainer.vlm.orpo import trainer as orpo
from mlx_vlm.trainer.vlm.ppo import trainer as ppo
from mlx_vlm.trainer.vlm.ppo.config import PPOTrainConfig
from mlx_vlm.trainer.vlm.preference.loss import dpo_vlm_loss, orpo_vlm_loss

from benchmarks.support.tiny_models import IMAGE, START, TEXT, VIDEO, vision_model

from .harness import (
    ANSWER_ROWS,
    BATCH,
    LENGTH,
    PROMPT,
    ROWS,
    adapted,
    answers,
    check,
    check_head_work,
    inner,
    partly_greedy,
    tokens,
)

IMAGES = {
    "pixel_values": mx.random.normal((BATCH * 16, 3 * 2 * 14 * 14), key=mx.random.key(0)),
    "image_grid_thw": mx.array([[1, 4, 4]] * BATCH),
}


def batch(seed=0):
    """Each sequence opens with an image of 4 tokens."""
    ids = tokens(seed)
    ids[:, :5] = mx.array([START, *[IMAGE] * 4])
    masks = {"attention_mask": mx.ones_like(ids), "completion_mask": answers().astype(mx.int32)}
    return {"input_ids": ids} | masks | IMAGES


def text(sequences=BATCH):
    ids = tokens(batch=sequences)
    return {"input_ids": ids, "attention_mask": mx.ones_like(ids)}


def pairs():
    return {"chosen": batch(0), "rejected": batch(1)}


def models(head=False):
    return adapted(vision_model(), head, LoRALinear), vision_model().freeze().eval()


def qwen3_5_model():
    """The one architecture with MTP, and for which GRPO calls the head itself."""
    sizes = TEXT | {"model_type": "qwen3_5", "max_position_embeddings": 512, "head_dim": 32}
    linear = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim")
    sizes |= {f"linear_{name}": 32 if "dim" in name else 1 for name in linear}
    sizes |= {"linear_conv_kernel_dim": 2, "full_attention_interval": 1}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    config = {"model_type": "qwen3_5", "text_config": sizes, "vision_config": vision}
    config |= {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    return qwen3_5.Model(qwen3_5.ModelConfig.from_dict(config))


def sft_loss(model, _):
    return vlm_sft_loss(model, batch(), train_on_completions=True)


def dpo_loss(model, reference):
    return dpo_vlm_loss(model, pairs(), reference_model=reference, beta=0.01)


def rollout_loss(model, reference, module=grpo, args=None, start=PROMPT, **sample):
    """The loss of one sample, of which a task takes the gradient."""
    args = args or GRPOTrainConfig(beta=0.1)
    task = module.make_task(model, args, SimpleNamespace(), reference_model=reference)
    sample = {"batch": batch(), "start": start, "advantage": mx.array([1.0, -0.5])} | sample
    return task.loss.keywords["compute"](model, sample)


def ppo_loss(model, reference, **sampling):
    old = mx.full((BATCH, LENGTH - 1 - PROMPT), -10.0)
    args = PPOTrainConfig(beta=0.1, epsilon=0.9, **sampling)
    return rollout_loss(model, reference, ppo, args, old_logps=old)


def older_orpo_loss(model, _):
    scores = (x for half in pairs().values() for x in orpo.get_logps(model, half))
    return orpo.orpo_loss(*scores, answers(), answers())


def tunes_sft_loss(model, _):
    inputs = {name: x for name, x in batch().items() if name != "completion_mask"}
    return tune._VLMTrainerShim(model, None).loss_fn(model, inputs)


def tunes_grpo_loss(model, _):
    loss = inner(tune.VLMGRPOTrainer._train_native, "pg_loss_fn", mx=mx, nn=nn)
    grids = {"image_grid_thw": IMAGES["image_grid_thw"]}
    return loss(model, batch()["input_ids"], IMAGES["pixel_values"], grids, PROMPT, 0.5)


MAIN = {
    "SFT": sft_loss,
    "DPO": dpo_loss,
    "ORPO": lambda model, _: orpo_vlm_loss(model, pairs()),
    "GRPO": rollout_loss,
}
OTHERS = {
    "older SFT": lambda model, _: vision_language_loss_fn(model, batch()),
    "older ORPO": older_orpo_loss,
    "mlx-tune's SFT": tunes_sft_loss,
    "mlx-tune's GRPO": tunes_grpo_loss,
}


@pytest.mark.parametrize("head", [False, True], ids=["frozen head", "LoRA on the head"])
@pytest.mark.parametrize("name", MAIN)
def test_mlx_vlms_main_losses_are_unchanged_and_logit_free(name, head):
    model, reference = models(head)
    check(model, partial(MAIN[name], model, reference), reference)


@pytest.mark.parametrize("name", OTHERS)
def test_mlx_vlms_older_losses_and_mlx_tunes_are_unchanged_and_logit_free(name):
    model, reference = models()
    check(model, partial(OTHERS[name], model, reference), reference)


def test_mlx_vlms_token_accuracy_is_unchanged_and_logit_free():
    model, inputs = models()[0], batch()
    partly_greedy(inputs["input_ids"], lambda ids: model(ids, **IMAGES).logits)
    _, metrics = check(model, lambda: vlm_sft_loss(model, inputs))
    assert metrics["token_accuracy"] > 0


@pytest.mark.parametrize(
    ("name", "n_matmuls", "rows"),
    [
        ("SFT", 2, ANSWER_ROWS),  # with its accuracy
        ("DPO", 6, ANSWER_ROWS),
        ("ORPO", 4, ANSWER_ROWS),
        ("GRPO", 3, ROWS - BATCH * PROMPT),  # It slices the prompts off, and has no padding.
    ],
)
def test_mlx_vlms_main_losses_project_only_the_rows_that_count(name, n_matmuls, rows):
    model, reference = models()
    check_head_work(model, MAIN[name], n_matmuls=n_matmuls, rows=rows, arguments=(model, reference))


@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.999}, {"top_k": 16000, "min_p": 1e-6}], ids=str
)
def test_mlx_vlms_ppo_loss_is_unchanged_and_logit_free(filters):
    model, reference = models()
    sampling = {"top_p": 1, "top_k": 0} | filters
    check(model, partial(ppo_loss, model, reference, **sampling), reference)


def test_mlx_vlms_grpo_is_logit_free_when_it_calls_the_head_itself():
    model, reference = adapted(qwen3_5_model()), qwen3_5_model()
    args = GRPOTrainConfig(beta=0.1, logit_chunk_size=32)
    check(model, partial(rollout_loss, model, reference, args=args, batch=text()), reference)


def test_mlx_vlms_multi_token_prediction_loss_is_unchanged_and_logit_free():
    model = adapted(qwen3_5_model())
    head = Qwen3_5MTPDraftModel(Qwen3_5MTPConfig(text_config=model.language_model.args))
    mtp.attach_mtp_head(model, head)
    check(model, lambda: vlm_sft_loss(model, text(), mtp_loss_weight=0.5))


def test_mlx_vlms_sft_is_logit_free_with_the_legacy_adapter_on_the_head():
    model, _ = models()
    model.language_model.lm_head = LoRaLayer(model.language_model.lm_head, rank=2, alpha=4)
    check(model, partial(sft_loss, model, None))


def test_mlx_vlms_qat_is_unchanged_and_logit_free():
    """It trains the whole model, and its temporaries are as large as the head."""
    model, inputs = apply_qat(vision_model(), group_size=32), text(8 * BATCH)
    check(model, lambda: vlm_sft_loss(model, inputs), rows=8 * ROWS)
