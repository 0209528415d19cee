"""`python -m mlx_xent dwq` and `perplexity` beside mlx-lm's own, on a real model and local text."""

import contextlib
import gc
import importlib
import io
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx_lm
from mlx_lm import cli
from mlx_lm.quant import dwq as mlx_lm_dwq

import mlx_xent
from mlx_xent import __main__
from mlx_xent.commands.machine import version

from .support import harness, openblas, smollm

PROGRAMS: dict[str, Callable[[], Any]] = {"mlx-lm": cli.main, "mlx_xent": __main__.main}


def with_float32_kl() -> None:
    """Run mlx-lm with its KL in float32 and not bfloat16, as a reference for both programs."""
    kl = mlx_lm_dwq.kl_div_loss
    with patch.object(mlx_lm_dwq, "kl_div_loss", lambda *z: kl(*(x.astype(mx.float32) for x in z))):
        cli.main()


def jobs(wide: tuple[int, ...], dwq: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], str]]:
    """Return each job's batches x sequences x tokens, and its command line without those."""
    distill = "dwq --mlx-path out --learning-rate 1e-5"
    return {
        "perplexity": ((1, *wide), "perplexity"),
        "dwq --targets-only": ((1, *wide), "dwq --target-dir out --targets-only"),
        "dwq": (dwq, distill),
        "dwq --target-dir": (dwq, f"{distill} --target-dir targets"),
    }


def write_data(tokenizer: Any, sequences: int, length: int) -> None:
    texts = (tokenizer.decode(row) for row, _ in smollm.cargo_dataset(tokenizer, sequences, length))
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def measure_command(main: Callable[[], Any], flags: list[str]) -> dict[str, Any]:
    """Return the time and peak of a whole command, and the figures that it prints or saves."""
    gc.collect()  # the last run's models
    mx.reset_peak_memory()
    start, printed = time.perf_counter(), io.StringIO()
    with patch.object(sys, "argv", ["", *flags]), contextlib.redirect_stdout(printed):
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
    if status:
        sys.exit(status)
    row: dict[str, Any] = {
        "seconds": round(time.perf_counter() - start, 1),
        "peak_gib": round(mx.get_peak_memory() / 2**30, 3),
        "figures": re.findall(r"(?:Perplexity: |, loss=)(.*)", printed.getvalue()),
    }
    if "--targets-only" in flags:
        targets: Any = mx.load(str(next(Path("out/train").iterdir())))
        row["figures"] = [f"{targets['logits'].mean(-1).mean():.4f}"]
    elif "dwq" in flags:
        row["text"] = mlx_lm.generate(*mlx_lm.load("out")[:2], smollm.PROMPT, max_tokens=3)
    return row


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument(
        "--wide",
        type=harness.parse_shape,
        default="8x256",
        help="sequences x tokens without a student",
    )
    parser.add_argument(
        "--dwq",
        type=harness.parse_shape,
        default="1x1x16",
        help="steps x sequences x tokens with one",
    )
    parser.add_argument("--float32", action="store_true", help="also train on a float32 KL")
    parser.add_argument("--jobs", default="", help="a regular expression for the jobs to run")
    args = parser.parse_args()
    openblas.restart_with_openblas()
    mx.disable_compile()  # or the first program to run would compile for both

    results = harness.Results(args)
    results.out = args.out and args.out.resolve()  # each run has a folder of its own
    data = results.data
    data["versions"] = {name: version(name) for name in ("mlx", "mlx-lm")}
    data |= {"model": smollm.MODEL, "back end": mlx_xent.backend()}
    data["openblas"] = openblas.preloaded()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": f"{scratch}/cache"}
        importlib.import_module("datasets")  # so that the first program does not pay for it

        # On the CPU, only float32 has a fast matmul.
        mlx_lm.convert(smollm.MODEL, teacher := f"{scratch}/teacher", dtype="float32")
        tokenizer = mlx_lm.utils.load_tokenizer(teacher)
        for job, (shape, command) in jobs(args.wide, args.dwq).items():
            batches, sequences, length = shape
            limit = "--sequence-length" if job == "perplexity" else "--max-seq-length"
            flags = [*command.split(), "--model", teacher, "--data-path", "data"]
            flags += f"--num-samples {batches * sequences} --batch-size {sequences}".split()
            has_reference = args.float32 and "--mlx-path" in flags
            programs = PROGRAMS | ({"float32 KL": with_float32_kl} if has_reference else {})
            for method, program in programs.items():
                if re.search(args.only, method) and re.search(args.jobs, job):
                    os.chdir(tempfile.mkdtemp(dir=scratch))
                    write_data(tokenizer, (batches + 1) * sequences, length + 1)  # one to validate
                    row = {"job": job, "shape": shape, "method": method}
                    row |= measure_command(program, [*flags, limit, str(length + 1)])
                    print(row, flush=True)
                    results.keep(row)


if __name__ == "__main__":
    main()
