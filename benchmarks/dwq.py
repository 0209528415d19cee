"""A step of mlx-lm's DWQ loop on random weights, with its own loss and with ours."""

import contextlib
import copy
import gc
import io
import statistics
import time
from functools import partial
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx_lm.quant import dwq as mlx_lm_dwq

import mlx_xent
from mlx_xent.commands import dwq, model_workloads
from mlx_xent.commands.machine import version

from .support import harness

WARM_UP = 2  # steps


def measure(
    student: nn.Module, teacher: Any, tokens: np.ndarray, steps: int, logit_free: bool
) -> harness.Figures:
    """Time DWQ steps on one batch. `teacher` is a model, or its top logits and their classes."""
    starts, peaks, losses = list[float](), list[int](), list[float]()

    def target_fn(batch: mx.array, index: int, split: str) -> Any:
        if starts or split == "train":  # the last step ends where the validation starts
            mx.synchronize()
            starts.append(time.perf_counter())
            peaks.append(mx.get_peak_memory())
            mx.reset_peak_memory()
        return teacher if isinstance(teacher, tuple) else teacher(batch)

    def all_sum(x: mx.array, **_: Any) -> mx.array:
        """The loop prints three digits, but passes each loss and count through here."""
        losses.append(float(x))
        return x

    batch = [(row, 0) for row in tokens.tolist()]
    data, (sequences, length) = batch * (WARM_UP + steps), tokens.shape
    gc.collect()
    mx.clear_cache()
    route: Any = contextlib.nullcontext()
    if logit_free:
        route = patch.multiple(mlx_lm_dwq, **dwq.replacements(mlx_lm_dwq))
    with (
        route,
        patch.object(mx.distributed, "all_sum", all_sum),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        optimizer = optim.Adam(1e-6, bias_correction=True)
        model = copy.deepcopy(student)
        mlx_lm_dwq.dwq_quantize(model, target_fn, optimizer, data, batch, sequences, length, seed=0)
    return {
        "ms": 1e3 * statistics.median(np.diff(starts)[WARM_UP:]),
        "peak_gib": max(peaks[WARM_UP + 1 :]) / 2**30,
        "first_loss": losses[0],
        "last_loss": losses[-2],
    }


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--model", choices=model_workloads.MODELS, default="Qwen3-0.6B")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument(
        "--batch", type=harness.parse_shape, default="4x1024", help="sequences x tokens"
    )
    parser.add_argument("--steps", type=int, default=5, help="how many to time")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    results = harness.Results(args)
    results.data["versions"] = {name: version(name) for name in ("mlx", "mlx-lm")}
    results.data |= {"model": args.model, "back end": mlx_xent.backend()}

    def model(bits: int | None = None) -> nn.Module:
        mx.random.seed(0)  # the student is the teacher, quantized
        return model_workloads.random_model(args.model, bits, args.layers).eval()

    student, teacher = model(bits=4), model()
    sequences, length = args.batch
    tokens = np.random.default_rng(0).integers(0, student.args.vocab_size, (sequences, length + 1))

    def compare(targets: str, teacher: Any) -> None:
        run = partial(measure, student, teacher, tokens, args.steps)
        rivals: Any = {"mlx-lm": partial(run, False), "mlx_xent": partial(run, True)}
        results.race(lambda: rivals, f"DWQ, {sequences}x{length}, {targets}", args.rounds)

    compare("live teacher", teacher)
    values, classes = mlx_xent.top_k(
        mlx_xent.lm.logits(teacher, mx.array(tokens[:, :-1])), dwq.TOP_K
    )
    mx.eval(stored := (values.astype(mx.bfloat16), classes.view(mx.uint32)))
    del teacher, values
    compare("stored targets", stored)


if __name__ == "__main__":
    main()
