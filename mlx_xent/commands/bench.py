"""Time forward plus backward, and measure peak memory, beside MLX's own loss."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..losses import cross_entropy
from . import machine
from .measure import median_ms, peak_bytes

SECONDS = 0.5  # per figure
LOSSES: dict[str, Callable[..., mx.array]] = {
    "mlx_xent": cross_entropy,
    "mlx": nn.losses.cross_entropy,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, help="default: 2048 on a GPU, 256 on the CPU")
    parser.add_argument("--classes", type=int, default=49152)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="bfloat16")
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
            step = partial(mx.value_and_grad(loss), logits)
            ms = median_ms(lambda step=step: mx.eval(step()), SECONDS)  # type: ignore[misc]
            figures = {"ms": round(ms, 3), "peak_bytes": peak_bytes(step)}
            results.append({"loss": name, "label_smoothing": smoothing} | figures)

    if args.json:
        problem = {"rows": rows, "classes": classes, "dtype": args.dtype}
        print(json.dumps({"machine": description, **problem, "results": results}, indent=2))
        return 0
    machine.print_description(description)
    print(f"Forward plus backward of the mean, {rows} x {classes}, {args.dtype}")
    print(f"{'loss':10}{'smoothing':>10}{'ms':>10}{'peak MiB':>10}")
    for r in results:
        print(
            f"{r['loss']:10}{r['label_smoothing']:10}{r['ms']:10.2f}{r['peak_bytes'] / 2**20:10.1f}"
        )
    return 0
