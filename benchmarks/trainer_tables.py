"""The tables of other people's programs, whose cells are stock MLX / through `run`."""

import statistics
from typing import Any

from .markdown import markdown

Row = dict[str, Any]


def training(rows: list[Row]) -> str:
    table = [["", "steps x batch", "last loss", "losses apart", "adapters apart"]]
    table[0] += ["CPU time, s", "peak, MiB"]
    for row in rows:
        if row["mode"] != "generate":
            sides = row["stock"], row["run"]
            table.append(
                [
                    _name(row, row["mode"].upper()),
                    f"{row['steps']} x {row['sequences']}",
                    " / ".join(f"{side['losses'][-1]:.5f}" for side in sides),
                    *(f"{row[key]:.1e}" for key in ("losses_apart", "adapters_apart")),
                    *(_pair(sides, key) for key in ("cpu_s", "peak_mib")),
                ]
            )
    return markdown(table)


def generation(rows: list[Row]) -> str:
    table = [["", "tokens", "tokens per second: median (range)", "peak, MiB"]]
    for row in rows:
        if row["mode"] == "generate":
            sides = row["stock"], row["run"]
            rates = " / ".join(_spread(side["tokens_per_s"]) for side in sides)
            table.append([_name(row), str(row["steps"]), rates, _pair(sides, "peak_mib")])
    return markdown(table)


def _name(row: Row, *details: str) -> str:
    chunk = row["max_logit_bytes"]
    flag = [f"`--max-logit-bytes {chunk}`"] if chunk else []
    return ", ".join([f"`{row['program']}`", *details, row["model"], *flag])


def _pair(sides: tuple[Row, Row], key: str) -> str:
    return " / ".join(f"{side[key]:.0f}" for side in sides)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"
