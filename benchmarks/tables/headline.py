"""Picks the figures that the README shows, in its table and in its chart."""

from typing import NamedTuple

from ..support.result_files import Result, load_results
from .markdown import format_figure, markdown, shape_label

# These give the README's name for each run of `benchmarks.step` in the Mac-like setting.
_STEPS = {
    "LoRA of 0.6B, all tokens count": "Qwen3-0.6B, dense, 4x512",
    "LoRA of 0.6B, prompt masked": "Qwen3-0.6B, dense, 4x512, 75% masked",
    "full fine-tuning of 270M, all tokens count": "270M, dense, 4x1024, full fine-tune",
    "full fine-tuning of 270M, prompt masked": "270M, dense, 4x1024, full fine-tune, 75% masked",
}
# These shapes of `benchmarks.series` have the vocabularies of language models.
_SHAPES = ["4096 x 128256", "4096 x 50257", "8192 x 32000"]

_NOISE_PERCENT = 2  # Rounds of one comparison differ by this much.


class Comparison(NamedTuple):
    """One figure for the same work, on stock MLX and with this project."""

    stock: float
    ours: float

    def cell(self, unit: str) -> str:
        change = round(100 * (self.ours / self.stock - 1))
        words = f"{abs(change)}% {'more' if change > 0 else 'less'}"
        if abs(change) <= _NOISE_PERCENT:
            words = "the same"
        return f"**{words}** ({format_figure(self.stock)} to {format_figure(self.ours)} {unit})"


def steps(figure: str) -> dict[str, Comparison]:
    """Compare "ms" or "peak_gib" of mlx-lm's steps, on stock MLX and unedited under the hooks."""
    results = {(x["work"], x["method"]): x[figure] for x in load_results("step-mac-like")}
    return {
        name: Comparison(results[work, "mlx-lm"], results[work, "unedited"])
        for name, work in _STEPS.items()
    }


def kernels(figure: str) -> dict[str, Comparison]:
    """Compare "queued_ms" or "peak_gib" of MLX's Metal kernels and of the series', in bfloat16."""

    def is_shown(result: Result) -> bool:
        labels = result["dtype"], result["logits"], result["passes"]
        return labels == ("bfloat16", "random", "both")

    shown = filter(is_shown, load_results("series"))
    results = {(shape_label(x), x["method"]): x[figure] for x in shown}
    return {
        shape: Comparison(results[shape, "MLX Metal"], results[shape, "series"])
        for shape in _SHAPES
    }


def table() -> str:
    lines = [["compared with stock MLX", "time", "peak memory"]]
    shape = _SHAPES[0]
    times = {f"the series: the loss and gradient of {shape} logits": kernels("queued_ms")[shape]}
    times |= {f"the package: a step of {name}": ms for name, ms in steps("ms").items()}
    peaks = [kernels("peak_gib")[shape], *steps("peak_gib").values()]
    for (name, ms), peak in zip(times.items(), peaks, strict=True):
        lines.append([name, ms.cell("ms"), peak.cell("GiB")])
    return markdown(lines)
