"""Lays out the tables of time and memory, for the losses, the heads and whole steps."""

from collections.abc import Callable

from ..support.result_files import Result
from .markdown import format_figures, markdown, method_label, pivot, shape_label


def peers(results: list[Result]) -> str:
    def column_label(result: Result) -> str:
        return f"{shape_label(result)}, {result['work']}"

    return pivot(results, method_label, column_label, "ms", "peak_gib")


def gpu_losses(results: list[Result]) -> str:
    """Show the time for each shape, and the peak for the first. Compiled forms stand for both."""

    def is_shown(result: Result) -> bool:
        if result["method"] in ("MLX unfused", "MLX fused"):
            return False
        return not result["options"] or result["method"] not in ("mlx_xent", "PyTorch")

    shown = list(filter(is_shown, results))
    peaks = [
        result | {"shape": ["peak"], "queued_ms": result["peak_gib"]}
        for result in shown
        if result["shape"] == shown[0]["shape"]
    ]
    return pivot(shown + peaks, method_label, shape_label, "queued_ms")


def races(results: list[Result]) -> str:
    """Give each rival of a `harness.Results.race` a line, beside the first rival of that race."""
    table = [["", "time, ms", "ratio (range)", "peak, GiB"]]
    first_rivals: dict[tuple[str, str], Result] = {}
    for result in results:
        first = first_rivals.setdefault((result["work"], result["setting"]), result)
        if result is first:
            continue
        setting = "" if result["setting"] == "default" else f", {result['setting']}"
        name = f"{result['work']}{setting}: {first['method']} / {result['method']}"
        ms = f"{format_figures(first, 'ms')} / {format_figures(result, 'ms')}"
        ratio = f"{result['ratio']:.2f} ({result['low']:.2f} to {result['high']:.2f})"
        peak = f"{format_figures(first, 'peak_gib')} / {format_figures(result, 'peak_gib')}"
        table.append([name, ms, ratio, peak])
    return markdown(table)


def graph(results: list[Result]) -> str:
    """Show the times to build a graph, and the ratio of ours to mlx-lm's where it has one."""
    paired = {result["work"] for result in results if result["method"] == "mlx-lm"}
    ratios = [
        {"work": result["work"], "method": "ratio", "ms": result["ratio"]}
        for result in results
        if result["work"] in paired and result["method"] == "mlx_xent"
    ]
    return pivot(results + ratios, lambda result: result["work"], method_label, "ms", "first_ms")


def sharded(results: list[Result]) -> str:
    def column_label(result: Result) -> str:
        return f"{result['ranks']} ranks"

    return pivot(results, method_label, column_label, "sent_mib", "peak_mib")


def by_shape(*keys: str) -> Callable[[list[Result]], str]:
    """Return a layout of the figures `keys`, with a line per method and a column per shape."""
    return lambda results: pivot(results, method_label, shape_label, *keys)
