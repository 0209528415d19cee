"""The series' kernels on CUDA, beside MLX's fused kernel, the unfused path and a copy."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_xent.arithmetic import to_numpy
from mlx_xent.commands.check import float64

from . import harness, series_on_cuda

Loss = Callable[[mx.array, mx.array], mx.array]


def unfused(logits: mx.array, targets: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return mx.logsumexp(logits, -1) - mx.take_along_axis(logits, targets[:, None], -1)[:, 0]


def copy(x: mx.array) -> mx.array:
    """One read and one write of every element."""
    return mx.negative(x)


def errors(problem: tuple[mx.array, mx.array]) -> harness.Figures:
    """The series' largest relative loss error and absolute gradient error, against float64."""
    logits, targets = problem
    (loss,), (grad,) = mx.vjp(
        lambda x: series_on_cuda.cross_entropy(x, targets), [logits], [mx.ones(targets.shape)]
    )
    want_loss, want_grad = float64(to_numpy(logits), np.array(targets))
    return {
        "loss_error": np.abs(to_numpy(loss) / want_loss - 1).max(),
        "gradient_error": np.abs(to_numpy(grad) - want_grad).max(),
    }


def measure(add: Callable[..., None], logits: mx.array, targets: mx.array) -> None:
    mx.eval(logits, targets)
    add = partial(add, harness.measure_mlx, shape=logits.shape)
    add(partial(copy, logits), "copy", passes="copy")
    losses: dict[str, Loss] = {
        "series": series_on_cuda.cross_entropy,
        "MLX fused": mx.fast.cross_entropy,
        "MLX unfused": unfused,
    }
    for method, loss in losses.items():
        both = mx.value_and_grad(lambda x, loss=loss: loss(x, targets).mean())
        add(partial(loss, logits, targets), method, passes="forward")
        add(partial(both, logits), method, passes="both")


def main() -> None:
    parser = harness.parser(__doc__)
    shapes = [(4096, 128256), (4096, 50257), (65536, 4096)]
    parser.add_argument("--shapes", type=harness.shape, nargs="*", default=shapes)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--logits", help="a model's, from tests.simulator.real_logits --save")
    args = parser.parse_args()
    results = harness.Results(args)
    for name in args.dtypes:
        dtype, add = getattr(mx, name), partial(results.add, dtype=name, logits="random")
        for shape in args.shapes:
            targets = mx.random.randint(0, shape[1], shape[:1])
            measure(add, mx.random.normal(shape).astype(dtype), targets)
        if args.logits:
            add = partial(add, logits="model")
            saved = {k: mx.array(v) for k, v in np.load(args.logits).items()}
            logits, targets = saved["logits"].astype(dtype), saved["targets"]
            add(errors, (logits, targets), "series", shape=logits.shape, passes="errors")
            rows = mx.arange(4096) % len(targets)
            measure(add, logits[rows], targets[rows])


if __name__ == "__main__":
    main()
