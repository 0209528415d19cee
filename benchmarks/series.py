"""The series' kernels on CUDA, beside MLX's Metal and CUDA kernels, the unfused path and a copy.

The series is the patches to MLX in patches/, which docs/series.md describes.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_xent.commands import float64
from mlx_xent.commands.measure import median_ms
from mlx_xent.compat.arithmetic import to_numpy

from .support import harness, series_on_cuda
from .support.baselines import copy, unfused_cross_entropy

SHAPES = [
    *[(4096, 128256), (4096, 50257), (8192, 32000)],
    *[(65536, 4096), (65536, 1000), (65536, 100), (262144, 10)],
    (256, 100),  # nothing to do but launch
]
Loss = Callable[[mx.array, mx.array], mx.array]


def errors(loss_fn: Loss, problem: tuple[mx.array, mx.array]) -> harness.Figures:
    """Return the largest relative loss error and absolute gradient error, against float64."""
    logits, targets = problem
    (loss,), (grad,) = mx.vjp(lambda x: loss_fn(x, targets), [logits], [mx.ones(targets.shape)])
    want_loss, want_grad = float64.cross_entropy(to_numpy(logits), np.array(targets))
    return {
        "loss_error": np.abs(to_numpy(loss) / want_loss - 1).max(),
        "gradient_error": np.abs(to_numpy(grad) - want_grad).max(),
    }


def tune(kernels: series_on_cuda.Kernels, logits: mx.array, targets: mx.array) -> None:
    """Give each kernel its fastest threadgroup size, since no wheel has MLX's host code."""
    loss = kernels.forward(logits, targets)
    calls: dict[str, Callable[[], object]] = {
        "cross_entropy": lambda: kernels.forward(logits, targets),
        "cross_entropy_vjp": lambda: kernels.backward([logits, targets], loss, loss)[0],
    }

    def milliseconds(name: str, threads: int) -> float:
        kernels.threads[name] = threads
        return median_ms(lambda: mx.eval([calls[name]() for _ in range(4)]), seconds=0)

    for name in calls:
        sizes = [n for n in (32, 64, 128, 256, 512, 1024) if n <= max(32, logits.shape[-1])]
        kernels.threads[name] = min(sizes, key=partial(milliseconds, name))


def measure(
    add: Callable[..., None], peer: series_on_cuda.Kernels, logits: mx.array, targets: mx.array
) -> None:
    mx.eval(logits, targets)
    tune(peer, logits, targets)
    add = partial(add, harness.measure_mlx, shape=logits.shape)
    add(partial(copy, logits), "copy", passes="copy")
    losses: dict[str, Loss] = {
        "series": series_on_cuda.cross_entropy,
        "MLX Metal": peer.loss,
        "MLX fused": mx.fast.cross_entropy,
        "MLX unfused": unfused_cross_entropy,
    }
    for method, loss in losses.items():
        labels = {"threads": list(peer.threads.values())} if method == "MLX Metal" else {}
        steps = {
            "forward": lambda x, t, loss=loss: loss(x, t),
            "both": mx.value_and_grad(lambda x, t, loss=loss: loss(x, t).mean()),
        }
        for passes, step in steps.items():
            # Inside MLX a kernel is launched from C++. Compiling takes Python out here too.
            step = step if loss is unfused_cross_entropy else mx.compile(step)
            add(partial(step, logits, targets), method, passes=passes, **labels)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shapes", type=harness.parse_shape, nargs="*", default=SHAPES)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--logits", help="a model's, from tests.simulator.real_logits --save")
    parser.add_argument("--seconds", type=float, default=0.05, help="the least for each figure")
    args = parser.parse_args()
    include = Path(mx.__file__).with_name("include")
    if not mx.cuda.is_available() or not (include / series_on_cuda.MLX_HEADER).exists():
        parser.error("this needs MLX 0.32.3 or later on CUDA")
    peer = series_on_cuda.Kernels(series_on_cuda.mlx_header(include))
    harness.SECONDS = args.seconds
    results = harness.Results(args)
    for name in args.dtypes:
        dtype, add = getattr(mx, name), partial(results.add, dtype=name, logits="random")
        for shape in args.shapes:
            targets = mx.random.randint(0, shape[1], shape[:1])
            measure(add, peer, mx.random.normal(shape).astype(dtype), targets)
        if args.logits:
            add = partial(add, logits="model")
            saved = {k: mx.array(v) for k, v in np.load(args.logits).items()}
            logits, targets = saved["logits"].astype(dtype), saved["targets"]
            for method, loss in ("series", series_on_cuda.cross_entropy), ("MLX Metal", peer.loss):
                check = partial(errors, loss)
                add(check, (logits, targets), method, shape=logits.shape, passes="errors")
            rows = mx.arange(4096) % len(targets)
            measure(add, peer, logits[rows], targets[rows])


if __name__ == "__main__":
    main()
