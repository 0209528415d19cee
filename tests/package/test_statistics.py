"""`token_stats`, `take` and `top_k` match PyTorch in float64, at a bounded cost.

backends/test_backends.py holds their kernels to more edge cases.
"""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch

from mlx_xent import Logits, cross_entropy, take, token_stats, top_k

from .support.compare import WRAPS, assert_gradient, assert_loss, assert_near, to_numpy
from .support.graphs import matmuls
from .support.memory import CHUNK, CLASSES, SIZE, extra_bytes
from .support.reference import problem, to_torch
from .support.softmax_reference import torch_entropy, torch_z

INF, NAN = math.inf, math.nan
OPTIONS = {"scale": 0.7, "softcap": 8.0}


def torch_stats(z, targets):
    """logprob, logsumexp and entropy, stacked, and argmax."""
    counts = targets != -100
    logprob = z.log_softmax(-1).gather(-1, (targets * counts)[..., None])[..., 0]
    return torch.stack([logprob, z.logsumexp(-1), torch_entropy(z)]) * counts, z.argmax(-1) * counts


def head_problem(classes=301):
    """Hidden states (3, 7, 16), a head, targets, and options that make five chunks."""
    _, targets = problem((3, 7, classes))
    options = OPTIONS | {"max_logit_bytes": 5 * classes * 4}
    return mx.random.normal((3, 7, 16)), mx.random.normal((classes, 16)), targets, options


def gradients(function, inputs, cotangent, wrap=WRAPS["eager"]):
    def total(*xs):
        y, extra = wrap(function)(*xs)
        return (y * cotangent).sum(), (y, extra)

    (_, outputs), grads = mx.value_and_grad(total, range(len(inputs)))(*inputs)
    return *outputs, grads


def test_token_stats_of_an_array_match_float64(backend):
    logits, targets = problem((3, 7, 1003), mx.bfloat16)
    targets[0, 1], cotangent = logits[0, 1].argmax(), mx.random.normal((3, 3, 7))

    def function(x):
        *floats, argmax = token_stats(x, targets)
        return mx.stack(floats), argmax

    floats, argmax, grad = gradients(function, [logits], cotangent)
    exact = to_torch(logits, grad=True)
    want, want_argmax = torch_stats(exact, to_torch(targets))
    want.backward(to_torch(cotangent))
    assert (floats.dtype, argmax.dtype) == (mx.float32, mx.int32)
    assert_loss(floats, want)
    assert argmax.tolist() == want_argmax.tolist()
    assert_gradient(grad, exact.grad)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("used", [[0], [1], [2], [0, 2]])
@pytest.mark.parametrize(("precompute", "max_rows"), [("none", None), ("all", 20)])
def test_token_stats_of_a_head_match_float64(lazy_backend, wrap, used, precompute, max_rows):
    hidden, head, targets, options = head_problem()
    cotangent = mx.random.normal((len(used), 3, 7))

    def function(hidden, head):
        logits = Logits(hidden, head, precompute=precompute, **options)
        stats = token_stats(logits, targets, max_rows=max_rows)
        return mx.stack([stats[i] for i in used]), stats.argmax

    floats, argmax, grads = gradients(function, [hidden, head], cotangent, wrap)
    x, w = to_torch(hidden, grad=True), to_torch(head, grad=True)
    want, want_argmax = torch_stats(torch_z(x @ w.T, **OPTIONS), to_torch(targets))
    want[used].backward(to_torch(cotangent))
    assert_loss(floats, want[used], atol=1e-5)
    assert argmax.tolist() == want_argmax.tolist()
    assert_near(grads[0], x.grad, 1e-5)
    assert_near(grads[1], w.grad, 1e-5)


def test_token_stats_without_targets_give_all_but_the_logprob(lazy_backend):
    hidden, head, _, options = head_problem()
    stats = token_stats(Logits(hidden, head, **options))
    z = torch_z(to_torch(hidden) @ to_torch(head).T, **OPTIONS)
    assert stats.logprob is None
    assert_loss(stats.logsumexp, z.logsumexp(-1))
    assert_loss(stats.entropy, torch_entropy(z))
    assert stats.argmax.tolist() == z.argmax(-1).tolist()


