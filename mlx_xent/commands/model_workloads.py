"""Builds mlx-lm models on random weights and times their training, for `bench` and benchmarks/."""

import contextlib
import gc
import importlib
import io
import statistics
import tempfile
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from .. import lm

_WARM_UP_STEPS = 2  # The first steps trace and compile.

_QWEN3 = {
    "model_type": "qwen3",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
# A named model has the settings of its config.json.
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {
        **_QWEN3,
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "Gemma 3 1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
    },
    # These are Qwen3's layers at the sizes of Gemma 3 270M, in which the head is half of the work.
    "270M": {
        **_QWEN3,
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
    },
    "tiny": {
        **_QWEN3,
        "vocab_size": 1024,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    },
}


def random_model(name: str, bits: int | None = None, layers: int | None = None) -> nn.Module:
    """Build one of `MODELS` in bfloat16, optionally quantized or with another number of layers."""
    config = dict(MODELS[name])
    if layers:
        config["num_hidden_layers"] = layers
    try:
        architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    except ModuleNotFoundError as error:
        raise ValueError(f"a whole step needs mlx-lm, from the `lm` extra: {error}") from error
    model: nn.Module = architecture.Model(architecture.ModelArgs.from_dict(config))
    if "lm_head" in model:
        model.sanitize({})  # Gemma ties its head to the embedding if the weights have no head.
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, bits=bits)
    mx.eval(model.parameters())
    return model


def add_lora(model: nn.Module) -> None:
    """Freeze `model`, and add the adapters of `mlx_lm.lora`: rank 8, on the last 16 layers."""
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model.freeze()
    layers = min(16, len(model.layers))
    linear_to_lora_layers(model, layers, {"rank": 8, "scale": 20.0, "dropout": 0.0})


def measure_training(
    model: nn.Module,
    batch_shape: tuple[int, ...],
    counted_share: float,
    loss_options: dict[str, Any] | None,
    steps: int,
    **training_args: Any,
) -> dict[str, Any]:
    """Train with mlx-lm's trainer, and return a step's median "ms" and the "peak_bytes".

    Args:
        batch_shape: The sequences, and the tokens of each.
        counted_share: The share of the tokens that count. The others are a masked prompt.
        loss_options: The options of `lm.loss`, or None for mlx-lm's own loss.
        steps: How many steps to time.
        training_args: More fields of mlx-lm's `TrainingArgs`.
    """
    from mlx_lm.tuner import trainer

    sequences, length = batch_shape
    rng = np.random.default_rng(0)
    tokens = rng.integers(model.args.vocab_size, size=(sequences, length + 1))
    prompt_length = length + 1 - int(counted_share * length)
    dataset = [(sequence, prompt_length) for sequence in tokens.tolist()]
    step_seconds: list[float] = []

    def record_step(report: dict[str, float]) -> None:
        step_seconds.append(1 / report["iterations_per_second"])
        if len(step_seconds) == _WARM_UP_STEPS:
            mx.reset_peak_memory()

    keywords: Any = {"training_callback": SimpleNamespace(on_train_loss_report=record_step)}
    if loss_options is not None:
        keywords["loss"] = partial(lm.loss, **loss_options)
        keywords["iterate_batches"] = lm.iterate_batches
    gc.collect()  # Garbage from an earlier run would count towards the peak.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = trainer.TrainingArgs(
            batch_size=sequences,
            max_seq_length=length + 1,
            iters=_WARM_UP_STEPS + steps,
            steps_per_report=1,
            adapter_file=f"{folder}/adapters",
            **training_args,
        )
        trainer.train(model, optim.Adam(1e-5), dataset, args=args, **keywords)
    ms = 1e3 * statistics.median(step_seconds[_WARM_UP_STEPS:])
    return {"ms": round(ms, 3), "peak_bytes": mx.get_peak_memory()}
