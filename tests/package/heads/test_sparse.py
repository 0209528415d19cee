"""Tests the option `sparse_gradient`.

It keeps the classes that have most of a chunk's gradient, and replaces the rest by their mean.
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_xent
from mlx_xent import Logits, cross_entropy, js_div, kl_div, lm, map_logits, token_stats

from ..support import enabled as toy
from ..support.compare import assert_near, to_numpy
from ..support.module_heads import wrap

pytestmark = pytest.mark.usefixtures("tuned")

ROWS, CHUNK_ROWS, SIZE, CLASSES, SHARE = 48, 24, 64, 512, 1 / 8


def problem(kind="dense", dtype=mx.float32):
    """A few classes are likely in every row, as in a language."""
    head = nn.Linear(SIZE, CLASSES)
    head.bias = -2 * mx.log(1.0 + mx.random.permutation(CLASSES))
    hidden = mx.random.normal((ROWS, SIZE)).astype(dtype)
    head.set_dtype(dtype)
    head = head.to_quantized() if kind == "4-bit" else head
    return hidden, head, mx.random.randint(0, CLASSES, (ROWS,))


def logits(hidden, head, share=SHARE, **options):
    size = CHUNK_ROWS * CLASSES * hidden.itemsize
    return Logits(hidden, head, max_logit_bytes=size, sparse_gradient=share, **options)


def reference(hidden, head, targets, factors):
    """The exact gradient and the sparse one, in float64."""
    w = mx.dequantize(head.weight, head.scales, head.biases) if "scales" in head else head.weight
    w = to_numpy(w)
    z = to_numpy(hidden) @ w.T + to_numpy(head.bias)
    dz = np.exp(z) / np.exp(z).sum(1, keepdims=True) - np.eye(CLASSES)[np.array(targets)]
    dz, parts = dz * factors[:, None], []
    for chunk in np.split(dz, ROWS // CHUNK_ROWS):
        size = np.abs(chunk).max(0)
        rest, kept = np.split(np.argsort(size), [-int(SHARE * CLASSES)])
        mean = size[rest] @ w[rest] / size[rest].sum()
        parts.append(chunk[:, kept] @ w[kept] + np.outer(chunk[:, rest].sum(1), mean))
    return dz @ w, np.concatenate(parts)


LOSSES = {
    "cross_entropy": cross_entropy,
    "token_stats": lambda z, targets: -token_stats(z, targets).logprob,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", ["dense", "4-bit"])
@pytest.mark.parametrize("precompute", ["hidden", "none"])
def test_a_sparse_gradient_matches_its_definition_in_float64(name, kind, precompute):
    hidden, head, targets = problem(kind)
    signs = np.where(np.arange(ROWS) % 3, 1.0, -1.0)

    def loss(x, share):
        losses = LOSSES[name](logits(x, head, share, precompute=precompute), targets)
        return (losses * mx.array(signs, mx.float32)).sum()

    (value, grad), (exact_value, _) = (mx.value_and_grad(loss)(hidden, s) for s in (SHARE, None))
    exact, want = reference(hidden, head, targets, signs)
    assert value == exact_value
    assert_near(grad, want, 1e-5)
    assert 1e-4 < np.linalg.norm(want - exact) / np.linalg.norm(exact) < 1e-2


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_sparse_gradient_in_half_precision_is_close_to_float64(dtype):
    hidden, head, targets = problem(dtype=dtype)
    grad = mx.grad(lambda x: cross_entropy(logits(x, head), targets).sum())(hidden)
    assert_near(grad, reference(hidden, head, targets, np.ones(ROWS))[1], 4 * mx.finfo(dtype).eps)


@pytest.mark.parametrize("wrapper", [None, "LoRA", "DoRA"])
def test_sparse_gradient_leaves_a_trained_heads_own_gradient_exact(wrapper):
    hidden, head, targets = problem()
    head = wrap(head, wrapper) if wrapper else head

    def gradients(share):
        loss = lambda: cross_entropy(logits(hidden, head, share), targets).mean()  # noqa: E731
        return nn.value_and_grad(head, loss)()

    toy.assert_same(gradients(SHARE), gradients(None), 0)


@pytest.mark.parametrize(
    "read",
    [
        lambda z, t, other: kl_div(z, other),
        lambda z, t, other: js_div(z, other),
        lambda z, t, other: cross_entropy(z, t, label_smoothing=0.1),
        lambda z, t, other: cross_entropy(z, mx.softmax(other, -1)),
        lambda z, t, other: token_stats(z, t).entropy,
        lambda z, t, other: map_logits(lambda x: x.square().mean(-1), z),
        lambda z, t, other: z.logsumexp(-1),
        lambda z, t, other: cross_entropy(z.replace(sparse_gradient=1), t),
    ],
)
def test_sparse_gradient_leaves_all_but_a_targets_log_probability_exact(read):
    hidden, head, targets = problem()
    other = mx.random.normal((ROWS, CLASSES))
    gradient = mx.grad(lambda x, share: read(logits(x, head, share), targets, other).sum())
    assert mx.array_equal(gradient(hidden, SHARE), gradient(hidden, None))


def test_enable_and_lm_loss_pass_sparse_gradient_on():
    model, lengths = toy.Model(), mx.array([[0, 9]] * 3)

    def gradient(loss):
        return nn.value_and_grad(model, loss)()[1]["norm"]["weight"]

    def by_hand(share):
        z = Logits(model.hidden(toy.INPUTS), model.head, max_logit_bytes=toy.CHUNK)
        return cross_entropy(z.replace(sparse_gradient=share), toy.TARGETS, reduction="mean")

    want, options = gradient(lambda: by_hand(SHARE)), {"max_logit_bytes": toy.CHUNK}
    assert not mx.allclose(want, gradient(lambda: by_hand(None)), atol=1e-4)
    found = gradient(
        lambda: lm.loss(model, toy.TOKENS, lengths, sparse_gradient=SHARE, **options)[0]
    )
    toy.assert_same(found, want)
    with toy.enabled():
        mlx_xent.enable(sparse_gradient=SHARE)
        found = gradient(lambda: nn.losses.cross_entropy(model(toy.INPUTS), toy.TARGETS).mean())
        inherited = gradient(lambda: lm.loss(model, toy.TOKENS, lengths)[0])
    toy.assert_same([found, inherited], [want, want])


def test_a_long_chunk_gets_the_sparse_gradient_of_shorter_ones():
    hidden, head = mx.random.normal((1024, SIZE)), problem()[1]
    targets = mx.random.randint(0, CLASSES, (1024,))

    def loss(x, rows):
        z = Logits(x, head, max_logit_bytes=rows * CLASSES * 4, sparse_gradient=SHARE)
        return cross_entropy(z, targets).sum()

    toy.assert_same(*(mx.grad(loss)(hidden, rows) for rows in (1024, 512)))


@pytest.mark.parametrize("share", [0, -0.5, 8, float("nan"), True, "1/8"])
def test_a_sparse_gradient_that_is_not_a_share_is_refused(share):
    with pytest.raises(ValueError, match="sparse_gradient"):
        logits(*problem()[:2], share)
    with pytest.raises(ValueError, match="sparse_gradient"):
        mlx_xent.enable(sparse_gradient=share)