LOG_2 = math.log(2)
# Each has logits, a target, and their logprob, logsumexp, entropy and argmax.
EDGES = [
    ([0, 0, -INF], 1, (-LOG_2, LOG_2, LOG_2, 0)),
    ([-INF, 0, 0], 1, (-LOG_2, LOG_2, LOG_2, 1)),
    ([0, -INF, 0], 1, (-INF, LOG_2, LOG_2, 0)),
    ([-INF, 3, -INF], 1, (0, 3, 0, 1)),
    ([1e20, 1e20, 0], 0, (-LOG_2, 1e20, LOG_2, 0)),
    ([-INF, 0, -25], 1, (-math.exp(-25), math.exp(-25), 26 * math.exp(-25), 1)),
    ([NAN, INF, 0], -100, (0, 0, 0, 0)),
    ([0, 1, 2], 3, (NAN, NAN, NAN, -1)),
    ([0, NAN, 2], 2, (NAN, NAN, NAN, -1)),
    ([0, NAN, 2], 1, (NAN, NAN, NAN, -1)),
    ([0, INF, 2], 0, (NAN, NAN, NAN, -1)),
    ([0, INF, 2], 1, (NAN, NAN, NAN, -1)),
    ([-INF, -INF, -INF], 1, (NAN, -INF, NAN, -1)),
]


def test_token_stats_have_the_defined_values_in_edge_cases(backend):
    logits, targets, want = zip(*EDGES, strict=True)
    stats = token_stats(mx.array(logits), mx.array(targets))
    np.testing.assert_allclose(np.stack([to_numpy(x) for x in stats], 1), want, rtol=1e-5)


def test_token_stats_are_nan_if_more_rows_count_than_max_rows():
    hidden, head, targets, options = head_problem()
    for logits in Logits(hidden, head, **options), hidden @ head.T:
        *floats, argmax = token_stats(logits, targets, max_rows=3)
        assert mx.isnan(mx.stack(floats)).all() and (argmax == -1).all()


def test_token_stats_of_an_array_support_vmap_jvp_and_second_derivatives(lazy_backend):
    (logits, targets), tangent = problem((4, 50)), mx.random.normal((4, 50))

    def entropy(x):
        return token_stats(x, targets).entropy

    def exact(x):
        return torch_stats(x, to_torch(targets))[0][2]

    x, v = to_torch(logits), to_torch(tangent)
    assert_loss(mx.vmap(lambda x, t: token_stats(x, t).entropy)(logits, targets), exact(x))
    want = torch.autograd.functional.jvp(exact, x, v)[1]
    assert_loss(mx.jvp(entropy, [logits], [tangent])[1][0], want)
    second = mx.grad(lambda x: (mx.grad(lambda x: entropy(x).sum())(x) * tangent).sum())(logits)
    assert_near(second, torch.autograd.functional.hvp(lambda x: exact(x).sum(), x, v)[1], 1e-5)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("stored", [False, True])
def test_take_and_top_k_match_float64_in_values_and_gradients(stored, wrap):
    hidden, head, _, options = head_problem()
    indices, cotangent = mx.random.randint(0, 9, (3, 1, 5)), mx.random.normal((2, 3, 7, 5))

    def function(hidden, head):
        logits = Logits(hidden, head, **options)
        logits = logits.array() if stored else logits
        values, classes = top_k(logits, 5)
        return mx.stack([take(logits, indices), values]), classes

    values, classes, grads = gradients(function, [hidden, head], cotangent, wrap)
    x, w = to_torch(hidden, grad=True), to_torch(head, grad=True)
    z = torch_z(x @ w.T, **OPTIONS)
    want = torch.stack([z.gather(-1, to_torch(indices).expand(3, 7, 5)), z.topk(5).values])
    want.backward(to_torch(cotangent))
    assert_loss(values, want, atol=1e-5)
    assert classes.tolist() == z.topk(5).indices.tolist()
    assert_near(grads[0], x.grad, 1e-5)
    assert_near(grads[1], w.grad, 1e-5)


def test_take_and_top_k_of_an_array_support_vmap_and_jvp():
    logits, tangent = mx.random.normal((2, 4, 50))
    want = to_torch(logits).topk(3)
    values, indices = mx.vmap(lambda x: top_k(x, 3))(logits)
    assert_loss(values, want.values)
    assert_loss(mx.vmap(take)(logits, indices), want.values)
    for function in (lambda x: top_k(x, 3)[0]), (lambda x: take(x, indices)):
        (found,) = mx.jvp(function, [logits], [tangent])[1]
        assert_loss(found, to_torch(tangent).gather(-1, want.indices))


