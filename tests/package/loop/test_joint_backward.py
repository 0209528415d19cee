"""Tests that several reads of one `Logits` stay accurate where their gradients all but cancel."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_xent import Logits, map_logits, nll_loss, take, token_stats

from ..support.compare import WRAPS, to_numpy

ROWS, SIZE, CLASSES = 24, 32, 200
TARGETS = mx.arange(ROWS) * 3
TWICE = mx.array([*range(ROWS), 0, 5])
BOTH = mx.random.permutation(2 * ROWS, key=mx.random.key(0)) // 2


def gathered(z, targets=TARGETS):
    return take(z, targets[:, None])[:, 0]


def widened(z):
    z = z.astype(mx.float32)
    return z.logsumexp(-1) - mx.take_along_axis(z, TARGETS[:, None], -1)[:, 0]


def read_twice(z):
    z = z.astype(mx.float32)
    return z.logsumexp(-1) - gathered(z)


def with_row_functions(z):
    lse = map_logits(lambda x: x.logsumexp(-1), z.astype(mx.float32))
    return lse - gathered(z)


# Each is the sum of the rows' cross-entropies.
LOSSES = {
    "statistics": lambda z: token_stats(z).logsumexp - gathered(z),
    "meeting later": lambda z: mx.exp(mx.log(token_stats(z).logsumexp.sum())) - gathered(z).sum(),
    "methods": lambda z: (w := z.astype(mx.float32)).logsumexp(-1) + nll_loss(w, TARGETS),
    "a cast each": lambda z: z.astype(mx.float32).logsumexp(-1) - gathered(z.astype(mx.float32)),
    "other rows": lambda z: token_stats(z).logsumexp - gathered(z[::-1], TARGETS[::-1]),
    "rows in parts": lambda z: (
        token_stats(z[:9]).logsumexp.sum() + token_stats(z[9:]).logsumexp.sum() - gathered(z).sum()
    ),
    "a row twice": lambda z: token_stats(z[TWICE]).logsumexp[:ROWS] - gathered(z),
    "every row twice": lambda z: (
        (token_stats(z[BOTH]).logsumexp - gathered(z[BOTH], TARGETS[BOTH])) / 2
    ),
    "one read is stored": widened,
    "rounded on the way": lambda z: widened((z.astype(mx.float32) + 0).astype(z.dtype)),
    "a cast on the way": lambda z: read_twice((z.astype(mx.float32) + 0).astype(z.dtype)),
    "stored": lambda z: read_twice(Logits(z.array(), None)),
    "a row function": with_row_functions,
}


def confident(dtype):
    """Each target has about 99% of its row, and the logits are exact in half precision."""
    weight = mx.sign(mx.random.normal((CLASSES, SIZE)))
    return (weight[TARGETS] * 11 / 32).astype(dtype), weight.astype(dtype)


def errors(loss, dtype, wrap=lambda f: f):
    hidden, weight = confident(dtype)
    x, w = to_numpy(hidden), to_numpy(weight)
    p = np.exp(x @ w.T)
    dz = p / p.sum(-1, keepdims=True) - np.eye(CLASSES)[TARGETS.tolist()]
    grads = mx.grad(wrap(lambda *xs: loss(*xs).sum()), (0, 1))(hidden, weight)
    pairs = zip(map(to_numpy, grads), (dz @ w, dz.T @ x), strict=True)
    return np.array([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs])


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [*((name, "eager") for name in LOSSES), ("statistics", "compiled"), ("methods", "checkpoint")],
)
def test_gradients_that_cancel_are_as_accurate_as_on_stored_logits(tuned, name, wrap, dtype):
    def ours(hidden, weight):
        return LOSSES[name](Logits(hidden, weight, max_logit_bytes=8 * CLASSES * 2))

    stored = errors(lambda hidden, weight: widened(hidden @ weight.T), dtype)
    assert (errors(ours, dtype, WRAPS[wrap]) < 1.5 * stored).all()


@pytest.mark.parametrize("loss", [read_twice, widened])
@pytest.mark.parametrize("head", [mx.bfloat16, mx.float32])
@pytest.mark.parametrize("shape", [(), (2, 1, 1), (CLASSES,), (2, 1, CLASSES)])
def test_an_operands_gradient_is_accurate_where_reads_cancel(tuned, shape, head, loss):
    hidden, weight = confident(head)
    z = to_numpy(hidden) @ to_numpy(weight).T
    dz = np.exp(z) / np.exp(z).sum(-1, keepdims=True) - np.eye(CLASSES)[TARGETS.tolist()]
    axes = tuple(i for i, n in enumerate((1, 1, 1, *shape)[-3:]) if n == 1)
    want = (dz * z).reshape(2, -1, CLASSES).sum(axes).reshape(shape)

    def total(gain):
        logits = Logits(hidden.reshape(2, -1, SIZE), weight, max_logit_bytes=8 * CLASSES * 2)
        return loss((logits * gain).reshape(ROWS, CLASSES)).sum()

    got = to_numpy(mx.grad(total)(mx.ones(shape, mx.bfloat16)))
    assert np.linalg.norm(got - want) < 2**-8 * np.linalg.norm(want)


def test_gradients_that_cancel_are_accurate_where_a_learned_bias_meets_a_max(tuned):
    def loss(hidden, weight):
        bias = 0 * hidden[0, 0] + mx.zeros(CLASSES)  # This is differentiated along with `hidden`.
        z = Logits(hidden, weight).astype(mx.float32) + bias
        largest = z.max(-1, keepdims=True)
        lse = (z - largest).exp().sum(-1).log() + largest[:, 0]
        return lse.sum() - gathered(z).sum()

    stored = errors(lambda hidden, weight: widened(hidden @ weight.T), mx.bfloat16)
    assert (errors(loss, mx.bfloat16) < 1.5 * stored).all()


def test_gradients_that_cancel_are_accurate_on_a_slice_of_the_classes(tuned):
    def padded(hidden, weight):
        return widened(Logits(hidden, mx.concatenate([weight] * 3))[:, :CLASSES])

    stored = errors(lambda hidden, weight: widened(hidden @ weight.T), mx.bfloat16)
    assert (errors(padded, mx.bfloat16) < 1.5 * stored).all()


def test_gradients_that_cancel_are_inaccurate_on_two_separate_logits(tuned):
    def apart(hidden, weight):
        return token_stats(Logits(hidden, weight)).logsumexp - gathered(Logits(hidden, weight))

    stored = errors(lambda hidden, weight: widened(hidden @ weight.T), mx.bfloat16)
    assert (errors(apart, mx.bfloat16) > 10 * stored).all()
