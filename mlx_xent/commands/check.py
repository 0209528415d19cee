"""Check this machine's back end against float64, and a head's memory against its bound."""

import argparse
from typing import Any

import mlx.core as mx
import numpy as np

from ..compat.arithmetic import to_numpy
from ..divergences import js_div, kl_div
from ..logits import Logits
from ..losses import cross_entropy, linear_cross_entropy
from ..statistics import token_stats
from . import bound, machine

LOSS_TOLERANCE = 1e-5
# Relative to the largest gradient of a row: float32 error, or the dtype's rounding.
GRADIENT_TOLERANCES = {mx.float32: 1e-5, mx.float16: 2.0**-11 + 1e-5, mx.bfloat16: 2.0**-8 + 1e-5}
OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 30.0, "z_loss": 1e-3}

# name, shape, class axis, dtype, whether the options are on
CASES = [
    ("short rows", (2000, 10), 1, mx.float32, False),
    ("medium rows", (64, 1000), 1, mx.float16, False),
    ("long unaligned rows", (300, 50257), 1, mx.bfloat16, False),
    ("few long rows", (2, 262144), 1, mx.bfloat16, True),
    ("strided classes", (21, 500), 0, mx.float32, True),
]
# For token_stats, kl_div and js_div. The options are a scale and a cap.
SOFTMAX_CASES = [((64, 1000), mx.float32, True), ((8, 50257), mx.bfloat16, False)]
SMALL_KL_TOLERANCE = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-tuned", action="store_true", help="also fail if the back end is 'composed'"
    )
    parser.add_argument("--cpu", action="store_true", help="check the CPU, though there is a GPU")


def run(args: argparse.Namespace) -> int:
    with mx.stream(mx.cpu if args.cpu else mx.default_device()):
        return _check(args.require_tuned)


def _check(require_tuned: bool) -> int:
    description = machine.describe()
    machine.print_description(description)
    print(f"{'case':22}{'dtype':10}{'options':9}{'loss error':>12}{'gradient error':>16}")
    passed = [
        _report(name, dtype, on, *_logits(shape, axis, dtype, on))
        for name, shape, axis, dtype, on in CASES
    ]
    passed.append(_report("linear head", mx.bfloat16, False, *_linear()))
    for shape, dtype, on in SOFTMAX_CASES:
        passed.append(_report("token_stats", dtype, on, *_token_stats(shape, dtype, on)))
        for name, beta in ("kl_div", None), ("js_div", 0.3):
            passed.append(_report(name, dtype, on, *_divergence(shape, dtype, on, beta)))
    errors = _divergence((4, 128256), mx.float32, False, None, noise=0.014)
    passed.append(_report("kl_div of 1e-4", mx.float32, False, *errors, SMALL_KL_TOLERANCE))
    is_tuned = description["back end"] != "composed"
    is_bounded = not is_tuned or _report_memory()  # plain ops have temporaries of their own
    if not all(passed):
        print("\nFAILED: results differ from float64.")
        return 1
    if not is_bounded:
        print("\nFAILED: the results are right, but a head takes more memory than it should.")
        return 1
    if require_tuned and not is_tuned:
        print("\nFAILED: the results are right, but the tuned back end did not run.")
        return 1
    print("\nOK")
    return 0


def _report_memory() -> bool:
    print(f"\n{f'memory, in {bound.CHUNKS} chunks':41}{'peak MiB':>12}{'bound MiB':>16}")
    passed = []
    for name, peak, most in bound.peaks():
        passed.append(ok := peak <= most)
        print(f"{name:41}{peak / 2**20:12.1f}{most / 2**20:16.1f}  {'ok' if ok else 'TOO MUCH'}")
    return all(passed)


def _report(
    name: str, dtype: mx.Dtype, options: bool, loss: float, gradient: float, both: float = 0.0
) -> bool:
    """`both` takes the place of the two tolerances."""
    ok = loss <= (both or LOSS_TOLERANCE) and gradient <= (both or GRADIENT_TOLERANCES[dtype])
    labels = f"{name:22}{str(dtype).rpartition('.')[2]:10}{'all' if options else 'none':9}"
    print(f"{labels}{loss:12.1e}{gradient:16.1e}  {'ok' if ok else 'MISMATCH'}")
    return ok


def _logits(shape: tuple[int, int], axis: int, dtype: mx.Dtype, on: bool) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    logits = mx.array(3 * rng.standard_normal(shape, np.float32)).astype(dtype)
    targets = rng.integers(shape[axis], size=shape[1 - axis], dtype=np.int32)
    targets[1::7] = -100
    weights = rng.uniform(0.5, 2, shape[axis]).astype(np.float32)
    exact: dict[str, Any] = OPTIONS | {"class_weights": weights} if on else {}
    options: dict[str, Any] = exact | {"class_weights": mx.array(weights)} if on else {}

    def total(x: mx.array) -> tuple[mx.array, mx.array]:
        loss = cross_entropy(x, mx.array(targets), axis=axis, **options)
        return loss.sum(), loss

    (_, loss), grad = mx.value_and_grad(total)(logits)
    want = float64(np.moveaxis(to_numpy(logits), axis, 1), targets, **exact)
    return _error(loss[:, None], want[0][:, None]), _error(mx.moveaxis(grad, axis, 1), want[1])


