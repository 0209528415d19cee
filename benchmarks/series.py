"""Checks the series' kernels against float64, and times them beside MLX's own and a copy.

The series is the patches to MLX in patches/, which docs/series.md describes. Its kernels run here
as custom kernels on a stock MLX, on Metal or on CUDA, so MLX does not have to be built. They are
also timed with other threadgroup sizes than those of their host code.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_xent.commands.measure import median_ms
from mlx_xent.compat.arithmetic import to_numpy

from .support import harness, series_check, series_kernels
from .support.baselines import copy, unfused_cross_entropy
from .support.series_check import Loss
from .support.series_kernels import BACKWARD, FORWARD, MIN_ROWS, Kernels
from .tables import series as tables

SHAPES = [
    *[(4096, 128256), (4096, 50257), (8192, 32000)],
    *[(65536, 4096), (65536, 1000), (65536, 100), (262144, 10)],
    (256, 100),  # nothing to do but launch
]
THREADGROUP_SIZES = [32, 64, 128, 256, 512, 1024]

# On a Mac, the default shapes have their rows halved until the logits take no more than this. That
# is still far larger than its caches, and it keeps the run short and within 8 GB.
MAC_LOGIT_BYTES = 256 * 2**20

# This is `harness.Results.add`, with the labels that all measurements of some logits share.
Add = Callable[..., None]


def faults(header: str, limit: int, dtype: str) -> list[str]:
    """Check the kernels as the host code launches them, and in each threadgroup that is tried."""
    checks = [(as_in_the_host_code(header, limit), series_check.CLASSES)]
    checks += [(kernels, [100, 9001]) for kernels in in_other_threadgroups(header, limit)]
    for kernels, sizes in checks:
        for classes in sizes:
            try:
                series_check.check(kernels.loss, classes, dtype)
            except AssertionError as error:
                return [f"WRONG in {dtype}, at {classes} classes, with {kernels.sizes}:{error}"]
    return []


def as_in_the_host_code(header: str, limit: int) -> Kernels:
    return Kernels(header, limit=min(series_kernels.MAX_GROUP_SIZE, limit))


def in_other_threadgroups(header: str, limit: int) -> list[Kernels]:
    return [Kernels(header, limit=min(size, limit), shared=size) for size in THREADGROUP_SIZES]


def errors(loss_fn: Loss, problem: tuple[mx.array, mx.array]) -> harness.Figures:
    """Return the largest relative loss error and absolute gradient error, against float64."""
    logits, targets = problem
    ones = np.ones(targets.shape, np.float32)
    (loss,), (grad,) = mx.vjp(lambda x: loss_fn(x, targets), [logits], [mx.array(ones)])
    want_loss, want_grad = series_check.reference(to_numpy(logits), np.array(targets), ones)
    return {
        "loss_error": np.abs(to_numpy(loss) / want_loss - 1).max(),
        "gradient_error": np.abs(to_numpy(grad) - want_grad).max(),
    }


def mlx_metal_on_cuda(logits: mx.array, targets: mx.array) -> Loss:
    """Return MLX's Metal kernels at their fastest threadgroups, as no wheel has their host code."""
    kernels = Kernels(series_kernels.mlx_header_for_cuda())
    ones = mx.ones(targets.shape)
    calls: dict[str, Callable[[], object]] = {
        FORWARD: lambda: kernels.forward(logits, targets),
        BACKWARD: lambda: kernels.backward([logits, targets], ones, ones)[0],
    }

    def milliseconds(name: str, threads: int) -> float:
        kernels.threads[name] = threads
        return median_ms(lambda: mx.eval([calls[name]() for _ in range(4)]), seconds=0)

    sizes = [size for size in THREADGROUP_SIZES if size <= max(32, logits.shape[-1])]
    for name in calls:
        kernels.threads[name] = min(sizes, key=partial(milliseconds, name))
    return kernels.loss


def mlx_kernels(logits: mx.array, targets: mx.array) -> dict[str, Loss]:
    if mx.cuda.is_available():
        return {"MLX Metal": mlx_metal_on_cuda(logits, targets), "MLX CUDA": mx.fast.cross_entropy}
    return {"MLX Metal": mx.fast.cross_entropy}


def steps(loss: Loss) -> dict[str, Callable[[mx.array, mx.array], object]]:
    """Return the forward pass, and both passes."""
    # Inside MLX a kernel is launched from C++. Compiling takes Python out here too.
    compile_ = mx.compile if loss is not unfused_cross_entropy else lambda step: step
    return {
        "forward": compile_(lambda x, t: loss(x, t)),
        "both": compile_(mx.value_and_grad(lambda x, t: loss(x, t).mean())),
    }


