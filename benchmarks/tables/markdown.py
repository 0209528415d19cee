"""Formats results as the cells of a Markdown table."""

from collections.abc import Callable

from ..support.result_files import Result

# A label gives the name of the line or the column in which a result belongs.
Label = Callable[[Result], str]


def markdown(table: list[list[str]]) -> str:
    """Return the text of `table`, whose first line is the header."""
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def pivot(results: list[Result], line_label: Label, column_label: Label, *keys: str) -> str:
    """Return a table with a cell for each result, which shows its figures named `keys`."""
    cells = {
        (line_label(result), column_label(result)): format_figures(result, *keys)
        for result in results
    }
    lines = dict.fromkeys(line for line, _ in cells)
    columns = dict.fromkeys(column for _, column in cells)
    table = [["", *columns]]
    for line in lines:
        table.append([line, *(cells.get((line, column), "") for column in columns)])
    return markdown(table)


def format_figures(result: Result, *keys: str) -> str:
    """Join the figures named `keys` that `result` has."""
    return " / ".join(format_figure(result[key]) for key in keys if key in result)


def format_figure(value: float) -> str:
    """Give a figure at least three digits."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def shape_label(result: Result) -> str:
    return " x ".join(map(str, result["shape"]))


def method_label(result: Result) -> str:
    label: str = result["method"]
    if "chunk_mib" in result:
        label += f", {result['chunk_mib']} MiB"
    if result.get("options"):
        label += ", options"
    return label
