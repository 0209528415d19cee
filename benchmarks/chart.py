"""Draw docs/chart.png from benchmarks/results."""

from typing import Any

from matplotlib.figure import Figure

from .tables import ROOT, load

OURS, OTHERS = "#1f6feb", "#8c959f"
LOSSES = {
    "mlx_xent, compiled": "mlx_xent",
    "MLX fused, compiled": "MLX fused (CUDA)",
    "torch.compile": "torch.compile",
    "Liger": "Liger",
    "MLX unfused, compiled": "MLX unfused",
    "PyTorch": "PyTorch eager",
}
HEADS = {
    "MLX matmul + fused, compiled": "MLX, full logits",
    "torch.compile": "torch.compile",
    "Liger": "Liger",
    "Cut Cross-Entropy": "Cut Cross-Entropy",
}


def draw_loss(axes: Any) -> None:
    rows = [row for row in load("loss-gpu") if row["shape"] == [4096, 128256]]
    times = {(row["method"], row["options"]): row["queued_ms"] for row in rows}
    for place, method in enumerate(LOSSES):
        color = OURS if place == 0 else OTHERS
        for options in False, True:
            at = place + (0.2 if options else -0.2)
            if (ms := times.get((method, options))) is None:
                axes.text(0.1, at, "has no options", va="center", fontsize=8, color=OTHERS)
            else:
                bar = axes.barh(at, ms, 0.38, color=color, alpha=0.5 if options else 1)
                axes.bar_label(bar, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(LOSSES)), LOSSES.values())
    axes.invert_yaxis()
    axes.set_xlabel("ms; pale bars with smoothing, class weights,\nz-loss and ignored labels")
    axes.set_title("cross_entropy, 4096 x 128256")


def draw_linear(axes: Any) -> None:
    rows = [row for row in load("linear") if row["shape"][2] == 128256 and row["trainable"]]
    chunked = [row for row in rows if "chunk_mib" in row]
    axes.plot(*zip(*((r["peak_gib"], r["ms"]) for r in chunked), strict=True), "o-", color=OURS)
    for row in rows:
        point = row["peak_gib"], row["ms"]
        text = {"textcoords": "offset points", "fontsize": 8}
        if "chunk_mib" in row:
            axes.annotate(f"{row['chunk_mib']} MiB", point, (4, 5), color=OURS, **text)
        elif row["method"] in HEADS:
            axes.plot(*point, "s", color=OTHERS)
            axes.annotate(HEADS[row["method"]], point, (0, -12), ha="center", **text)
    axes.set(xlim=(0, 5.8), ylim=(0, None), ylabel="ms")
    axes.set_xlabel("peak GiB; the line is mlx_xent\nas max_logit_bytes varies")
    axes.set_title("linear_cross_entropy, 8192 x 2048 x 128256")


def main() -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("Forward plus backward in bfloat16 on an NVIDIA H200, not on a Mac")
    for draw, axes in zip((draw_loss, draw_linear), figure.subplots(1, 2), strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
    figure.savefig(ROOT / "docs" / "chart.png", dpi=120)


if __name__ == "__main__":
    main()
