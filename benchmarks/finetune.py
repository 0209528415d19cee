"""LoRA fine-tuning through mlx-lm's trainer, with its own loss and with mlx_xent.lm.loss."""

import argparse
import gc
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import numpy as np
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.trainer import TrainingArgs, default_loss, train
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters

import mlx_xent
from mlx_xent import lm
from mlx_xent.commands.machine import version

from .support import harness, openblas, smollm

LOSSES = {"mlx-lm": default_loss, "mlx_xent": lm.loss}
RUNS = ["float32:40x2x32", "4-bit:3x1x32", "float32:4x8x128", "float32:4x8x128:masked"]


def float64_loss(model: nn.Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    """Compute the reference for both losses. MLX has float64 only on the CPU."""
    z = model(batch[:, :-1]).astype(mx.float64)
    z = z - mx.stop_gradient(z.max(axis=-1, keepdims=True))
    losses = mx.log(mx.exp(z).sum(axis=-1)) - mx.take_along_axis(z, batch[:, 1:, None], -1)[..., 0]
    position = mx.arange(1, batch.shape[1])
    counts = mx.logical_and(lengths[:, :1] <= position, position <= lengths[:, 1:])
    return ((losses * counts).sum() / counts.sum()).astype(mx.float32), counts.sum()


class Reports(TrainingCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_train_loss_report(self, train_info: dict[str, float]) -> None:
        self.steps.append(train_info)


def finetune(weights: str, size: tuple[int, ...], loss: Any, adapters: Path) -> dict[str, Any]:
    steps, batch_size, length, offset = size
    model, tokenizer = smollm.load(weights)
    mx.random.seed(0)
    np.random.seed(0)
    model.freeze()
    linear_to_lora_layers(model, smollm.LORA["num_layers"], smollm.LORA["lora_parameters"])
    (adapters / "adapter_config.json").write_text(json.dumps(smollm.LORA))
    args = TrainingArgs(
        batch_size=batch_size,
        iters=steps,
        steps_per_report=1,
        adapter_file=str(adapters / "adapters.safetensors"),
    )
    data = smollm.cargo_dataset(tokenizer, steps * batch_size, length, offset)
    reports = Reports()
    gc.collect()  # the last run's model
    mx.reset_peak_memory()
    choices: Any = {"iterate_batches": lm.iterate_batches} if loss is lm.loss else {}
    train(model, optim.Adam(3e-4), data, args=args, loss=loss, training_callback=reports, **choices)
    seconds = [1 / step["iterations_per_second"] for step in reports.steps]
    return {
        "step_s": round(statistics.median(seconds[1:] or seconds), 2),  # the first one compiles
        "peak_gib": round(mx.get_peak_memory() / 2**30, 3),
        "losses": [round(step["train_loss"], 6) for step in reports.steps],
    }


def completions(weights: str, adapters: Path) -> dict[str, str]:
    """Return what a fresh model writes, before and after it loads the adapters."""
    model, tokenizer = smollm.load(weights)
    before = mlx_lm.generate(model, tokenizer, smollm.PROMPT, max_tokens=5)
    load_adapters(model, str(adapters))
    return {
        "before": before,
        "after": mlx_lm.generate(model, tokenizer, smollm.PROMPT, max_tokens=5),
    }


def parse_run(text: str) -> tuple[str, tuple[int, ...]]:
    """Return the weights, and the numbers of steps, sequences, tokens and masked tokens."""
    weights, size, *masked = text.split(":")
    steps, sequences, length = harness.parse_shape(size)
    if weights not in ("float32", "4-bit") or masked not in ([], ["masked"]):
        raise ValueError(text)
    return weights, (steps, sequences, length, length * 3 // 4 if masked else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    parser.add_argument(
        "--runs",
        nargs="+",
        type=parse_run,
        default=[parse_run(text) for text in RUNS],
        help="each as float32 or 4-bit, a colon, and steps x sequences x tokens. With :masked "
        "after it, three quarters of the tokens are a prompt, masked as --mask-prompt does",
    )
    parser.add_argument("--float64", action="store_true", help="also train on a float64 loss")
    parser.set_defaults(only="")
    args = parser.parse_args()
    openblas.restart_with_openblas()

    results = harness.Results(args)
    data = results.data
    data["versions"] = {name: version(name) for name in ("mlx", "mlx-lm")}
    data |= {
        "model": smollm.MODEL,
        "back end": mlx_xent.backend(),
        "openblas": openblas.preloaded(),
    }
    losses = LOSSES | ({"float64": float64_loss} if args.float64 else {})
    for weights, size in args.runs:
        for method, loss in losses.items():
            row: dict[str, Any] = {
                "weights": weights,
                "size": "x".join(map(str, size[:3])),
                "method": method,
            }
            row["prompt"] = size[3]
            with tempfile.TemporaryDirectory() as adapters:
                row |= finetune(weights, size, loss, Path(adapters))
                row |= completions(weights, Path(adapters))
            print(row, flush=True)
            results.keep(row)


if __name__ == "__main__":
    main()
