"""Lays out the results of `benchmarks.trainers`.

Each cell has the figure on stock MLX, and then the one through `python -m mlx_xent run`.
"""

import statistics

from ..support.result_files import Result
from .markdown import markdown


def training(results: list[Result]) -> str:
    table = [["", "steps x batch", "last loss", "losses apart", "adapters apart"]]
    table[0] += ["CPU time, s", "peak, MiB"]
    for result in results:
        if result["mode"] != "generate":
            sides = result["stock"], result["run"]
            table.append(
                [
                    _name(result, result["mode"].upper()),
                    f"{result['steps']} x {result['sequences']}",
                    " / ".join(f"{side['losses'][-1]:.5f}" for side in sides),
                    *(f"{result[key]:.1e}" for key in ("losses_apart", "adapters_apart")),
                    *(_pair(sides, key) for key in ("cpu_s", "peak_mib")),
                ]
            )
    return markdown(table)


def generation(results: list[Result]) -> str:
    table = [["", "tokens", "tokens per second: median (range)", "peak, MiB"]]
    for result in results:
        if result["mode"] == "generate":
            sides = result["stock"], result["run"]
            rates = " / ".join(_spread(side["tokens_per_s"]) for side in sides)
            table.append([_name(result), str(result["steps"]), rates, _pair(sides, "peak_mib")])
    return markdown(table)


def _name(result: Result, *details: str) -> str:
    chunk = result["max_logit_bytes"]
    flag = [f"`--max-logit-bytes {chunk}`"] if chunk else []
    return ", ".join([f"`{result['program']}`", *details, result["model"], *flag])


def _pair(sides: tuple[Result, Result], key: str) -> str:
    return " / ".join(f"{side[key]:.0f}" for side in sides)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"