def time_rivals(add: Add, series: Kernels, logits: mx.array, targets: mx.array) -> None:
    add(harness.measure_mlx, partial(copy, logits), "copy", passes="copy")
    losses = {"series": series.loss, **mlx_kernels(logits, targets)}
    # The unfused loss takes 8 times the logits' memory, which a Mac may not have.
    if mx.cuda.is_available():
        losses["MLX unfused"] = unfused_cross_entropy
    for method, loss in losses.items():
        for passes, step in steps(loss).items():
            add(harness.measure_mlx, partial(step, logits, targets), method, passes=passes)


def time_threadgroups(
    add: Add, series: Kernels, limit: int, logits: mx.array, targets: mx.array
) -> None:
    """Time the series at each threadgroup size, up to `limit`, that changes how it is launched."""
    plans = [series.plan(logits)]
    candidates = [series]
    for kernels in in_other_threadgroups(series.header, limit):
        if kernels.plan(logits) not in plans:
            plans.append(kernels.plan(logits))
            candidates.append(kernels)
    for kernels, plan in zip(candidates, plans, strict=True):
        step = partial(steps(kernels.loss)["both"], logits, targets)
        labels = {"threads": plan[0].threads, "is_default": kernels is series}
        add(harness.measure_mlx, step, "series", passes="threadgroups", **labels)


def default_shapes(dtype: mx.Dtype) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []
    for rows, classes in SHAPES:
        while not mx.cuda.is_available() and rows * classes * dtype.size > MAC_LOGIT_BYTES:
            rows //= 2
        shapes.append((rows, classes))
    return shapes


def time_dtype(args: argparse.Namespace, results: harness.Results, name: str, limit: int) -> None:
    """Time the kernels for the dtype `name`, whose threadgroups can have `limit` threads."""
    dtype = getattr(mx, name)
    series = as_in_the_host_code(series_kernels.series_header(), limit)
    for shape in args.shapes or default_shapes(dtype):
        add = partial(results.add, dtype=name, logits="random", shape=shape)
        logits = mx.random.normal(shape, dtype)
        targets = mx.random.randint(0, shape[1], shape[:1])
        mx.eval(logits, targets)
        time_rivals(add, series, logits, targets)
        if name == args.dtypes[0]:
            time_threadgroups(add, series, limit, logits, targets)

    if args.logits:
        add = partial(results.add, dtype=name, logits="model")
        saved = {key: mx.array(value) for key, value in np.load(args.logits).items()}
        logits, targets = problem = saved["logits"].astype(dtype), saved["targets"]
        for method, loss in {"series": series.loss, **mlx_kernels(*problem)}.items():
            add(partial(errors, loss), problem, method, shape=logits.shape, passes="errors")
        rows = mx.arange(4096) % len(targets)
        logits, targets = logits[rows], targets[rows]
        mx.eval(logits, targets)
        time_rivals(partial(add, shape=logits.shape), series, logits, targets)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shapes", type=harness.parse_shape, nargs="+", help="rows x classes")
    dtypes = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--logits", help="a model's, from tests.simulator.real_logits --save")
    parser.add_argument("--seconds", type=float, default=0.05, help="the least for each figure")
    args = parser.parse_args()
    if not harness.ON_GPU:
        parser.error("this needs a GPU: a Mac with Apple silicon, or MLX on CUDA")
    if not series_kernels.MLX_HEADER.exists():
        parser.error("this needs MLX 0.32.3 or later, which has a Metal kernel to compare with")
    if any(len(shape) != 2 or shape[0] < MIN_ROWS for shape in args.shapes or []):
        parser.error(f"a shape is rows x classes, such as 4096x32000, with {MIN_ROWS} rows or more")

    harness.SECONDS = args.seconds
    results = harness.Results(args)
    header = series_kernels.series_header()
    found = []
    for name in args.dtypes:
        limit = series_kernels.thread_limit(header, getattr(mx, name))
        found += faults(header, limit, name)
        time_dtype(args, results, name, limit)

    # The outcome comes last, because scripts/report.sh keeps only the end of the output.
    print(f"\n{results.data['device']}, MLX {results.data['versions']['mlx']}")
    print(tables.summary(results.data["results"]))
    if found:
        print(*found, sep="\n", flush=True)
        sys.exit("FAILED: the kernels do not match float64.")
    print(f"OK: the kernels match float64 in {', '.join(args.dtypes)}.")


if __name__ == "__main__":
    main()
