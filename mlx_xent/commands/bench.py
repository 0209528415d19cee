"""Time forward plus backward, and measure peak memory, beside MLX's own loss."""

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
from . import machine, workloads
from .measure import median_ms, peak_bytes

SECONDS = 0.5  # per figure
LOSSES: dict[str, Callable[..., mx.array]] = {
    "mlx_xent": cross_entropy,
    "mlx": nn.losses.cross_entropy,
}
# For a quantized head, the rows from which on it is dequantized.
_WAYS = {"dequantized first": 0, "quantized matmul": math.inf}


class Size(NamedTuple):
    head: tuple[int, int, int]  # rows, hidden size, classes
    model: str
    batch: tuple[int, int]


# The first fits a Mac with 16 GB. MLX's matmuls on the CPU are slow.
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
    default_rows = 2048 if mx.default_device() == mx.gpu else 256
    rows = arguments.integer("--rows", default_rows if args.rows is None else args.rows, 1)
    classes = arguments.integer("--classes", args.classes, 1)
    description = machine.describe()
    logits = mx.random.normal((rows, classes)).astype(getattr(mx, args.dtype))
    targets = mx.random.randint(0, classes, (rows,))
    mx.eval(logits, targets)

    results: list[dict[str, Any]] = []
    for smoothing in 0.0, 0.1:
        for name, function in LOSSES.items():
            loss = partial(function, targets=targets, label_smoothing=smoothing, reduction="mean")
            figures = _measure(partial(mx.value_and_grad(loss), logits))
            results.append({"loss": name, "label_smoothing": smoothing} | figures)
    del logits
    size = SIZES["gpu" if mx.default_device() == mx.gpu else "cpu"]
    more = {"heads": _heads(size)} if args.head else {}
    more |= {"steps": _steps(size)} if args.step else {}

    if args.json:
        problem = {"rows": rows, "classes": classes, "dtype": args.dtype}
        print(json.dumps({"machine": description, **problem, "results": results, **more}, indent=2))
        return 0
    machine.print_description(description)
    print(f"Forward plus backward of the mean, {rows} x {classes}, {args.dtype}")
    print(f"{'loss':10}{'smoothing':>10}{'ms':>10}{'peak MiB':>10}")
    for r in results:
        print(
            f"{r['loss']:10}{r['label_smoothing']:10}{r['ms']:10.2f}{r['peak_bytes'] / 2**20:10.1f}"
        )
    titles = {
        "heads": "A head of {} x {} x {}, bfloat16, compiled".format(*size.head),
        "steps": "LoRA steps of {} x {} tokens, on the shape of ".format(*size.batch) + size.model,
    }
    for name, table in more.items():
        print(f"\n{titles[name]}\n{'':34}{'loss':10}{'ms':>10}{'peak MiB':>10}")
        for r in table:
            print(f"{r['work']:34}{r['loss']:10}{r['ms']:10.2f}{r['peak_bytes'] / 2**20:10.1f}")
    return 0


def _measure(step: Callable[[], Any]) -> dict[str, Any]:
    ms = median_ms(lambda: mx.eval(step()), SECONDS)
    return {"ms": round(ms, 3), "peak_bytes": peak_bytes(step)}


def _heads(size: Size) -> list[dict[str, Any]]:
    rows, _, classes = size.head
    results = []
    for work in workloads.HEAD_WORK:
        ours, stored = workloads.head_steps(work, size.head)
        steps = [(work, "mlx_xent", ours()), (work, "mlx", stored)]
        if work in ("trained", "4-bit"):
            steps += [(f"{work}, 64 chunks", "mlx_xent", ours(rows * classes * 2 // 64))]
        for name, loss, step in steps:
            results.append({"work": name, "loss": loss} | _measure(step))
        for way, least in _WAYS.items() if work == "4-bit" else ():
            with patch.dict(DENSE_ROWS, {platform(): least}):
                results.append({"work": f"{work}, {way}", "loss": "mlx_xent"} | _measure(ours()))
        del ours, stored, steps, step  # or they would count towards the next peak
    return results


def _steps(size: Size) -> list[dict[str, Any]]:
    results = []
    for bits in None, 4:
        model = workloads.with_lora(workloads.model(size.model, bits))
        for share, counted in (1.0, "all"), (0.25, "a quarter"):
            for loss, ours in ("mlx_xent", dict[str, Any]()), ("mlx", None):
                figures = workloads.train(model, size.batch, share, ours, steps=5)
                work = f"{'4-bit' if bits else 'bfloat16'}, {counted} count"
                results.append({"work": work, "loss": loss} | figures)
    return results
