"""Tests how a `Logits` is made, indexed and given to a loss, against PyTorch in float64."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import Logits, cross_entropy

from ..support.compare import assert_near
from ..support.reference import problem, to_torch, torch_loss
from .small_head import CLASSES, ROWS, SIZE, SMALL, arrays, capped, compare


def test_logits_has_the_shape_parts_and_values_that_it_was_given():
    hidden, weight = arrays()
    bias = mx.arange(CLASSES) / 9
    logits = Logits(hidden, weight, bias, scale=2, softcap=3)
    assert (logits.shape, logits.ndim, logits.dtype) == ((*ROWS, CLASSES), 3, mx.float32)
    assert mx.array_equal(logits.hidden, hidden) and mx.array_equal(logits.head, weight)
    z = to_torch(hidden) @ to_torch(weight).T + to_torch(bias)
    assert_near(logits.array(), capped(z, 2, 3), 1e-6)
    assert_near((0.5 * logits / 4).array(), capped(z, 2, 3) / 8, 1e-6)
    assert_near(logits.replace(softcap=None).array(), 2 * z, 1e-6)
    assert_near(Logits(hidden, None, scale=2).array(), 2 * to_torch(hidden), 1e-6)


@pytest.mark.parametrize(
    "index",
    [1, np.s_[:, 2:], np.s_[-1, ::2, :], np.s_[..., 1:, :], np.s_[None, :2], ..., np.s_[1, 2]],
)
def test_indexed_logits_give_the_loss_and_gradients_of_those_rows(tuned, index):
    hidden, weight = arrays()
    targets = problem((*ROWS, CLASSES))[1][..., None][index][..., 0]
    compare(
        lambda h, w: cross_entropy(Logits(h, w, **SMALL)[index] / 2, targets, reduction="sum"),
        lambda h, w: torch_loss((h @ w.T)[index] / 2, to_torch(targets), reduction="sum"),
        hidden,
        weight,
    )


def test_indexing_keeps_an_adapters_dropout():
    lora = pytest.importorskip("mlx_lm.tuner.lora")
    head = lora.LoRALinear(SIZE, CLASSES, dropout=0.5)
    head.lora_b = mx.random.normal(head.lora_b.shape)
    logits, rows = Logits(arrays()[0], head), mx.array([2, 0])
    assert_near(logits[rows, 1:].array(), to_torch(logits.array()[rows, 1:]), 1e-6)


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"logit_scale": 0.0}])
@pytest.mark.parametrize("stored", [False, True])
def test_the_scale_and_cap_of_a_loss_come_after_those_of_the_logits(lazy_backend, stored, options):
    hidden, weight = arrays()
    targets = problem((*ROWS, CLASSES))[1]
    options = {"logit_scale": -1.5, "reduction": "mean"} | options

    def ours(h, w):
        given = (h @ w.T, None) if stored else (h, w)
        logits = Logits(*given, scale=2, softcap=5, precompute="all", **SMALL)
        return cross_entropy(logits, targets, **options)

    def exact(h, w):
        return torch_loss(capped(h @ w.T, 2, 5), to_torch(targets), **options)

    compare(ours, exact, hidden, weight)


def test_logits_keeps_the_arrays_that_it_was_made_from():
    hidden, head = arrays()[0], nn.Linear(SIZE, CLASSES)
    want = to_torch(head(hidden))
    logits = Logits(hidden, head)
    hidden *= 2
    head.weight[0] = 5
    head.bias = head.bias + 1
    logits.hidden[0] = 0
    assert_near(logits.array(), want, 1e-6)
    with pytest.raises(AttributeError, match="scale|set attribute"):
        logits.scale = 2


def test_later_edits_of_targets_and_weights_do_not_reach_the_backward_pass(tuned):
    hidden, weight = arrays()

    def ours(h):
        targets, weights = problem((*ROWS, CLASSES))[1], mx.ones(ROWS)
        loss = cross_entropy(Logits(h, weight), targets, weights).sum()
        targets[:2], weights[:] = -100, 7
        return loss

    targets = to_torch(problem((*ROWS, CLASSES))[1])
    compare(ours, lambda h: torch_loss(h @ to_torch(weight).T, targets).sum(), hidden)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0}, "scale is 0"),
        ({"softcap": -1}, "softcap is -1"),
        ({"precompute": True}, "precompute is True"),
        ({"group": 2}, "group is a int"),
        ({"bias": None}, "bias is not an option"),
    ],
)
def test_replace_refuses_a_bad_option_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        Logits(*arrays()).replace(**options)


@pytest.mark.parametrize("precompute", ["none", "hidden"])
@pytest.mark.parametrize(("dtype", "cotangent"), [(mx.float32, mx.inf), (mx.float16, 1e11)])
def test_an_ignored_rows_cotangent_may_be_anything(tuned, dtype, cotangent, precompute):
    hidden, weight = (x.astype(dtype) for x in arrays())
    targets = problem((*ROWS, CLASSES))[1]
    cotangents = mx.where(targets == -100, cotangent, 1.0)

    def losses(hidden):
        return cross_entropy(Logits(hidden, weight, precompute=precompute), targets)

    exact = to_torch(hidden, grad=True)
    torch_loss(exact @ to_torch(weight).T, to_torch(targets)).sum().backward()
    assert_near(mx.vjp(losses, [hidden], [cotangents])[1][0], exact.grad, 2**-9)
