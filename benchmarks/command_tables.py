"""The tables whose cells are pairs of mlx-lm's figure and ours."""

from collections.abc import Callable
from typing import Any

from .markdown import markdown

Row = dict[str, Any]


def commands(rows: list[Row]) -> str:
    columns: dict[str, Callable[[Row], str]] = {
        "figures": lambda row: " to ".join(row["figures"]),
        "time, s": lambda row: f"{row['seconds']:.0f}",
        "peak, GiB": lambda row: f"{row['peak_gib']:.2f}",
    }
    return _pairs(rows, "job", "batches x sequences x tokens", columns)


def finetune(rows: list[Row]) -> str:
    def name(row: Row) -> str:
        return f"{row['weights']}, {row['prompt']} of {row['size'].split('x')[2]} tokens masked"

    curves = {name(row): row["losses"] for row in rows if row["method"] == "mlx-lm"}

    def distance(row: Row) -> str:
        pairs = zip(row["losses"], curves[name(row)], strict=True)
        return f"{max(abs(a - b) for a, b in pairs):.2g}"

    columns: dict[str, Callable[[Row], str]] = {
        "last loss": lambda row: f"{row['losses'][-1]:.4f}",
        "farthest from mlx-lm's curve": distance,
        "step, s": lambda row: f"{row['step_s']:.2f}",
        "peak, GiB": lambda row: f"{row['peak_gib']:.2f}",
    }
    rows = [row | {"run": name(row), "shape": row["size"].split("x")} for row in rows]
    return _pairs(rows, "run", "steps x sequences x tokens", columns)


def _pairs(rows: list[Row], key: str, shape: str, columns: dict[str, Callable[[Row], str]]) -> str:
    """A line for each value of `key`, whose cells are mlx-lm / mlx_xent."""
    found = {(row[key], row["method"]): row for row in rows}
    table = [["", shape, *columns]]
    for name in dict.fromkeys(row[key] for row in rows):
        pair = found[name, "mlx-lm"], found[name, "mlx_xent"]
        cells = [" / ".join(map(cell, pair)) for cell in columns.values()]
        table.append([name, " x ".join(map(str, pair[0]["shape"])), *cells])
    return markdown(table)
