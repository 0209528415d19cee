"""mlx-lm's generation, with and without `enable()`.

The host limits the rate, and its speed drifts by far more than the hooks cost. So a stock and an
enabled process take turns every few tokens, and then do so again with their roles swapped.
"""

import itertools
import multiprocessing
import re
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

import mlx_xent
from mlx_xent.commands import model_workloads

from .support import harness

_TURN = 4  # tokens
_tokens: Iterator[Any]  # of this process's generation


@cache
def _model(name: str, bits: int | None) -> nn.Module:
    mx.random.seed(0)
    return model_workloads.random_model(name, bits).eval()


def _start(name: str, bits: int | None, length: int, is_enabled: bool) -> None:
    from mlx_lm.generate import generate_step

    global _tokens
    model = _model(name, bits)
    mlx_xent.enable() if is_enabled else mlx_xent.disable()
    _tokens = (token for token, _ in generate_step(mx.arange(8), model, max_tokens=length))
    mx.reset_peak_memory()


def _turn() -> tuple[list[int], float, int]:
    """Return the next tokens, their seconds, and the peak so far."""
    start = time.perf_counter()
    tokens = list(itertools.islice(_tokens, _TURN))
    mx.synchronize()  # of the generator's stream, which is still the default
    return tokens, time.perf_counter() - start, mx.get_peak_memory()


def one_round(
    workers: list[Executor], name: str, bits: int | None, length: int
) -> dict[str, harness.Figures]:
    figures = {method: {"ms": 0.0} for method in ("stock", "enabled")}
    for methods in figures, reversed(figures):  # each has each process, and goes first once
        parts = dict(zip(methods, workers, strict=True))
        for method, worker in parts.items():
            worker.submit(_start, name, bits, length, method == "enabled").result()
        for _ in range(0, length, _TURN):
            turns = {method: worker.submit(_turn).result() for method, worker in parts.items()}
            assert turns["stock"][0] == turns["enabled"][0], "the tokens differ"
            for method, (_, seconds, peak) in turns.items():
                figures[method]["ms"] += 1e3 * seconds / len(workers)
                figures[method]["peak_gib"] = peak / 2**30
    return figures


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--model", choices=model_workloads.MODELS, default="Qwen3-0.6B")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    results, context = harness.Results(args), multiprocessing.get_context("spawn")
    for bits, dtype in (None, "bfloat16"), (4, "4-bit"):
        if not re.search(args.only, work := f"{args.tokens} tokens of {args.model}, {dtype}"):
            continue
        with ProcessPoolExecutor(1, context) as a, ProcessPoolExecutor(1, context) as b:
            problem = args.model, bits, args.tokens
            _, *rounds = (one_round([a, b], *problem) for _ in range(1 + args.rounds))  # a warm-up
        results.compare(work, rounds)


if __name__ == "__main__":
    main()
