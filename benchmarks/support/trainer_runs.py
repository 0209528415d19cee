"""Runs a program on stock MLX and through `run`, and checks that the two agree."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import mlx_vlm
import numpy as np
from mlx.utils import tree_flatten

from .trainer_jobs import Job

# Python loads the modules of this folder into each program, by way of PYTHONPATH.
OUTSIDE = Path(__file__).resolve().parent / "outside"
CAN_COUNT_WORK = sys.platform == "linux" and mx.default_device() == mx.cpu
# On the CPU, MLX's own float32 cross-entropy is off by 1e-4 for a token of SmolLM2. After three
# steps of Adam, that puts its adapters 0.6% from those of a float64 loss.
LOSS_TOLERANCE = 1e-3
ADAPTER_TOLERANCE = 1e-2


@dataclass
class Outcome:
    folder: Path
    stdout: str
    stderr: str
    cpu_s: float
    peak_bytes: int
    head_work: int  # the multiplications in the heads' matmuls, or 0 where they cannot be counted

    def reports(self) -> list[dict[str, Any]]:
        lines = (self.folder / "reports.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def curve(self, name: str = "loss") -> list[float]:
        return [report[f"train_{name}"] for report in self.reports()]

    def text(self) -> str:
        return self.stdout.split("==========")[1]

    def tokens_per_s(self) -> float:
        (rate,) = re.findall(r"Generation: \d+ tokens, ([\d.]+) tokens-per-sec", self.stdout)
        return float(rate)


def launch(job: Job, folder: Path, route: str) -> Outcome:
    """Run the job in a process and a new folder of its own.

    `route` is "stock", or the command of mlx_xent to go through: "run" or "lora".
    """
    job.write_inputs(folder)
    command = [sys.executable]
    if route != "stock":
        command += ["-m", "mlx_xent", route]
        command += ["--max-logit-bytes", str(job.max_logit_bytes)] if job.max_logit_bytes else []
    command += job.arguments()[2:] if route == "lora" else job.arguments()
    environment = os.environ | {"MEASURE_WITH_VOCABULARY": str(job.vocabulary_size)}
    _prepend(environment, "PYTHONPATH", OUTSIDE)
    if CAN_COUNT_WORK:
        # LD_PRELOAD cannot hold a path with a space, so it gets the name alone.
        library = folder / "libhead_work.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", OUTSIDE / "head_work.c", "-o", library], check=True
        )
        _prepend(environment, "LD_PRELOAD", library.name)
        _prepend(environment, "LD_LIBRARY_PATH", folder)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    cost = json.loads((folder / "cost.json").read_text())
    return Outcome(folder, done.stdout, done.stderr, **cost)


def _prepend(environment: dict[str, str], name: str, path: Path | str) -> None:
    environment[name] = os.pathsep.join(str(x) for x in [path, environment.get(name)] if x)


def compare(job: Job, stock: Outcome, ours: Outcome) -> dict[str, float]:
    """Return how far apart the two runs are, or raise if it is more than rounding."""
    if job.mode == "generate":
        np.testing.assert_equal(ours.text(), stock.text())
        if f"Generation: {job.steps} tokens" not in stock.stdout:
            raise AssertionError("the generation ended early")
        return {}
    np.testing.assert_equal(len(stock.curve()), job.steps)
    np.testing.assert_allclose(ours.curve(), stock.curve(), rtol=0, atol=LOSS_TOLERANCE)
    if job.mode == "grpo":  # whose loss is near 0, whatever it samples and learns
        np.testing.assert_equal(ours.curve("checksum_mean"), stock.curve("checksum_mean"))
        np.testing.assert_allclose(ours.curve("kl"), stock.curve("kl"), rtol=1e-2, atol=1e-9)
    want, got = learned_weights(job, stock), learned_weights(job, ours)
    apart = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    if not apart < ADAPTER_TOLERANCE:  # or NaN, if nothing was learned
        raise AssertionError(f"the adapters are {apart:.2g} apart")
    steps = np.abs(np.subtract(ours.curve(), stock.curve()))
    return {"losses_apart": float(steps.max()), "adapters_apart": apart}


def learned_weights(job: Job, outcome: Outcome) -> np.ndarray:
    """Return the half of each adapter that began as zeros, as the stock tool loads it."""
    load = mlx_vlm.load if job.has_images else mlx_lm.load
    model = load(job.model, adapter_path=str(outcome.folder / "adapters"), lazy=True)[0]
    weights = dict(tree_flatten(model.parameters()))
    halves = [weights[name].flatten() for name in sorted(weights) if name.endswith("lora_b")]
    return np.array(mx.concatenate(halves))
