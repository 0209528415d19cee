"""Lays out the results of `benchmarks.sparse`."""

from ..support.result_files import Result
from .markdown import markdown, method_label, pivot


def gradient_errors(results: list[Result]) -> str:
    errors = [result for result in results if "percent" in result]
    return pivot(errors, lambda result: result["model"], method_label, "percent")


def loss_curves(results: list[Result]) -> str:
    """Give each fine-tune a line of held-out losses, with the exact ones first."""
    runs = [result for result in results if "held_out" in result]
    table = [["gradient", "seed", *(f"step {step}" for step in runs[0]["held_out"])]]
    for run in sorted(runs, key=lambda run: bool(run["share"])):
        name = f"sparse at 1/{1 / run['share']:.0f}" if run["share"] else "exact"
        losses = [f"{loss:.4f}" for loss in run["held_out"].values()]
        table.append([name, str(run["seed"]), *losses])
    return markdown(table)
