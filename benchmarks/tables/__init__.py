"""Turns benchmarks/results into the docs' tables. `python -m benchmarks.tables` rewrites them.

A page marks a table's place with the lines `<!-- table NAME -->` and `<!-- end -->`, where NAME is
a key of `TABLES`, or "headline" for the README's. The modules of this package lay the tables
out.
"""

import re
from collections.abc import Callable

from .. import ROOT
from ..support.result_files import Result, load_file, load_results
from . import headline, mlx_lm_commands, series, sparse, timings, trainers

PAGES = [
    ROOT / "README.md",
    *(
        ROOT / "docs" / f"{name}.md"
        for name in ("benchmarks", "integrations", "sharding", "sparse")
    ),
]

# Each table has the function that lays it out, and the names of its files of results.
TABLES: dict[str, tuple[Callable[[list[Result]], str], list[str]]] = {
    "series": (series.rivals, ["series"]),
    "series-threadgroups": (series.threadgroups, ["series"]),
    "heads": (timings.races, ["heads", "heads-mac-like"]),
    "linear": (timings.peers, ["linear", "linear-256000"]),
    "unedited": (timings.races, ["unedited", "unedited-metal", "unedited-mac-like"]),
    "decoding": (timings.races, ["decoding-gpu", "decoding"]),
    "step-mac-like": (timings.races, ["step-mac-like"]),
    "step": (timings.races, ["step", "step-metal", "dwq"]),
    "distill": (timings.by_shape("ms", "peak_gib"), ["distill"]),
    "gpu": (timings.gpu_losses, ["loss-gpu"]),
    "cpu": (timings.by_shape("ms"), ["loss-cpu"]),
    "distill-cpu": (timings.by_shape("ms"), ["distill-cpu"]),
    "heads-cpu": (timings.races, ["heads-cpu-float32", "heads-cpu-bfloat16", "heads-cpu-sparse"]),
    "finetune": (mlx_lm_commands.finetune, ["finetune"]),
    "commands": (mlx_lm_commands.commands, ["commands"]),
    "graph": (timings.graph, ["graph"]),
    "trainers": (trainers.training, ["trainers"]),
    "generation": (trainers.generation, ["trainers"]),
    "long-run": (trainers.long_run, ["long-run"]),
    "sparse-error": (sparse.gradient_errors, ["sparse"]),
    "sparse-curves": (sparse.loss_curves, ["sparse"]),
    "sharded": (timings.sharded, ["sharded-2", "sharded-3"]),
}


def table(name: str) -> str:
    """Return the table `name`, followed by the hardware and the commands that gave it."""
    lay_out, file_names = TABLES[name]
    files = [load_file(file_name) for file_name in file_names]
    devices = " and ".join(dict.fromkeys(file["device"] for file in files))
    commands = "; ".join(f"`{' '.join(file['command'].split())}`" for file in files)
    return f"{lay_out(load_results(*file_names))}\n\n{devices}: {commands}"


def filled(page: str) -> str:
    """Return the text of a page, with each table between its markers made anew."""

    def fill(match: re.Match[str]) -> str:
        start_marker, name, end_marker = match.groups()
        text = headline.table() if name == "headline" else table(name)
        return f"{start_marker}{text}\n{end_marker}"

    return re.sub(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", fill, page, flags=re.DOTALL)