def _linear() -> tuple[float, float]:
    """One-hot hidden states make the matmuls exact, so that the same tolerances apply."""
    rng = np.random.default_rng(0)
    head = mx.array(3 * rng.standard_normal((5003, 24), np.float32)).astype(mx.bfloat16)
    targets = rng.integers(5003, size=24, dtype=np.int32)

    def total(head: mx.array) -> mx.array:
        hidden = mx.eye(24, dtype=head.dtype)
        return linear_cross_entropy(
            hidden, head, mx.array(targets), reduction="sum", max_logit_bytes=head.nbytes // 3
        )

    loss, grad = mx.value_and_grad(total)(head)
    want = float64(to_numpy(head).T, targets)
    return _error(loss[None], want[0].sum(keepdims=True)), _error(grad.T, want[1])


def _token_stats(shape: tuple[int, int], dtype: mx.Dtype, on: bool) -> tuple[float, float]:
    """The gradient is that of the three floats' sum. A wrong argmax is an infinite error."""
    rng = np.random.default_rng(0)
    logits = mx.array(3 * rng.standard_normal(shape, np.float32)).astype(dtype)
    targets, options = rng.integers(shape[1], size=shape[0], dtype=np.int32), _scale_and_cap(on)

    def total(x: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        stats = token_stats(Logits(x, None, **options), mx.array(targets))
        floats = mx.stack([x for x in stats[:3] if x is not None], 1)
        return floats.sum(), floats, stats.argmax

    (_, floats, argmax), grad = mx.value_and_grad(total)(logits)
    log_p, lse, slope = _log_softmax(to_numpy(logits), **options)
    p, one_hot = np.exp(log_p), targets[:, None] == np.arange(shape[1])
    entropy = -(p * log_p).sum(1, keepdims=True)
    error = _error(floats, np.hstack([log_p[one_hot][:, None], lse, entropy]))
    is_right = argmax.tolist() == log_p.argmax(1).tolist()
    return error if is_right else np.inf, _error(grad, slope * (one_hot - p * (log_p + entropy)))


def _divergence(
    shape: tuple[int, int], dtype: mx.Dtype, on: bool, beta: float | None, noise: float = 2.0
) -> tuple[float, float]:
    """KL without `beta`. The gradient's error is the larger of the two sides'."""
    x, y = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    sides = [mx.array(z).astype(dtype) for z in (3 * x + noise * y, 3 * x)]
    options = _scale_and_cap(on)

    def divergence(*sides: mx.array) -> mx.array:
        pair = (Logits(side, None, **options) for side in sides)
        return kl_div(*pair) if beta is None else js_div(*pair, beta=beta)

    (value,), grads = mx.vjp(divergence, sides, [mx.ones(shape[0])])
    (log_q, _, q_slope), (log_p, _, p_slope) = (_log_softmax(to_numpy(z), **options) for z in sides)
    q, p = np.exp(log_q), np.exp(log_p)
    log_m = log_q if beta is None else np.log(beta * p + (1 - beta) * q)
    q_kl, p_kl = ((np.exp(z) * (z - log_m)).sum(1, keepdims=True) for z in (log_q, log_p))
    want, d_q, d_p = p_kl, q - p, p * (log_p - log_m - p_kl)
    if beta is not None:
        want = beta * p_kl + (1 - beta) * q_kl
        d_q, d_p = (1 - beta) * q * (log_q - log_m - q_kl), beta * d_p
    errors = _error(grads[0], q_slope * d_q), _error(grads[1], p_slope * d_p)
    return _error(value[:, None], want), float(np.max(errors))


def _scale_and_cap(on: bool) -> dict[str, Any]:
    return {"scale": OPTIONS["logit_scale"], "softcap": OPTIONS["softcap"]} if on else {}


def _log_softmax(
    logits: np.ndarray, scale: float = 1.0, softcap: float | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log-probabilities, the logsumexp and dz / dlogits."""
    z, slope = scale * logits, np.array(scale)
    if softcap is not None:
        z, slope = softcap * np.tanh(z / softcap), slope / np.cosh(z / softcap) ** 2
    lse = np.log(np.exp(z).sum(1, keepdims=True))
    return z - lse, lse, slope


def float64(
    logits: np.ndarray,
    targets: np.ndarray,
    class_weights: np.ndarray | float = 1.0,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss and gradient, from the definition."""
    log_p, lse, slope = _log_softmax(logits, logit_scale, softcap)
    one_hot = targets[:, None] == np.arange(logits.shape[1])
    q = class_weights * ((1 - label_smoothing) * one_hot + label_smoothing / logits.shape[1])
    loss = z_loss * lse[:, 0] ** 2 - (q * log_p).sum(1)
    grad = slope * ((q.sum(1, keepdims=True) + 2 * z_loss * lse) * np.exp(log_p) - q)
    return loss * (targets >= 0), grad * (targets >= 0)[:, None]


def _error(got: mx.array, want: np.ndarray) -> float:
    """The largest error, relative to the largest value in its row."""
    largest = np.abs(want).max(-1, keepdims=True)
    return float((np.abs(to_numpy(got) - want) / np.maximum(largest, 1e-30)).max())
