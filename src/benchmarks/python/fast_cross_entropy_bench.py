"""Time and peak memory of mx.fast.cross_entropy beside the unfused loss."""

import argparse
import itertools
import time
from collections.abc import Callable

import mlx.core as mx

Loss = Callable[[mx.array, mx.array], mx.array]

CLASSES = [10, 100, 1000, 4096, 50257, 128256]


def fused(logits: mx.array, targets: mx.array) -> mx.array:
    return mx.fast.cross_entropy(logits, targets).mean()


def unfused(logits: mx.array, targets: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    score = mx.take_along_axis(logits, targets[:, None], axis=-1)
    return (mx.logsumexp(logits, axis=-1, keepdims=True) - score).mean()


def make_inputs(rows: int, classes: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    logits = mx.random.normal((rows, classes), dtype)
    targets = mx.random.randint(0, classes, (rows,))
    mx.eval(logits, targets)
    mx.synchronize()
    return logits, targets


def milliseconds(fn: Callable, inputs: tuple[mx.array, ...], repeats: int) -> float:
    for _ in range(3):
        mx.eval(fn(*inputs))
    tic = time.perf_counter()
    for _ in range(repeats):
        mx.eval(fn(*inputs))
    return 1e3 * (time.perf_counter() - tic) / repeats


def peak_memory(
    fn: Loss, rows: int, classes: int, dtype: mx.Dtype, loss_first: bool
) -> float:
    """The peak of a loss and its gradient, in units of the logits."""
    mx.synchronize()
    before = mx.get_active_memory()
    loss, grad = mx.value_and_grad(fn)(*make_inputs(rows, classes, dtype))
    mx.reset_peak_memory()
    if loss_first:
        # Once the forward pass has completed the logits can be donated.
        mx.eval(loss)
        mx.synchronize()
    mx.eval(loss, grad)
    return (mx.get_peak_memory() - before) / grad.nbytes


def measure(
    fn: Loss, rows: int, classes: int, dtype: mx.Dtype, repeats: int
) -> list[float]:
    peaks = [peak_memory(fn, rows, classes, dtype, first) for first in (False, True)]
    inputs = make_inputs(rows, classes, dtype)
    times = [milliseconds(f, inputs, repeats) for f in (fn, mx.value_and_grad(fn))]
    return times + peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="default: 1024, more for short rows")
    parser.add_argument("--classes", type=int, nargs="+", default=CLASSES)
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()

    print("Peak memory is in units of the logits.\n")
    print(
        "| rows | classes | dtype | path | loss, ms | with gradient, ms "
        "| peak, together | peak, loss first |"
    )
    print("| --- " * 8 + "|")
    dtypes = ["float32", "float16", "bfloat16"]
    for classes, dtype, fn in itertools.product(args.classes, dtypes, [unfused, fused]):
        rows = args.rows or max(1024, 2**22 // classes)
        results = measure(fn, rows, classes, getattr(mx, dtype), args.repeats)
        cells = [str(rows), str(classes), dtype, fn.__name__]
        cells += [f"{x:.2f}" for x in results]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
