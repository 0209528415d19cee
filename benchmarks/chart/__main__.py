"""Draws docs/chart.png from benchmarks/results."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .. import ROOT
from ..tables import headline
from ..tables.markdown import format_figure

OUR_COLOR, STOCK_COLOR = "#1f6feb", "#8c959f"
BAR_HEIGHT = 0.38


def draw(axes: Any, title: str, figures: dict[str, headline.Comparison], names: list[str]) -> None:
    """Draw a pair of bars for each figure. `names` are those of stock MLX's bar and of ours."""
    places = np.arange(len(figures))
    sides = zip(*figures.values(), strict=True)
    styles = zip(names, (STOCK_COLOR, OUR_COLOR), (-0.5, 0.5), strict=True)
    for values, (name, color, offset) in zip(sides, styles, strict=True):
        bars = axes.barh(places + offset * BAR_HEIGHT, values, BAR_HEIGHT, color=color, label=name)
        axes.bar_label(bars, fmt=format_figure, padding=3, fontsize=9)
    axes.set_yticks(places, [label.replace(", ", ",\n") for label in figures])
    axes.set(title=title, xticks=[], ylim=(len(figures) - 0.5, -0.5))
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)


def main() -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle("Measured on an NVIDIA GPU, not on a Mac. Shorter is better.")
    kernels, time, memory = figure.subplots(1, 3)
    kernel_names = ["MLX's Metal kernel", "the series"]
    draw(kernels, "The loss and its gradient, ms", headline.kernels("queued_ms"), kernel_names)
    kernels.set_ylabel("tokens x vocabulary")
    step_names = ["stock MLX", "mlx_xent run"]
    draw(time, "A training step, ms", headline.steps("ms"), step_names)
    draw(memory, "Its peak memory, GiB", headline.steps("peak_gib"), step_names)
    memory.set_yticks([])
    figure.savefig(ROOT / "docs" / "chart.png", dpi=120)


if __name__ == "__main__":
    main()
