"""Heads and whole training steps on random weights, for `bench` and the benchmarks."""

import contextlib
import gc
import importlib
import io
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from .. import lm
from ..logits import Logits
from ..losses import cross_entropy

Step = Callable[[], Any]

HEAD_WORK = ("trained", "frozen", "4-bit", "per token", "a quarter count")

_QWEN3 = {
    "model_type": "qwen3",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
_SIZES += "num_key_value_heads head_dim"
MODELS: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "Qwen3-0.6B": (_QWEN3, (151936, 1024, 3072, 28, 16, 8, 128)),
    "Gemma 3 1B": ({"model_type": "gemma3_text"}, (262144, 1152, 6912, 26, 4, 1, 256)),
    "tiny": (_QWEN3, (1024, 64, 64, 1, 2, 1, 32)),
}


def head_steps(
    work: str, shape: tuple[int, ...], compiled: bool = True, dtype: mx.Dtype = mx.bfloat16
) -> tuple[Callable[..., Step], Step]:
    """Forward plus backward: ours, given the options of its `Logits`, and on stored logits."""
    rows, size, classes = shape
    head: Any = nn.Linear(size, classes, bias=False)
    head.weight = (mx.random.normal((classes, size)) * size**-0.5).astype(dtype)
    head = head.to_quantized() if work == "4-bit" else head if work == "trained" else head.freeze()
    hidden = mx.random.normal((rows, size)).astype(dtype)
    targets, factors = mx.random.randint(0, classes, (rows,)), mx.random.normal((rows,))
    max_rows = rows // 4 if work == "a quarter count" else None
    if max_rows:
        targets = mx.where(mx.random.permutation(rows) < max_rows, targets, -100)
    mx.eval(head.parameters(), hidden, targets, factors)

    def ours(hidden: mx.array, **options: Any) -> mx.array:
        logits = Logits(hidden, head, **options)
        if work == "per token":
            return (factors * cross_entropy(logits, targets)).sum()
        return cross_entropy(logits, targets, reduction="mean", max_rows=max_rows)

    def stored(hidden: mx.array) -> mx.array:
        losses = mx.fast.cross_entropy(head(hidden), mx.maximum(targets, 0))
        return (losses * (factors if work == "per token" else (targets >= 0) / rows)).sum()

    def step(loss: Callable[[mx.array], mx.array]) -> Step:
        def function(hidden: mx.array, parameters: Any) -> mx.array:
            head.update(parameters)
            return loss(hidden)

        def gradients(hidden: mx.array, parameters: Any) -> Any:
            result = mx.value_and_grad(function, (0, 1))(hidden, parameters)
            head.update(trained)
            return result

        return partial(mx.compile(gradients) if compiled else gradients, hidden, trained)

    trained = head.trainable_parameters()
    return lambda size=None, **more: step(partial(ours, max_logit_bytes=size, **more)), step(stored)


def model(name: str, bits: int | None = None, layers: int | None = None) -> nn.Module:
    """One of `MODELS` in bfloat16, quantized to `bits`."""
    settings, sizes = MODELS[name]
    settings = settings | dict(zip(_SIZES.split(), sizes, strict=True))
    settings["num_hidden_layers"] = layers or settings["num_hidden_layers"]
    try:
        module = importlib.import_module(f"mlx_lm.models.{settings['model_type']}")
    except ModuleNotFoundError as error:
        raise ValueError(f"a whole step needs mlx-lm, from the `lm` extra: {error}") from error
    result: nn.Module = module.Model(module.ModelArgs.from_dict(settings))
    if "lm_head" in result:  # Gemma ties its head when it loads weights that have none
        result.sanitize({})
    result.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(result, bits=bits)
    mx.eval(result.parameters())
    return result


def with_lora(model: nn.Module) -> nn.Module:
    """As `mlx_lm.lora` does by default: rank 8 on the last 16 layers."""
    from mlx_lm.tuner.utils import linear_to_lora_layers

    layers = min(16, len(model.layers))
    linear_to_lora_layers(model.freeze(), layers, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    return model


def train(
    model: nn.Module, batch: tuple[int, ...], share: float, ours: Any, steps: int, **flags: Any
) -> dict[str, Any]:
    """The median time and the peak of mlx-lm's training step, where `share` of the tokens count.

    `ours` has the options of `lm.loss`, or is None for mlx-lm's own loss.
    """
    from mlx_lm.tuner import trainer

    sequences, length = batch
    tokens = np.random.default_rng(0).integers(model.args.vocab_size, size=(sequences, length + 1))
    data = [(row, length + 1 - int(share * length)) for row in tokens.tolist()]
    seconds: list[float] = []

    def report(info: dict[str, float]) -> None:
        seconds.append(1 / info["iterations_per_second"])
        if len(seconds) == 2:  # the first two trace and compile
            mx.reset_peak_memory()

    choices: Any = {"training_callback": SimpleNamespace(on_train_loss_report=report)}
    if ours is not None:
        choices |= {"loss": partial(lm.loss, **ours), "iterate_batches": lm.iterate_batches}
    gc.collect()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sizes: Any = {"batch_size": sequences, "max_seq_length": length + 1, "iters": steps + 2}
        args = trainer.TrainingArgs(
            **sizes, **flags, steps_per_report=1, adapter_file=f"{folder}/adapters"
        )
        trainer.train(model, optim.Adam(1e-5), data, args=args, **choices)
    ms = 1e3 * statistics.median(seconds[2:])
    return {"ms": round(ms, 3), "peak_bytes": mx.get_peak_memory()}
