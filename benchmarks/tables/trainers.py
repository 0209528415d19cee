"""Lays out the results of `benchmarks.trainers` and `benchmarks.long_run`.

A cell with two figures has the one on stock MLX, and then the one through `python -m mlx_xent run`.
"""

import statistics

from ..support.result_files import Result
from .markdown import markdown


def training(results: list[Result]) -> str:
    table = [["", "steps x batch", "last loss", "losses apart", "adapters apart"]]
    table[0] += ["head work", "CPU time, s", "peak, MiB"]
    for result in results:
        if result["mode"] != "generate":
            sides = result["stock"], result["run"]
            table.append(
                [
                    _name(result, result["mode"].upper()),
                    _size(result),
                    " / ".join(f"{side['losses'][-1]:.5f}" for side in sides),
                    *(f"{result[key]:.1e}" for key in ("losses_apart", "adapters_apart")),
                    f"{sides[1]['head_work'] / sides[0]['head_work']:.2f}",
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


def long_run(results: list[Result]) -> str:
    table = [["", "CPU time, s: median (range)", "head work", "peak, MiB", "losses apart"]]
    table[0] += ["traces", "tracing, s", "heap growth, MiB"]
    formats = {"head_work": ".2f", "peak_mib": ".0f", "losses_apart": ".1e", "traces": ".0f"}
    formats |= {"tracing_s": ".1f", "heap_growth_mib": ".0f"}
    for result in results:
        route = result["route"]
        name = "stock MLX" if route == "stock" else f"`{route}`"
        cells = [format(result[key], spec) if result[key] else "" for key, spec in formats.items()]
        table.append([name, _spread(result["cpu_s"]), *cells])
    return markdown(table)


def _name(result: Result, *details: str) -> str:
    chunk = result["max_logit_bytes"]
    flag = [f"`--max-logit-bytes {chunk}`"] if chunk else []
    return ", ".join([f"`{result['program']}`", *details, result["model"], *flag])


def _size(result: Result) -> str:
    epochs = f", {result['epochs']} epochs" if result["epochs"] > 1 else ""
    return f"{result['steps']} x {result['sequences']}{epochs}"


def _pair(sides: tuple[Result, Result], key: str) -> str:
    return " / ".join(f"{side[key]:.0f}" for side in sides)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"
