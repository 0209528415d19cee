"""The Python time that it takes to build a graph, without evaluating it."""

import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.trainer import default_loss

from mlx_xent import backend, cross_entropy, lm

from .support import harness

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 32, "vocab_size": 100}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
SCALES = ["logits_scaling", "attention_multiplier", "embedding_multiplier", "residual_multiplier"]
FLAGS = {"attention_bias": False, "mlp_bias": False, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
SETTINGS = SIZES | FLAGS | dict.fromkeys(SCALES, 2.0) | {"head_dim": 16}
MODELS = {"llama": "Llama", "granite": "Granite (a scale)", "gemma2": "Gemma 2 (a cap)"}


def measure(*builds: Callable[[], Any]) -> list[harness.Figures]:
    """Time the builds in turns. Return each one's first and median time, and ratio to builds[0]."""
    times: list[list[float]] = [[] for _ in builds]
    for _ in range(200):
        for build, ms in zip(builds, times, strict=True):
            start = time.perf_counter()
            build()
            ms.append(1e3 * (time.perf_counter() - start))
    ratios = [statistics.median(a / b for a, b in zip(ms, times[0], strict=True)) for ms in times]
    return [
        {"first_ms": ms[0], "ms": statistics.median(ms[1:]), "ratio": ratio}
        for ms, ratio in zip(times, ratios, strict=True)
    ]


def random_model(name: str) -> nn.Module:
    module = importlib.import_module(f"mlx_lm.models.{name}")
    result: nn.Module = module.Model(module.ModelArgs.from_dict(SETTINGS | {"model_type": name}))
    mx.eval(result.parameters())
    return result


def main() -> None:
    results = harness.Results(harness.make_parser(__doc__).parse_args())
    batch = mx.ones((2, 33), mx.int32), mx.array([[0, 33]] * 2)
    backend()
    losses = {"mlx-lm": default_loss, "mlx_xent": lm.loss}
    for name, work in MODELS.items():
        for _ in range(2):  # the first model warms up Python and MLX
            model = random_model(name)
            steps = [nn.value_and_grad(model, loss) for loss in losses.values()]
            measured = measure(*(partial(step, model, *batch) for step in steps))
        for method, figures in zip(losses, measured, strict=True):
            results.add(dict, figures, method, work=work)

    logits, targets = mx.ones((8, 100)), mx.zeros(8, mx.int32)
    options: Any = {"weights": mx.ones(8), "class_weights": mx.ones(100), "label_smoothing": 0.1}
    for work, keywords in ("plain", {}), ("with options", options | {"z_loss": 1e-4}):
        mean = partial(cross_entropy, targets=targets, reduction="mean", **keywords)
        step = partial(mx.value_and_grad(mean), logits)
        results.add(dict, measure(step)[0], "mlx_xent", work=f"`cross_entropy`, {work}")


if __name__ == "__main__":
    main()
