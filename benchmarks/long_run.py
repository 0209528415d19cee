"""A long run of `mlx_lm.lora --mask-prompt` on ragged data, and what its traces cost.

It needs a Linux CPU, and the packages that ci/trainers.sh installs.
"""

import itertools
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_xent.commands.machine import version

from .support import harness, openblas, tiny_models
from .support.trainer_jobs import Job
from .support.trainer_runs import Outcome, compare, launch

# The head has 29% of the weights that a token is multiplied by. Qwen2.5-0.5B's has 28%.
SIZES = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 4096}
ROUTES = "stock", "run", "lora"
WARM_UP_STEPS = 8  # They build the kernels that later processes find on disk.


def tracing(outcome: Outcome) -> dict[str, float]:
    """Return the traces' number, and their cost after the first step.

    Their time is what the steps that trace take in the main thread, beyond the median of the rest.
    """
    hosts = [report["host"] for report in outcome.reports()]
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for before, after in itertools.pairwise(hosts):
        has_traced = after["n_updates"] > before["n_updates"]
        seconds[has_traced].append(after["thread_s"] - before["thread_s"])
    usual = statistics.median(seconds[False])
    return {
        "traces": hosts[-1]["n_updates"],
        "tracing_steps": 1 + len(seconds[True]),
        "tracing_s": sum(each - usual for each in seconds[True]),
        "usual_host_ms": 1e3 * usual,
        "heap_growth_mib": (hosts[-1]["heap_bytes"] - hosts[0]["heap_bytes"]) / 2**20,
    }


def figures(job: Job, run: Outcome, stock: Outcome) -> dict[str, float]:
    all_rows = stock.head_work / (2 * SIZES["hidden_size"] * SIZES["vocab_size"])
    costs = {
        "cpu_s": run.cpu_s,
        "peak_mib": run.peak_bytes / 2**20,
        "head_work": run.head_work / stock.head_work,
        "rows_that_count": stock.reports()[-1]["trained_tokens"] / all_rows,
    }
    return costs | tracing(run) | compare(job, stock, run)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each route, in turns")
    args = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a thread that spins would count as CPU time
    openblas.restart_with_openblas()

    results = harness.Results(args)
    results.data["versions"] = {name: version(name) for name in ("mlx", "mlx-lm")}
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_models.save(Path(scratch, "model"), vision=False, **SIZES)
        job = Job("mlx_lm.lora", "sft", str(model), args.steps, sequences=2, words=14, spread=0.9)
        job = replace(job, adapted_layers=SIZES["num_hidden_layers"], flags="--max-seq-length 1024")

        def take_turns(job: Job) -> dict[str, Outcome]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            return {route: launch(job, folder / route, route) for route in ROUTES}

        take_turns(replace(job, steps=WARM_UP_STEPS))
        rounds = [take_turns(job) for _ in range(args.rounds)]
        for name in ROUTES:
            runs = [figures(job, each[name], each["stock"]) for each in rounds]
            medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            row: dict[str, Any] = {"route": name, "steps": args.steps}
            row |= {key: float(f"{value:.4g}") for key, value in medians.items()}
            row["cpu_s"] = [round(run["cpu_s"], 1) for run in runs]
            print(row, flush=True)
            results.keep(row)


if __name__ == "__main__":
    main()
