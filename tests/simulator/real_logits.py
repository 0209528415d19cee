"""Runs the series' kernels in the simulator on a language model's logits, against float64."""

import argparse
import itertools
import sys

import mlx.core as mx
import numpy as np
from mlx_lm import load

from benchmarks.support.series_check import reference
from benchmarks.support.series_kernels import BYTES_PER_THREAD, MAX_GROUP_SIZE
from tests.kernels.launch import Kernels
from tests.kernels.reference import DTYPES, assert_matches, decode
from tests.simulator.custom_kernel import to_numpy
from tests.wheels import BASE_VERSION, LATER_VERSION

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The capital of France is Paris, and the capital of Italy is Rome. "
    "One, two, three, four, five, six, seven, eight, nine, pelican."
)
# For the block variant: a thread for a row, some lanes of a SIMD group, and a threadgroup.
SHORT_ROWS = [10, 101, 4001]


def model_logits():
    """The float32 logits at each token of TEXT, and the tokens that follow."""
    model, tokenizer = load(MODEL)
    model.set_dtype(mx.float32)
    tokens = tokenizer.encode(TEXT)
    return model(mx.array([tokens[:-1]]))[0], np.array(tokens[1:], np.int32)


def likeliest(logits, targets, classes):
    """Each row cut to its target, which comes first, and the likeliest of the other classes."""
    rank = np.array(logits)
    rank[np.arange(len(targets)), targets] = np.inf
    kept = np.argsort(-rank, axis=1)[:, :classes]
    return mx.take_along_axis(logits, mx.array(kept), 1), np.zeros_like(targets)


def report(dtype, logits, targets, version, jit):
    """Prints one line of the table, and returns whether every element is within tolerance."""
    case = logits, targets, np.ones(len(targets), np.float32)
    loss, gradient = Kernels(jit, version=version)(*case, donate=True)
    expected_loss, expected_gradient = reference(decode(logits), *case[1:])
    loss_error = np.abs(loss / expected_loss - 1).max()
    gradient_error = np.abs(decode(gradient) - expected_gradient).max()
    build = f"MLX {version}, JIT {'on' if jit else 'off'}"
    variant = "block" if logits[0].nbytes <= MAX_GROUP_SIZE * BYTES_PER_THREAD else "looped"
    labels = f"{logits.shape[1]:<8}{variant:8}{dtype:9}"
    print(f"{labels}{loss.mean():10.6f}{loss_error:22.1e}{gradient_error:26.1e}  {build}")
    try:
        assert_matches(loss, gradient, *case)
    except AssertionError as error:
        print(f"{dtype} does not match float64:{error}", file=sys.stderr)
        return False
    return True


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="also write the logits here, for benchmarks.series --logits")
    args = parser.parse_args(arguments)
    logits, targets = model_logits()
    if args.save:
        mx.savez(args.save, logits=logits, targets=mx.array(targets))
    print(f"{MODEL}: {len(targets)} tokens, {logits.shape[1]} classes, Metal kernels simulated")
    errors = f"{'loss error (max rel)':>22}{'gradient error (max abs)':>26}"
    print(f"{'classes':8}{'variant':8}{'dtype':9}{'mean loss':>10}{errors}  built as in")
    cases = [*(likeliest(logits, targets, n) for n in SHORT_ROWS), (logits, targets)]
    runs = itertools.product(cases, [BASE_VERSION, LATER_VERSION], [False, True], DTYPES)
    passed = [
        report(dtype, to_numpy(logits.astype(getattr(mx, dtype))), targets, version, jit)
        for (logits, targets), version, jit, dtype in runs
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
