"""The `bench` command: it measures the time and memory of our losses beside the stock ones.

It always measures the loss of stored logits. `--head` adds a head with its loss, and `--step` adds
whole training steps.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.pacing import platform
from ..heads.weight import DENSE_ROWS
from ..losses import cross_entropy
from . import head_workloads, machine, model_workloads
from .measure import median_ms, peak_bytes

HELP = "Time forward plus backward, and measure peak memory, beside MLX's own loss."

SECONDS = 0.5  # Each figure is timed for at least this long.
LOSSES: dict[str, Callable[..., mx.array]] = {
    "mlx_xent": cross_entropy,
    "mlx": nn.losses.cross_entropy,
}
# A quantized head is dequantized from `DENSE_ROWS` rows on. Each of these values forces one way.
_FORCED_DENSE_ROWS = {"dequantized first": 0, "quantized matmul": math.inf}

# A result is one line of a table: its labels, its "ms" and its "peak_bytes".
Result = dict[str, Any]


class Size(NamedTuple):
    """The size of the problems of `--head` and `--step`."""

    head: tuple[int, int, int]  # rows, hidden size, classes
    model: str  # one of `model_workloads.MODELS`
    batch: tuple[int, int]  # sequences, tokens


# The GPU's size fits a Mac with 16 GB. The CPU's is small because MLX's matmuls are slow there.
SIZES = {
    "gpu": Size((4096, 2048, 128256), "Qwen3-0.6B", (2, 512)),
    "cpu": Size((128, 64, 1024), "tiny", (2, 32)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, help="default: 2048 on a GPU, 256 on the CPU")
    parser.add_argument("--classes", type=int, default=49152)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--head", action="store_true", help="also a head, beside stored logits")
    parser.add_argument("--step", action="store_true", help="also LoRA steps, beside mlx-lm's")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    default_rows = 2048 if machine.on_gpu() else 256
    rows = default_rows if args.rows is None else arguments.integer("--rows", args.rows, 1)
    classes = arguments.integer("--classes", args.classes, 1)
    size = SIZES["gpu" if machine.on_gpu() else "cpu"]

    report: dict[str, Any] = {
        "machine": machine.describe(),
        "rows": rows,
        "classes": classes,
        "dtype": args.dtype,
        "results": _measure_losses(rows, classes, getattr(mx, args.dtype)),
    }
    if args.head:
        report["heads"] = []
        for workload in head_workloads.WORKLOADS:
            report["heads"] += _measure_head(workload, size.head)
    if args.step:
        report["steps"] = _measure_lora_steps(size)

    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report, size)
    return 0


def _measure(step: Callable[[], Any]) -> dict[str, Any]:
    ms = median_ms(lambda: mx.eval(step()), SECONDS)
    return {"ms": round(ms, 3), "peak_bytes": peak_bytes(step)}


def _measure_losses(rows: int, classes: int, dtype: mx.Dtype) -> list[Result]:
    logits = mx.random.normal((rows, classes)).astype(dtype)
    targets = mx.random.randint(0, classes, (rows,))
    mx.eval(logits, targets)

    results = []
    for smoothing in 0.0, 0.1:
        for name, function in LOSSES.items():
            loss = partial(function, targets=targets, label_smoothing=smoothing, reduction="mean")
            step = partial(mx.value_and_grad(loss), logits)
            results.append({"loss": name, "label_smoothing": smoothing} | _measure(step))
    return results


def _measure_head(workload: str, shape: tuple[int, int, int]) -> list[Result]:
    """Measure one workload. Its arrays are freed on return, so the next peak leaves them out."""
    make_logit_free_step, stored_step = head_workloads.head_steps(workload, shape)
    results = []

    def record(label: str, loss: str, step: head_workloads.Step) -> None:
        results.append({"work": label, "loss": loss} | _measure(step))

    record(workload, "mlx_xent", make_logit_free_step())
    record(workload, "mlx", stored_step)
    if workload in ("trained", "4-bit"):
        rows, _, classes = shape
        logit_bytes = rows * classes * mx.bfloat16.size
        record(f"{workload}, 64 chunks", "mlx_xent", make_logit_free_step(logit_bytes // 64))
    if workload == "4-bit":
        for way, dense_rows in _FORCED_DENSE_ROWS.items():
            with patch.dict(DENSE_ROWS, {platform(): dense_rows}):
                record(f"{workload}, {way}", "mlx_xent", make_logit_free_step())
    return results


def _measure_lora_steps(size: Size) -> list[Result]:
    loss_options: dict[str, dict[str, Any] | None] = {"mlx_xent": {}, "mlx": None}
    results = []
    for weights, bits in ("bfloat16", None), ("4-bit", 4):
        model = model_workloads.random_model(size.model, bits)
        model_workloads.add_lora(model)
        for counted, share in ("all", 1.0), ("a quarter", 0.25):
            label = f"{weights}, {counted} count"
            for loss, options in loss_options.items():
                figures = model_workloads.measure_training(
                    model, size.batch, share, options, steps=5
                )
                results.append({"work": label, "loss": loss} | figures)
    return results


def _print_report(report: dict[str, Any], size: Size) -> None:
    machine.print_description(report["machine"])
    problem = f"{report['rows']} x {report['classes']}, {report['dtype']}"
    print(f"Forward plus backward of the mean, {problem}")
    print(f"{'loss':10}{'smoothing':>10}{'ms':>10}{'peak MiB':>10}")
    for result in report["results"]:
        print(f"{result['loss']:10}{result['label_smoothing']:10}{_format_figures(result)}")

    if "heads" in report:
        rows, hidden_size, classes = size.head
        title = f"A head of {rows} x {hidden_size} x {classes}, bfloat16, compiled"
        _print_table(title, report["heads"])
    if "steps" in report:
        sequences, length = size.batch
        title = f"LoRA steps of {sequences} x {length} tokens, on the shape of {size.model}"
        _print_table(title, report["steps"])


def _print_table(title: str, results: list[Result]) -> None:
    print(f"\n{title}")
    print(f"{'':34}{'loss':10}{'ms':>10}{'peak MiB':>10}")
    for result in results:
        print(f"{result['work']:34}{result['loss']:10}{_format_figures(result)}")


def _format_figures(result: Result) -> str:
    return f"{result['ms']:10.2f}{result['peak_bytes'] / 2**20:10.1f}"
