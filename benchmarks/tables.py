"""Rewrite the tables of the docs from benchmarks/results."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import command_tables, trainer_tables
from .markdown import markdown

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "docs" / f"{x}.md" for x in ("benchmarks", "integrations", "sharding", "sparse")]
Row = dict[str, Any]


def read(name: str) -> Any:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())


def load(*names: str) -> list[Row]:
    return [row for name in names for row in read(name)["results"]]


def shape(row: Row) -> str:
    return " x ".join(map(str, row["shape"]))


def method(row: Row) -> str:
    chunk = f", {row['chunk_mib']} MiB" if "chunk_mib" in row else ""
    return str(row["method"] + chunk + ", options" * row.get("options", False))


def figures(*keys: str) -> Callable[[Row], str]:
    def text(value: float) -> str:
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"

    return lambda row: " / ".join(text(row[key]) for key in keys if key in row)


def pivot(
    rows: list[Row], down: Callable[[Row], str], across: Callable[[Row], str], *keys: str
) -> str:
    cells = {(down(row), across(row)): figures(*keys)(row) for row in rows}
    lines, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    table = [["", *columns]]
    table += [[line, *(cells.get((line, column), "") for column in columns)] for line in lines]
    return markdown(table)


def series(rows: list[Row]) -> str:
    """With two more columns: ours in copies, and MLX's Metal kernel over ours."""

    def line(row: Row) -> str:
        return shape(row) + ", model" * (row["logits"] == "model")

    rows = [r for r in rows if r["dtype"] == "bfloat16" and r["passes"] in ("copy", "both")]
    ms = {(line(row), row["method"]): row["queued_ms"] for row in rows}
    ratios = [
        row | {"method": f"{a} / {b}", "queued_ms": ms[line(row), a] / ms[line(row), b]}
        for row in rows
        if row["method"] == "series"
        for a, b in [("series", "copy"), ("MLX Metal", "series")]
    ]
    return pivot(rows + ratios, line, method, "queued_ms")


def peers(rows: list[Row]) -> str:
    return pivot(rows, method, lambda row: f"{shape(row)}, {row['work']}", "ms", "peak_gib")


def losses(rows: list[Row]) -> str:
    """MLX's compiled forms stand for both."""
    rows = [row for row in rows if row["method"] not in ("MLX unfused", "MLX fused")]
    rows = [r for r in rows if not r["options"] or r["method"] not in ("mlx_xent", "PyTorch")]
    first = [row for row in rows if row["shape"] == rows[0]["shape"]]
    peaks = [row | {"shape": ["peak"], "queued_ms": row["peak_gib"]} for row in first]
    return pivot(rows + peaks, method, shape, "queued_ms")


def races(rows: list[Row]) -> str:
    """A line for each rival, beside the first of its race."""
    table = [["", "ms", "ratio", "peak"]]
    firsts: dict[tuple[str, str], Row] = {}
    for row in rows:
        if (first := firsts.setdefault((row["work"], row["setting"]), row)) is not row:
            ms, peak = (f"{figures(k)(first)} / {figures(k)(row)}" for k in ("ms", "peak_gib"))
            setting = "" if row["setting"] == "default" else f", {row['setting']}"
            name = f"{row['work']}{setting}: {first['method']} / {row['method']}"
            ratio = f"{row['ratio']:.2f} ({row['low']:.2f} to {row['high']:.2f})"
            table.append([name, ms, ratio, peak])
    return markdown(table)


def errors(rows: list[Row]) -> str:
    return pivot([row for row in rows if "percent" in row], lambda r: r["model"], method, "percent")


def curves(rows: list[Row]) -> str:
    rows = [row for row in rows if "held_out" in row]
    table = [["gradient", "seed", *(f"step {step}" for step in rows[0]["held_out"])]]
    for row in sorted(rows, key=lambda row: bool(row["share"])):
        name = f"sparse at 1/{1 / row['share']:.0f}" if row["share"] else "exact"
        table += [[name, str(row["seed"]), *(f"{loss:.4f}" for loss in row["held_out"].values())]]
    return markdown(table)


def graph(rows: list[Row]) -> str:
    paired = {row["work"] for row in rows if row["method"] == "mlx-lm"}
    ours = [row for row in rows if row["work"] in paired and row["method"] == "mlx_xent"]
    ratios = [{"work": row["work"], "method": "ratio", "ms": row["ratio"]} for row in ours]
    return pivot(rows + ratios, lambda row: row["work"], method, "ms", "first_ms")


def sharded(rows: list[Row]) -> str:
    return pivot(rows, method, lambda row: f"{row['ranks']} ranks", "sent_mib", "peak_mib")


def by_shape(*keys: str) -> Callable[[list[Row]], str]:
    return lambda rows: pivot(rows, method, shape, *keys)


# For each table, what makes it, and from which results.
TABLES: dict[str, tuple[Callable[[list[Row]], str], list[str]]] = {
    "series": (series, ["series"]),
    "heads": (races, ["heads", "heads-mac-like"]),
    "linear": (peers, ["linear", "linear-256000"]),
    "unedited": (races, ["unedited", "unedited-mac-like", "decoding"]),
    "step": (races, ["step", "step-metal", "step-mac-like", "dwq"]),
    "distill": (by_shape("ms", "peak_gib"), ["distill"]),
    "gpu": (losses, ["loss-gpu"]),
    "cpu": (by_shape("ms"), ["loss-cpu"]),
    "distill-cpu": (by_shape("ms"), ["distill-cpu"]),
    "heads-cpu": (races, ["heads-cpu-float32", "heads-cpu-bfloat16", "heads-cpu-sparse"]),
    "finetune": (command_tables.finetune, ["finetune"]),
    "commands": (command_tables.commands, ["commands"]),
    "graph": (graph, ["graph"]),
    "trainers": (trainer_tables.training, ["trainers"]),
    "generation": (trainer_tables.generation, ["trainers"]),
    "sparse-error": (errors, ["sparse"]),
    "sparse-curves": (curves, ["sparse"]),
    "sharded": (sharded, ["sharded-2", "sharded-3"]),
}


def table(name: str) -> str:
    """With the hardware and the commands that gave it."""
    make, names = TABLES[name]
    devices = " and ".join(dict.fromkeys(read(name)["device"] for name in names))
    commands = "; ".join(f"`{' '.join(read(name)['command'].split())}`" for name in names)
    return f"{make(load(*names))}\n\n{devices}: {commands}"


def filled(page: str) -> str:
    """The page, with each table between its markers made anew."""
    pattern = r"(<!-- table (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}{table(m[2])}\n{m[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text()))
