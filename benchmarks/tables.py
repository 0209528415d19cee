"""Rewrite the tables of the docs from benchmarks/results."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import command_tables, trainer_tables
from .markdown import markdown

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "docs" / f"{name}.md" for name in ("benchmarks", "commands", "mlx-lm", "sharding")]
PAGES += [ROOT / "docs" / f"{name}.md" for name in ("integrations", "sparse")]
Row = dict[str, Any]


def load(*names: str) -> list[Row]:
    files = [ROOT / "benchmarks" / "results" / f"{name}.json" for name in names]
    return [row for file in files for row in json.loads(file.read_text())["results"]]


def shape(row: Row) -> str:
    return " x ".join(map(str, row["shape"]))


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


def with_ratios(series: list[Row]) -> list[Row]:
    """Where MLX's Metal kernel was timed, two more columns: ours in copies, and its over ours."""

    def problem(row: Row) -> str:
        return f"{row['shape']} {row['dtype']} {row['logits']}"

    ms = {(problem(r), r["method"]): r["queued_ms"] for r in series if r["passes"] != "forward"}
    ratios = [
        {key: row[key] for key in ("shape", "dtype", "logits", "passes")}
        | {"method": f"{a} / {b}", "queued_ms": ms[problem(row), a] / ms[problem(row), b]}
        for row in series
        if (row["method"], row["passes"]) == ("MLX Metal", "both")
        for a, b in [("series", "copy"), ("MLX Metal", "series")]
    ]
    return series + ratios


def steps(rows: list[Row]) -> str:
    """mlx-lm's step and ours, and the ratio of their times."""

    def line(row: Row) -> str:
        counted = "all count" if row["share"] == 1 else "a quarter count"
        return f"{row['model']}, {row['weights']}, {shape(row)}, {counted}"

    theirs = {(line(r), r["cache"]): r["ms"] for r in rows if r["method"] == "mlx-lm"}
    cells: list[Row] = []
    for row in rows:
        cells.append(row | {"column": f"{row['method']}, cache {row['cache']}"})
        if row["method"] == "mlx_xent":
            labels = {key: row[key] for key in ("model", "weights", "shape", "share")}
            ratio = row["ms"] / theirs[line(row), row["cache"]]
            cells.append(labels | {"column": f"ratio, {row['cache']}", "ms": ratio})
    return pivot(cells, line, lambda row: row["column"], "ms", "peak_gib")


def races(rows: list[Row]) -> str:
    """A line for each rival, beside the first of its race."""
    table = [["", "setting", "ms", "ratio", "peak"]]
    firsts: dict[tuple[str, str], Row] = {}
    for row in rows:
        if (first := firsts.setdefault((row["work"], row["setting"]), row)) is not row:
            ms, peak = (f"{figures(k)(first)} / {figures(k)(row)}" for k in ("ms", "peak_gib"))
            name = f"{row['work']}: {first['method']} / {row['method']}"
            ratio = f"{row['ratio']:.2f} ({row['low']:.2f} to {row['high']:.2f})"
            table.append([name, row["setting"], ms, ratio, peak])
    return markdown(table)


def curves(rows: list[Row]) -> str:
    table = [["gradient", "seed", *(f"step {step}" for step in rows[0]["held_out"])]]
    for row in sorted(rows, key=lambda row: bool(row["share"])):
        name = f"sparse at 1/{1 / row['share']:.0f}" if row["share"] else "exact"
        table += [[name, str(row["seed"]), *(f"{loss:.4f}" for loss in row["held_out"].values())]]
    return markdown(table)


def tables() -> dict[str, str]:
    def method(row: Row) -> str:
        return row["method"] + (f", {row['chunk_mib']} MiB" if "chunk_mib" in row else "")

    def typed(row: Row) -> str:
        return f"{shape(row)}, {row['dtype']}" + (", model" if row.get("logits") == "model" else "")

    def loss(name: str, options: bool, *keys: str) -> str:
        return pivot([r for r in load(name) if r["options"] == options], method, shape, *keys)

    def heads(name: str, keep: Callable[[Row], bool] = lambda _: True) -> str:
        rows = [row for row in load(name) if keep(row)]
        return pivot(rows, method, lambda row: row["work"], "ms", "queued_ms", "peak_gib")

    def distill(name: str, axes: int, *keys: str) -> str:
        return pivot([row for row in load(name) if len(row["shape"]) == axes], method, shape, *keys)

    whole = ("trained", "frozen")
    graph, errors = load("graph"), [row for row in load("sparse") if "percent" in row]
    series = [row for row in load("series") if row["passes"] != "errors"]
    series = [row for row in series if row["passes"] != "forward"]
    small = [row for row in load("loss-cpu-small") if not row["options"]]
    ranks = load("sharded-2", "sharded-3")
    return {
        "series": pivot(with_ratios(series), typed, method, "queued_ms"),
        "gpu": loss("loss-gpu", False, "queued_ms", "ms"),
        "gpu-options": loss("loss-gpu", True, "queued_ms", "ms"),
        "gpu-memory": pivot(
            [
                row
                for row in load("loss-gpu")
                if row["shape"] == [4096, 128256] and not row["options"]
            ],
            method,
            shape,
            "peak_gib",
        ),
        "cpu-small": pivot(small, method, typed, "ms"),
        "cpu": loss("loss-cpu", False, "ms"),
        "cpu-options": loss("loss-cpu", True, "ms"),
        "step": steps(load("step")),
        "unedited": races(load("unedited", "unedited-mac-like", "decoding")),
        "heads-cpu": races(load("heads-cpu-float32", "heads-cpu-bfloat16", "heads-cpu-sparse")),
        "sparse-error": pivot(errors, lambda row: row["model"], method, "percent"),
        "sparse-curves": curves([row for row in load("sparse") if "held_out" in row]),
        "linear": heads("linear", lambda row: row["work"] in whole),
        "linear-more": heads("linear", lambda row: row["work"] not in whole),
        "linear-256000": heads("linear-256000"),
        "limits": heads("linear-metal-limits"),
        "ten-times": heads("linear-ten-times"),
        "distill": distill("distill", 3, "ms", "queued_ms", "peak_gib"),
        "distill-stored": distill("distill", 2, "queued_ms", "ms", "peak_gib"),
        "distill-cpu": distill("distill-cpu", 2, "ms"),
        "graph": pivot(graph[:-2], lambda row: row["work"], method, "ms", "first_ms"),
        "graph-options": pivot(graph[-2:], lambda row: row["work"], method, "ms"),
        "finetune": command_tables.finetune(load("finetune")),
        "dwq": command_tables.dwq(load("dwq")),
        "commands": command_tables.commands(load("commands")),
        "trainers": trainer_tables.training(load("trainers")),
        "generation": trainer_tables.generation(load("trainers")),
        "sharded": pivot(ranks, method, lambda r: f"{r['ranks']} ranks", "sent_mib", "peak_mib"),
    }


def filled(page: str) -> str:
    """The page, with each table between its markers made anew."""
    made = tables()
    pattern = r"(<!-- table (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}{made[m[2]]}\n{m[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text()))
