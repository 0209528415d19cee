"""Lays out the results of `benchmarks.commands` and `benchmarks.finetune`.

Each cell has mlx-lm's figure, and then ours.
"""

from collections.abc import Callable

from ..support.result_files import Result
from .markdown import markdown


def commands(results: list[Result]) -> str:
    columns: dict[str, Callable[[Result], str]] = {
        "figures": lambda result: " to ".join(result["figures"]),
        "time, s": lambda result: f"{result['seconds']:.0f}",
        "peak, GiB": lambda result: f"{result['peak_gib']:.2f}",
    }
    return _pairs(results, "job", "batches x sequences x tokens", columns)


def finetune(results: list[Result]) -> str:
    def name(result: Result) -> str:
        length = result["size"].split("x")[2]
        return f"{result['weights']}, {result['prompt']} of {length} tokens masked"

    curves = {name(result): result["losses"] for result in results if result["method"] == "mlx-lm"}

    def distance(result: Result) -> str:
        if result["method"] == "mlx-lm":
            return ""
        pairs = zip(result["losses"], curves[name(result)], strict=True)
        return f"{max(abs(a - b) for a, b in pairs):.2g}"

    columns: dict[str, Callable[[Result], str]] = {
        "last loss": lambda result: f"{result['losses'][-1]:.4f}",
        "largest gap to mlx-lm's losses": distance,
        "step, s": lambda result: f"{result['step_s']:.2f}",
        "peak, GiB": lambda result: f"{result['peak_gib']:.2f}",
    }
    results = [
        result | {"run": name(result), "shape": result["size"].split("x")} for result in results
    ]
    return _pairs(results, "run", "steps x sequences x tokens", columns)


def _pairs(
    results: list[Result], key: str, shape: str, columns: dict[str, Callable[[Result], str]]
) -> str:
    """Return a table with a line for each value of `key`. `shape` titles the column of shapes."""
    by_name_and_method = {(result[key], result["method"]): result for result in results}
    table = [["", shape, *columns]]
    for name in dict.fromkeys(result[key] for result in results):
        pair = by_name_and_method[name, "mlx-lm"], by_name_and_method[name, "mlx_xent"]
        cells = [" / ".join(filter(None, map(cell, pair))) for cell in columns.values()]
        table.append([name, " x ".join(map(str, pair[0]["shape"])), *cells])
    return markdown(table)
