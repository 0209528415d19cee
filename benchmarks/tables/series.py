"""Lays out the results of `benchmarks.series`."""

from ..support.result_files import Result
from .markdown import format_figures, markdown, method_label, pivot, shape_label

# Each ratio has a title, and the method and passes of its numerator and of its denominator.
_RATIOS = {
    "series / copy": (("series", "both"), ("copy", "copy")),
    "MLX Metal / series": (("MLX Metal", "both"), ("series", "both")),
    "the same, forward alone": (("MLX Metal", "forward"), ("series", "forward")),
}


def _line_label(result: Result) -> str:
    return shape_label(result) + (", model" if result["logits"] == "model" else "")


def rivals(results: list[Result], dtype: str = "bfloat16") -> str:
    """Show the time of each method for both passes, and the ratios of `_RATIOS`."""
    results = [
        result for result in results if result["dtype"] == dtype and result["passes"] != "errors"
    ]
    ms = {(_line_label(x), x["method"], x["passes"]): x["queued_ms"] for x in results}
    cells = [result for result in results if result["passes"] in ("copy", "both")]
    for line, result in {_line_label(result): result for result in results}.items():
        for title, (above, below) in _RATIOS.items():
            if (line, *above) in ms and (line, *below) in ms:
                ratio = ms[(line, *above)] / ms[(line, *below)]
                cells.append(result | {"method": title, "queued_ms": ratio})
    return pivot(cells, _line_label, method_label, "queued_ms")


def threadgroups(results: list[Result]) -> str:
    """Show the series' time by the size of its threadgroups, with a star at the host code's."""
    cells = {
        (shape_label(result), result["threads"]): format_figures(result, "queued_ms")
        + " *" * result["is_default"]
        for result in results
        if result["passes"] == "threadgroups"
    }
    sizes = sorted({threads for _, threads in cells})
    table = [["", *map(str, sizes)]]
    for shape in dict.fromkeys(shape for shape, _ in cells):
        table.append([shape, *(cells.get((shape, threads), "") for threads in sizes)])
    return markdown(table)


def summary(results: list[Result]) -> str:
    """Return every table of a run, as text that can be pasted into a pull request."""
    dtypes = list(dict.fromkeys(result["dtype"] for result in results))
    parts = ["Milliseconds for forward plus backward, by rows x classes."]
    for dtype in dtypes:
        parts += [f"In {dtype}:", rivals(results, dtype)]
    if dtypes:  # --only may have left nothing to measure.
        parts.append(f"The series in {dtypes[0]}, by threadgroup size. A star marks its own.")
        parts.append(threadgroups(results))
    return "\n\n".join(parts) + "\n"
