"""Draw docs/chart.png from benchmarks/results."""

from typing import Any

from matplotlib.figure import Figure

from .tables import ROOT, Row, load

OURS, OTHERS = "#1f6feb", "#8c959f"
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
BESIDE = {"Liger": (-20, -3), "MLX, full logits": (0, -14)}  # labels that have no room above


def draw(axes: Any, title: str, rows: list[Row], ours: str, peers: dict[str, str]) -> None:
    """Time against memory: ours as a line over chunk sizes, and each peer as a point."""
    line = sorted((row["peak_gib"], row["ms"]) for row in rows if row["method"] == ours)
    axes.plot(*zip(*line, strict=True), "o-", color=OURS)
    text = {"textcoords": "offset points", "fontsize": 9}
    axes.annotate("mlx_xent, by chunk size", line[len(line) // 2], (-30, -22), color=OURS, **text)
    for row in rows:
        if row["method"] in peers:
            point = row["peak_gib"], row["ms"]
            axes.plot(*point, "s", color=OTHERS)
            name = peers[row["method"]]
            axes.annotate(name, point, BESIDE.get(name, (0, 7)), ha="center", **text)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.2, y=0.15)
    axes.set(ylim=(0, None), xlabel="peak GiB", ylabel="ms", title=title)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("Frozen heads of 8192 x 2048 x 128256 in bfloat16, on an NVIDIA GPU, not a Mac")
    left, right = figure.subplots(1, 2)
    frozen = [row for row in load("linear") if row["work"] == "frozen"]
    draw(left, "The loss and its gradient", frozen, "mlx_xent", HEADS)
    heads = [row for row in load("distill") if len(row["shape"]) == 3]
    draw(right, "Distillation by KL", heads, "kl_div", DIVERGENCES)
    figure.savefig(ROOT / "docs" / "chart.png", dpi=120)


if __name__ == "__main__":
    main()
