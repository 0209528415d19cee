"""Whole LoRA steps through mlx-lm's trainer, with its loss and with ours, on random weights."""

import itertools
from functools import partial
from typing import Any

from mlx_xent.commands import workloads

from . import harness

RUNS = [
    "Qwen3-0.6B:bfloat16:4x2048",
    "Qwen3-0.6B:4-bit:2x2048",
    "Gemma 3 1B:bfloat16:2x2048",
    "Gemma 3 1B:4-bit:2x2048",
]
BITS = {"bfloat16": None, "4-bit": 4}
# By default mlx-lm frees MLX's cache after each step, so a step pays for what it allocates.
CACHES = {"cleared": 0, "kept": 1 << 50}


def measure(train: Any) -> harness.Figures:
    figures = train()
    return {"ms": figures["ms"], "peak_gib": figures["peak_bytes"] / 2**30}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", nargs="+", default=RUNS, help="model:weights:sequences x tokens")
    parser.add_argument("--steps", type=int, default=11)
    args = parser.parse_args()
    results = harness.Results(args)
    for name, weights, size in (run.split(":") for run in args.runs):
        model = workloads.with_lora(workloads.model(name, BITS[weights]))
        labels = {"model": name, "weights": weights, "shape": harness.shape(size)}
        for cache, share, method in itertools.product(CACHES, (1.0, 0.25), ("mlx-lm", "mlx_xent")):
            given = model, harness.shape(size), share, method == "mlx_xent", args.steps
            train = partial(workloads.train, *given, clear_cache_threshold=CACHES[cache])
            results.add(measure, train, method, **labels, cache=cache, share=share)


if __name__ == "__main__":
    main()
