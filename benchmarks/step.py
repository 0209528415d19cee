"""Whole LoRA steps through mlx-lm's trainer, with its loss and with ours, on random weights."""

from functools import partial

from mlx_xent.commands import workloads

from . import harness

RUNS = [
    "Qwen3-0.6B:bfloat16:4x2048",
    "Qwen3-0.6B:4-bit:2x2048",
    "Gemma 3 1B:bfloat16:2x2048",
    "Gemma 3 1B:4-bit:2x2048",
]


def measure(train: partial[dict[str, float]]) -> harness.Figures:
    figures = train()
    return {"ms": figures["ms"], "peak_gib": figures["peak_bytes"] / 2**30}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", nargs="+", default=RUNS, help="model:weights:sequences x tokens")
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    results = harness.Results(args)
    for name, weights, size in (run.split(":") for run in args.runs):
        model = workloads.with_lora(workloads.model(name, {"bfloat16": None, "4-bit": 4}[weights]))
        for share in 1.0, 0.25:
            for method in "mlx-lm", "mlx_xent":
                batch, ours = harness.shape(size), method == "mlx_xent"
                train = partial(workloads.train, model, batch, share, ours, args.steps)
                results.add(
                    measure, train, method, model=name, weights=weights, shape=batch, share=share
                )


if __name__ == "__main__":
    main()
