"""Other people's programs, unedited, on stock MLX and through `python -m mlx_xent run`.

It needs the packages that ci/trainers.sh installs: use build/venvs/trainers/bin/python.
"""

import os
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import mlx_lm

import mlx_xent
from mlx_xent.commands.machine import version

from .support import harness, openblas, smollm, tiny_models
from .support.trainer_jobs import Job
from .support.trainer_runs import Outcome, compare, launch

PACKAGES = ("mlx", "mlx-lm", "mlx-lm-lora", "mlx-vlm")
MODELS = {"smol": "SmolLM2-135M", "vision": "random Qwen2-VL"}  # by their folders


def jobs(smol: str, vision: str) -> list[Job]:
    return [
        Job("mlx_lm.lora", "sft", smol, steps=16, sequences=2, words=24),
        Job("mlx_lm_lora.train", "sft", smol, steps=16, sequences=2, words=24),
        # It pads to a batch's longest sequence, so a shape seldom comes twice in an epoch.
        Job("mlx_lm_lora.train", "dpo", smol, steps=12, sequences=2, words=16, epochs=2),
        Job("mlx_lm_lora.train", "grpo", smol, steps=3, sequences=4, words=40),
        Job("mlx_vlm.train", "sft", vision, steps=32, sequences=4, words=16),
        Job("mlx_vlm.train", "dpo", vision, steps=32, sequences=4, words=16),
        Job("mlx_lm generate", "generate", smol, steps=32, words=64),
        Job("mlx_vlm.generate", "generate", vision, steps=512, words=64, max_logit_bytes=1 << 20),
    ]


def figures(job: Job, runs: list[Outcome]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "cpu_s": round(statistics.median(run.cpu_s for run in runs), 1),
        "peak_mib": round(runs[0].peak_bytes / 2**20, 1),
    }
    if job.mode == "generate":
        return row | {"tokens_per_s": [run.tokens_per_s() for run in runs]}
    return row | {
        "head_work": runs[0].head_work,
        "losses": [round(loss, 7) for loss in runs[0].curve()],
    }


def measure(job: Job, repeats: int, scratch: str) -> dict[str, Any]:
    runs: dict[str, list[Outcome]] = {"stock": [], "run": []}
    for _ in range(repeats):
        for side, done in runs.items():
            done.append(launch(job, Path(tempfile.mkdtemp(dir=scratch)), side))
        apart = compare(job, runs["stock"][-1], runs["run"][-1])
    row = vars(job) | {"model": MODELS[Path(job.model).name]}
    row |= {name: float(f"{value:.2g}") for name, value in apart.items()}
    return row | {side: figures(job, done) for side, done in runs.items()}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="runs of each side's generation")
    args = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a thread that spins would count as CPU time
    openblas.restart_with_openblas()

    results = harness.Results(args)
    results.data["versions"] = {name: version(name) for name in PACKAGES}
    results.data |= {"back end": mlx_xent.backend(), "openblas": openblas.preloaded()}
    with tempfile.TemporaryDirectory() as scratch:
        # On the CPU, only float32 has a fast matmul.
        mlx_lm.convert(smollm.MODEL, smol := f"{scratch}/smol", dtype="float32")
        vision = tiny_models.save(Path(scratch, "vision"), vision=True)
        for job in jobs(smol, str(vision)):
            if re.search(args.only, f"{job.program} {job.mode}"):
                row = measure(job, args.repeats if job.mode == "generate" else 1, scratch)
                print(row, flush=True)
                results.keep(row)


if __name__ == "__main__":
    main()