@pytest.mark.parametrize("classes", [1, 2, 10, 1003, 20011])
def test_top_k_breaks_ties_by_class(classes):
    logits = mx.round(3 * mx.random.normal((6, classes))).astype(mx.bfloat16)
    logits[0], logits[1], logits[2, -1], logits[3, ::2] = 0, -INF, INF, -INF
    want = to_torch(logits).sort(descending=True, stable=True)
    for k in {1, min(7, classes), classes // 2 + 1, classes}:
        values, indices = top_k(logits, k)
        assert (values.dtype, indices.dtype) == (mx.float32, mx.int32)
        assert values.tolist() == want.values[:, :k].tolist()
        assert indices.tolist() == want.indices[:, :k].tolist()


@pytest.mark.parametrize("at", [0, 500, 1002])
def test_top_k_does_not_hide_a_nan(at):
    logits = mx.random.normal((2, 1003))
    logits[0, at] = NAN
    assert mx.isnan(top_k(logits, 2)[0]).tolist() == [[True, True], [False, False]]


def test_take_outside_the_classes_gives_nan_and_no_gradient():
    logits, indices = mx.array([1, 2, -INF], mx.float16), mx.array([2, 1, -1, 3, 2**32 + 1])
    (values,), (grad,) = mx.vjp(lambda x: take(x, indices), [logits], [mx.ones(5)])
    assert values.dtype == mx.float32
    np.testing.assert_array_equal(values, [-INF, 2, NAN, NAN, NAN])
    assert grad.tolist() == [0, 1, 1]


def test_token_stats_take_and_top_k_of_no_rows_are_empty():
    for logits in mx.zeros((0, 9)), Logits(mx.zeros((0, 4)), mx.zeros((9, 4))):
        stats = token_stats(logits, mx.zeros(0, mx.int32))
        results = [*stats, *top_k(logits, 2), take(logits, mx.zeros((0, 3), mx.int32))]
        mx.eval(results)
        assert [x.shape for x in results] == [(0,)] * 4 + [(0, 2), (0, 2), (0, 3)]


LOGITS, INTEGERS = mx.zeros((2, 5)), mx.zeros((2, 5), mx.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: token_stats(INTEGERS), "logits has dtype"),
        (lambda: token_stats(LOGITS, LOGITS[:1]), r"targets has shape \(1, 5\)"),
        (lambda: token_stats(LOGITS, LOGITS[:, :0]), r"targets has shape \(2, 0\)"),
        (lambda: token_stats(LOGITS, LOGITS), "targets has dtype"),
        (lambda: token_stats(LOGITS, LOGITS[:, 0]), "targets has dtype"),
        (lambda: token_stats(LOGITS, max_rows=-1), "max_rows is -1"),
        (lambda: take(LOGITS, INTEGERS[:, 0]), r"indices has shape \(2,\)"),
        (lambda: take(LOGITS, INTEGERS.T), r"indices has shape \(5, 2\)"),
        (lambda: take(LOGITS, LOGITS), "indices has dtype"),
        (lambda: take(LOGITS[:, :0], INTEGERS), "at least one class"),
        (lambda: top_k(LOGITS, 6), r"k is 6; it needs to be in \[1, 5\]"),
        (lambda: top_k(LOGITS, 2.0), "k is 2.0"),
    ],
)
def test_token_stats_take_and_top_k_name_a_bad_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
@pytest.mark.parametrize(("bonus", "count"), [(0, 2), (0.01, 4)])
def test_token_stats_of_a_frozen_head_take_two_matmuls_or_four_with_an_entropy_bonus(
    lazy_backend, bonus, count, dtype
):
    head = nn.Linear(16, 301, bias=False).freeze()
    head.set_dtype(dtype)
    hidden, targets = mx.random.normal((8, 16), dtype), mx.arange(8)

    def loss(hidden):
        stats = token_stats(Logits(hidden, head), targets)
        reward = stats.logprob + bonus * stats.entropy if bonus else stats.logprob
        return -reward.mean(), stats.entropy, stats.argmax

    outputs, grad = mx.value_and_grad(loss)(hidden)
    assert matmuls(*outputs, grad) == count
    if not bonus:
        want = mx.grad(lambda x: cross_entropy(Logits(x, head), targets).mean())(hidden)
        assert_near(grad, to_numpy(want), 1e-3)


USES = {
    "logprob": lambda z, t: token_stats(z, t).logprob,
    "bonus": lambda z, t: sum(token_stats(z, t)[:3]),
    "take": lambda z, t: take(z, t[:, None]),
    "top_k": lambda z, t: top_k(z, 4)[0],
}


@pytest.mark.parametrize("wrap", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_token_stats_take_and_top_k_keep_at_most_six_chunks_alive(tuned, use, wrap):
    rows = 8 * CHUNK // (4 * CLASSES)

    def total(hidden, head, targets):
        return use(Logits(hidden, head, max_logit_bytes=CHUNK, precompute="hidden"), targets).sum()

    inputs = mx.random.normal((rows, SIZE)), mx.random.normal((CLASSES, SIZE)), mx.arange(rows)
    assert extra_bytes(WRAPS[wrap](mx.value_and_grad(total)), *inputs) < 6 * CHUNK
