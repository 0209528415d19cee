"""`token_stats` with several targets in each row matches PyTorch in float64."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch

from mlx_xent import Logits, map_logits, token_stats

from ..support.compare import assert_gradient, assert_loss, assert_near
from ..support.graphs import matmuls
from ..support.memory import CHUNK, CLASSES, SIZE, extra_bytes
from ..support.reference import to_torch
from ..support.softmax_reference import torch_entropy, torch_z

OPTIONS = {"scale": 0.7, "softcap": 8.0}
# These have repeats, padding, and a row that does not count. Padding is gathered from class 0.
IDS = mx.array([[[5, 5, 0], [7, -100, 2], [-100] * 3], [[-100, 0, 0], [1, 2, 3], [9, 9, 9]]])


def reference(z, ids):
    """Return the K log-probabilities, then logsumexp and the entropy, as (..., K + 2)."""
    ids = to_torch(ids)
    counts = ids != -100
    logprob = z.log_softmax(-1).gather(-1, ids * counts) * counts
    others = torch.stack([z.logsumexp(-1), torch_entropy(z)], -1) * counts.any(-1, keepdim=True)
    return torch.cat([logprob, others], -1)


def floats(stats):
    return mx.concatenate([stats.logprob, mx.stack([stats.logsumexp, stats.entropy], -1)], -1)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_several_targets_a_row_of_an_array_match_float64(backend, dtype):
    logits, cotangent = (
        (3 * mx.random.normal((2, 3, 301))).astype(dtype),
        mx.random.normal((2, 3, 5)),
    )
    exact = to_torch(logits, grad=True)
    (want := reference(exact, IDS)).backward(to_torch(cotangent))
    logits[0, 2] = mx.nan
    (got,), (grad,) = mx.vjp(lambda z: floats(token_stats(z, IDS)), [logits], [cotangent])
    assert_loss(got, want)
    assert_gradient(grad, exact.grad)
    argmax = exact.argmax(-1) * (to_torch(IDS) != -100).any(-1)
    assert token_stats(logits, IDS).argmax.tolist() == argmax.tolist()


@pytest.mark.parametrize("max_rows", [None, 5])
@pytest.mark.parametrize("summed", [False, True])
def test_several_targets_a_row_of_a_head_match_float64(lazy_backend, max_rows, summed):
    hidden, weight = mx.random.normal((2, 3, 16)), mx.random.normal((301, 16))
    factors = mx.random.normal((2, 3, 3 if summed else 5))

    def loss(x, w):
        logits = Logits(x, w, max_logit_bytes=2 * 301 * 4, precompute="hidden", **OPTIONS)
        stats = token_stats(logits, IDS, max_rows=max_rows)
        return ((stats.logprob if summed else floats(stats)) * factors).sum()

    value, grads = mx.value_and_grad(loss, (0, 1))(hidden, weight)
    x, w = to_torch(hidden, grad=True), to_torch(weight, grad=True)
    found = reference(torch_z(x @ w.T, **OPTIONS), IDS)[..., : factors.shape[-1]]
    (want := (found * to_torch(factors)).sum()).backward()
    for got, exact in zip((value, *grads), (want, x.grad, w.grad), strict=True):
        assert_near(got, exact, 1e-5)


USES = {
    "the mean": lambda y, p: y.mean(),
    "a KL": lambda y, p: (p.exp() * (p - y)).sum(-1),
    "columns": lambda y, p: y[..., 0] * p[..., 1] + y[:, :, -1] + p[..., 0],
    "slices": lambda y, p: (y[..., 1:] + p[..., 1:]) * y[..., :2],
    "a stride": lambda y, p: (y[..., ::2] + p[..., :1]).sum(-1),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_nan_in_an_ignored_row_reaches_no_loss_built_on_several_targets(tuned, name, dtype):
    """An expression of the log-probabilities becomes a new read, where `p` gets its gradient."""
    arrays = [mx.random.normal(shape).astype(dtype) for shape in [(2, 3, 16), (301, 16)]]
    arrays.append(mx.random.normal((2, 3, 3)))
    x, w, p = exact = [to_torch(a, grad=True) for a in arrays]
    (want := USES[name](reference(x @ w.T, IDS)[..., :3], p).sum()).backward()
    arrays[0][0, 2] = mx.nan

    def loss(x, w, p):
        logits = Logits(x, w, max_logit_bytes=2 * 301 * 4, precompute="hidden")
        return USES[name](token_stats(logits, IDS).logprob, p).sum()

    value, grads = mx.value_and_grad(loss, (0, 1, 2))(*arrays)
    tolerance = 1e-5 if dtype == mx.float32 else 2**-6
    assert_near(value, want, tolerance)
    for got, a in zip(grads, exact, strict=True):
        assert_near(got, torch.zeros_like(a) if a.grad is None else a.grad, tolerance)


def test_a_top_k_gradient_that_all_but_cancels_is_rounded_once(lazy_backend):
    """A top-k KL between a student and a teacher that nearly agree."""
    logits = (6 * mx.random.normal((8, 301))).astype(mx.bfloat16)
    ids = mx.argsort(-logits, -1)[:, :32]
    p = mx.take_along_axis(mx.softmax(1.01 * logits.astype(mx.float32), -1), ids, -1)
    grad = mx.grad(lambda z: -(p * token_stats(z, ids).logprob).sum())(logits)
    exact = to_torch(logits, grad=True)
    (-to_torch(p) * reference(exact, ids)[:, :32]).sum().backward()
    assert_near(grad, exact.grad, 2**-8)


def test_one_target_outside_the_classes_makes_its_whole_row_nan(lazy_backend):
    ids = mx.array([[1, 2], [1, 301], [-1, 2]])
    function = lambda z: floats(token_stats(z, ids))  # noqa: E731
    (found,), (grad,) = mx.vjp(function, [mx.ones((3, 301))], [mx.ones((3, 4))])
    for x in found, grad:
        assert mx.isfinite(x[0]).all() and mx.isnan(x[1:]).all()


def test_several_targets_of_an_array_support_vmap_jvp_and_second_derivatives(lazy_backend):
    logits, tangent = 2 * mx.random.normal((2, 2, 3, 50))
    x, v = to_torch(logits), to_torch(tangent)
    function, exact = lambda z: floats(token_stats(z, IDS)), lambda z: reference(z, IDS)
    assert_loss(mx.vmap(lambda z, ids: floats(token_stats(z, ids)))(logits, IDS), exact(x))
    assert_near(
        mx.jvp(function, [logits], [tangent])[1][0],
        torch.autograd.functional.jvp(exact, x, v)[1],
        1e-5,
    )
    second = mx.grad(lambda z: (mx.grad(lambda z: function(z).sum())(z) * tangent).sum())(logits)
    assert_near(second, torch.autograd.functional.hvp(lambda z: exact(z).sum(), x, v)[1], 1e-5)


PER_ROW = {
    "a sum": lambda z, ids: (token_stats(z, ids).logprob * 0.5).sum(-1),
    "the mean": lambda z, ids: token_stats(z, ids).logprob.mean(),
    "two sums": lambda z, ids: (y := token_stats(z, ids).logprob).sum(-1) - y.exp().sum(-1).log(),
    "columns": lambda z, ids: (y := token_stats(z, ids).logprob)[:, 0] + 0.3 * y[..., -1],
    "a slice": lambda z, ids: token_stats(z, ids).logprob[..., 1:].sum(-1),
    "map_logits": lambda z, ids: map_logits(lambda z, i: token_stats(z, i).logprob.sum(-1), z, ids),
}


@pytest.mark.parametrize("name", PER_ROW)
def test_several_targets_reduced_to_one_number_a_row_take_two_matmuls_a_chunk(tuned, name):
    head = nn.Linear(SIZE, CLASSES, bias=False).freeze()
    hidden = mx.random.normal((8 * CHUNK // (4 * CLASSES), SIZE))
    ids = mx.random.randint(0, CLASSES, (len(hidden), 4))
    loss = lambda x: PER_ROW[name](Logits(x, head, max_logit_bytes=CHUNK), ids).sum()  # noqa: E731
    assert matmuls(mx.value_and_grad(loss)(hidden)) == 2 * 8
    assert extra_bytes(mx.value_and_grad(loss), hidden) < 4 * CHUNK
