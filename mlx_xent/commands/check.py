"""The `check` command: it reports whether this machine's results and memory are as promised.

This module has the cases, the tolerances and the report. `accuracy` and `memory_bound` measure.
"""

import argparse

import mlx.core as mx

from . import accuracy, machine, memory_bound

HELP = "Check this machine's back end against float64, and a head's memory against its bound."

LOSS_TOLERANCE = 1e-5
# Relative to the largest in its row, a gradient may have float32's error and its dtype's rounding.
GRADIENT_TOLERANCES = {mx.float32: 1e-5, mx.float16: 2.0**-11 + 1e-5, mx.bfloat16: 2.0**-8 + 1e-5}
# The KL of nearly equal distributions is a sum of terms that almost cancel, so it is less exact.
SMALL_KL_TOLERANCE = 0.01

# Each case of `cross_entropy` has a name, a shape, the class axis, a dtype, and whether the options
# are on.
CASES = [
    ("short rows", (2000, 10), 1, mx.float32, False),
    ("medium rows", (64, 1000), 1, mx.float16, False),
    ("long unaligned rows", (300, 50257), 1, mx.bfloat16, False),
    ("few long rows", (2, 262144), 1, mx.bfloat16, True),
    ("strided classes", (21, 500), 0, mx.float32, True),
]
# Each case of `token_stats`, `kl_div` and `js_div` has a shape, a dtype, and whether a scale and a
# cap are on.
SOFTMAX_CASES = [((64, 1000), mx.float32, True), ((8, 50257), mx.bfloat16, False)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-tuned", action="store_true", help="also fail if the back end is 'composed'"
    )
    parser.add_argument("--cpu", action="store_true", help="check the CPU, though there is a GPU")


def run(args: argparse.Namespace) -> int:
    with mx.stream(mx.cpu if args.cpu else mx.default_device()):
        return _check_default_device(args.require_tuned)


def _check_default_device(require_tuned: bool) -> int:
    """Print the report, and return the exit status."""
    description = machine.describe()
    machine.print_description(description)
    is_accurate = _check_accuracy()
    is_tuned = description["back end"] != "composed"
    # The bound does not apply to the composed back end, whose ops have temporaries of their own.
    is_within_bound = _check_memory() if is_tuned else True

    if not is_accurate:
        print("\nFAILED: results differ from float64.")
        return 1
    if not is_within_bound:
        print("\nFAILED: the results are right, but a head takes more memory than it should.")
        return 1
    if require_tuned and not is_tuned:
        print("\nFAILED: the results are right, but the tuned back end did not run.")
        return 1
    print("\nOK")
    return 0


def _check_accuracy() -> bool:
    """Print each case's errors, and return whether all are within their tolerances."""
    print(f"{'case':22}{'dtype':10}{'options':9}{'loss error':>12}{'gradient error':>16}")
    passed = []
    for name, shape, class_axis, dtype, with_options in CASES:
        errors = accuracy.cross_entropy_errors(shape, class_axis, dtype, with_options)
        passed.append(_check_errors(name, errors, dtype, with_options))

    errors = accuracy.linear_head_errors(mx.bfloat16)
    passed.append(_check_errors("linear head", errors, mx.bfloat16))

    for shape, dtype, with_options in SOFTMAX_CASES:
        errors = accuracy.token_stats_errors(shape, dtype, with_options)
        passed.append(_check_errors("token_stats", errors, dtype, with_options))
        for name, beta in ("kl_div", None), ("js_div", 0.3):
            errors = accuracy.divergence_errors(shape, dtype, with_options, beta)
            passed.append(_check_errors(name, errors, dtype, with_options))

    # The KL is about half the square of the noise.
    errors = accuracy.divergence_errors((4, 128256), mx.float32, with_options=False, noise=0.014)
    passed.append(_check_errors("kl_div of 1e-4", errors, mx.float32, tolerance=SMALL_KL_TOLERANCE))
    return all(passed)


def _check_errors(
    name: str,
    errors: accuracy.Errors,
    dtype: mx.Dtype,
    with_options: bool = False,
    tolerance: float | None = None,
) -> bool:
    """Print one case's line, and return whether it passed. `tolerance` replaces both usual ones."""
    loss_tolerance = LOSS_TOLERANCE if tolerance is None else tolerance
    gradient_tolerance = GRADIENT_TOLERANCES[dtype] if tolerance is None else tolerance
    passed = errors.loss <= loss_tolerance and errors.gradient <= gradient_tolerance

    dtype_name = str(dtype).rpartition(".")[2]
    options = "all" if with_options else "none"
    figures = f"{errors.loss:12.1e}{errors.gradient:16.1e}"
    verdict = "ok" if passed else "MISMATCH"
    print(f"{name:22}{dtype_name:10}{options:9}{figures}  {verdict}")
    return passed


def _check_memory() -> bool:
    """Print each head's peak memory and its bound, and return whether all are within it."""
    title = f"memory, in {memory_bound.N_CHUNKS} chunks"
    print(f"\n{title:41}{'peak MiB':>12}{'bound MiB':>16}")
    passed = []
    for name, peak_bytes, bound_bytes in memory_bound.measure_heads():
        is_within_bound = peak_bytes <= bound_bytes
        verdict = "ok" if is_within_bound else "TOO MUCH"
        print(f"{name:41}{peak_bytes / 2**20:12.1f}{bound_bytes / 2**20:16.1f}  {verdict}")
        passed.append(is_within_bound)
    return all(passed)
