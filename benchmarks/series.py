"""The series' kernels on CUDA, beside MLX's fused kernel, the unfused path and a copy."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from . import harness, series_on_cuda

Loss = Callable[[mx.array, mx.array], mx.array]


def unfused(logits: mx.array, targets: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return mx.logsumexp(logits, -1) - mx.take_along_axis(logits, targets[:, None], -1)[:, 0]


def copy(x: mx.array) -> mx.array:
    """One read and one write of every element."""
    return mx.negative(x)


def measure(results: harness.Results, shape: tuple[int, ...], dtype: str) -> None:
    logits = mx.random.normal(shape).astype(getattr(mx, dtype))
    targets = mx.random.randint(0, shape[1], shape[:1])
    mx.eval(logits, targets)
    add = partial(results.add, shape=shape, dtype=dtype)
    add(harness.measure_mlx, partial(copy, logits), passes="copy", method="copy")
    losses: dict[str, Loss] = {
        "series": series_on_cuda.cross_entropy,
        "MLX fused": mx.fast.cross_entropy,
        "MLX unfused": unfused,
    }
    for method, loss in losses.items():
        both = mx.value_and_grad(lambda x, loss=loss: loss(x, targets).mean())
        add(harness.measure_mlx, partial(loss, logits, targets), passes="forward", method=method)
        add(harness.measure_mlx, partial(both, logits), passes="both", method=method)


def main() -> None:
    parser = harness.parser(__doc__)
    shapes = [(4096, 128256), (4096, 50257), (65536, 4096)]
    parser.add_argument("--shapes", type=harness.shape, nargs="+", default=shapes)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    args = parser.parse_args()
    results = harness.Results(args)
    for shape in args.shapes:
        for dtype in args.dtypes:
            measure(results, shape, dtype)


if __name__ == "__main__":
    main()
