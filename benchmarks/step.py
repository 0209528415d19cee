"""Whole steps of mlx-lm's trainer on random weights: stock, under `enable()`, and with our loss."""

from functools import partial
from typing import Any
from unittest.mock import patch

from mlx_lm.tuner.trainer import grad_checkpoint

import mlx_xent
from mlx_xent.commands import model_workloads

from .support import harness

# These are the default runs in each `harness.setting`. `rivals` parses their names.
RUNS = {
    "default": [
        "Qwen3-0.6B, dense, 4x2048",
        "Qwen3-0.6B, 4-bit, 2x2048",
        "Qwen3-0.6B, 4-bit, 2x2048, 75% masked",
        "Qwen3-0.6B, 4-bit, 1x128",
    ],
    "Metal's limits": ["Qwen3-0.6B, 4-bit, 4x2048, checkpointed"],
    "Mac-like": [
        "Qwen3-0.6B, dense, 4x512",
        "Qwen3-0.6B, dense, 4x512, 75% masked",
        "Qwen3-0.6B, dense, 4x512, sparse at 1/8",
        "270M, dense, 4x1024, full fine-tune",
        "270M, dense, 4x1024, full fine-tune, 75% masked",
    ],
}


def rivals(run: str, steps: int) -> dict[str, harness.Rival]:
    name, weights, size, *flags = run.split(", ")
    model = model_workloads.random_model(name, {"dense": None, "4-bit": 4}[weights])
    model.set_dtype(harness.head_dtype())
    if "full fine-tune" not in flags:
        model_workloads.add_lora(model)
    options: Any = {"sparse_gradient": 1 / 8 if "sparse at 1/8" in flags else None}
    share = 0.25 if "75% masked" in flags else 1.0
    layer_class = type(model.layers[0])

    def measure(loss_options: Any) -> harness.Figures:
        # `grad_checkpoint` changes the class for good, so this puts its method back afterwards.
        with patch.object(layer_class, "__call__", layer_class.__call__):
            if "checkpointed" in flags:
                grad_checkpoint(model.layers[0])
            figures = model_workloads.measure_training(
                model,
                harness.parse_shape(size),
                share,
                loss_options,
                steps,
                clear_cache_threshold=1 << 50,
            )
        return {"ms": figures["ms"], "peak_gib": figures["peak_bytes"] / 2**30}

    def measure_unedited() -> harness.Figures:
        mlx_xent.enable(**options)
        try:
            return measure(None)
        finally:
            mlx_xent.disable()

    stock = partial(measure, None)
    return {"mlx-lm": stock, "unedited": measure_unedited, "`lm.loss`": partial(measure, options)}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--runs", nargs="+", default=RUNS[harness.setting()])
    parser.add_argument("--steps", type=int, default=5, help="how many to time in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    harness.use_the_settings_default_chunks()
    results = harness.Results(args)
    for run in args.runs:
        results.race(partial(rivals, run, args.steps), run, args.rounds)


if __name__ == "__main__":
    main()
