"""Rewrite the tables of the docs from benchmarks/results."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "docs" / name for name in ("benchmarks.md", "sharding.md")]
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
    table = [["", *columns], ["---"] * (len(columns) + 1)]
    table += [[line, *(cells.get((line, column), "") for column in columns)] for line in lines]
    return "\n".join("| " + " | ".join(line) + " |" for line in table)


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


def tables() -> dict[str, str]:
    def method(row: Row) -> str:
        return row["method"] + (f", {row['chunk_mib']} MiB" if "chunk_mib" in row else "")

    def typed(row: Row) -> str:
        return f"{shape(row)}, {row['dtype']}" + (", model" if row.get("logits") == "model" else "")

    def passes(row: Row) -> str:
        return row["method"] + (", forward" if row["passes"] == "forward" else "")

    def head(row: Row) -> str:
        return f"{row['shape'][2]}, {'trainable' if row['trainable'] else 'frozen'}"

    def loss(name: str, options: bool, *keys: str) -> str:
        return pivot([r for r in load(name) if r["options"] == options], method, shape, *keys)

    linear = [row for row in load("linear") if "chunk_mib" not in row]
    linear += [row for row in load("linear-frozen-256000") if row.get("chunk_mib", 1024) == 1024]
    series = [row for row in load("series") if row["passes"] != "errors"]
    small = [row for row in load("loss-cpu-small") if not row["options"]]
    ranks = load("sharded-2", "sharded-3")
    return {
        "series": pivot(with_ratios(series), typed, passes, "queued_ms", "ms"),
        "gpu": loss("loss-gpu", False, "queued_ms", "ms"),
        "gpu-options": loss("loss-gpu", True, "queued_ms", "ms"),
        "gpu-memory": pivot(
            [row for row in load("loss-gpu") if row["shape"] == [4096, 128256]],
            method,
            lambda row: "with options" if row["options"] else "plain",
            "peak_gib",
        ),
        "cpu-small": pivot(small, method, typed, "ms"),
        "cpu": loss("loss-cpu", False, "ms"),
        "cpu-options": loss("loss-cpu", True, "ms"),
        "linear": pivot(linear, method, head, "ms", "queued_ms", "peak_gib"),
        "limits": pivot(load("linear-metal-limits"), method, head, "ms", "queued_ms", "peak_gib"),
        "ten-times": pivot(load("linear-ten-times"), method, head, "ms", "queued_ms", "peak_gib"),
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
