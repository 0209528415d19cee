"""Draws docs/chart.png from benchmarks/results."""

from typing import Any

from matplotlib.figure import Figure

from .. import ROOT
from ..support.result_files import Result, load_results

OUR_COLOR, PEER_COLOR = "#1f6feb", "#8c959f"
# These give the label of each peer, by its "method" in the results.
HEADS = {
    "MLX matmul + fused": "MLX, full logits",
    "torch.compile": "torch.compile",
    "Liger": "Liger",
    "Cut Cross-Entropy": "Cut Cross-Entropy",
}
DIVERGENCES = {
    "KL in MLX ops": "MLX ops",
    "KL, torch.compile": "torch.compile",
    "KL, Liger": "Liger",
}
# These labels have no room above their points.
LABEL_OFFSETS = {"Liger": (-20, -3), "MLX, full logits": (0, -14)}


def draw(axes: Any, title: str, results: list[Result], ours: str, peers: dict[str, str]) -> None:
    """Plot time against memory: ours as a line over chunk sizes, and each peer as a point."""
    line = sorted(
        (result["peak_gib"], result["ms"]) for result in results if result["method"] == ours
    )
    axes.plot(*zip(*line, strict=True), "o-", color=OUR_COLOR)
    text = {"textcoords": "offset points", "fontsize": 9}
    axes.annotate(
        "mlx_xent, by chunk size", line[len(line) // 2], (-30, -22), color=OUR_COLOR, **text
    )
    for result in results:
        if result["method"] in peers:
            point = result["peak_gib"], result["ms"]
            axes.plot(*point, "s", color=PEER_COLOR)
            name = peers[result["method"]]
            axes.annotate(name, point, LABEL_OFFSETS.get(name, (0, 7)), ha="center", **text)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.2, y=0.15)
    axes.set(ylim=(0, None), xlabel="peak GiB", ylabel="ms", title=title)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("Frozen heads of 8192 x 2048 x 128256 in bfloat16, on an NVIDIA GPU, not a Mac")
    left, right = figure.subplots(1, 2)
    frozen = [result for result in load_results("linear") if result["work"] == "frozen"]
    draw(left, "The loss and its gradient", frozen, "mlx_xent", HEADS)
    heads = [result for result in load_results("distill") if len(result["shape"]) == 3]
    draw(right, "Distillation by KL", heads, "kl_div", DIVERGENCES)
    figure.savefig(ROOT / "docs" / "chart.png", dpi=120)


if __name__ == "__main__":
    main()
