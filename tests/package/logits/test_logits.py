"""`Logits` as a value, and `map_logits`, against PyTorch in float64."""

from collections import namedtuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch

from mlx_xent import Logits, cross_entropy, map_logits

from ..support.compare import assert_near
from ..support.reference import problem, to_torch, torch_loss

ROWS, SIZE, CLASSES = (3, 7), 16, 53
SMALL = {"max_logit_bytes": 4 * CLASSES * 4}


def arrays(size=SIZE, seed=0):
    return problem((*ROWS, size), seed=seed)[0] / 3, problem((CLASSES, size), seed=seed + 1)[0] / 4


def capped(z, scale, softcap):
    return softcap * torch.tanh(scale * z / softcap)


def compare(ours, exact, *inputs, wrap=lambda f: f):
    """A scalar function of some arrays, and all its gradients."""
    value, grads = wrap(mx.value_and_grad(lambda xs: ours(*xs)))(list(inputs))
    tensors = [to_torch(x, grad=True) for x in inputs]
    (want := exact(*tensors)).backward()
    assert_near(value, want, 1e-5)
    for grad, x in zip(grads, tensors, strict=True):
        assert_near(grad, x.grad, 1e-5)


def test_its_members():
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
def test_indexing(tuned, index):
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
def test_the_losss_scale_and_cap_come_after_its_own(lazy_backend, stored, options):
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


def test_it_keeps_the_arrays_that_it_was_made_from():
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


def test_later_edits_do_not_reach_the_backward_pass(tuned):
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
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Logits(*arrays()).replace(**options)


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("precompute", ["none", "all"])
def test_map_logits_is_differentiable_in_every_row(tuned, precompute, wrap):
    def row(z, other, factor):
        return (z * z * other).sum(-1) * factor[:, 0], z[:, :2] * factor

    def total(first, second):
        return (first * first).sum() + second.sum()

    def ours(h, w, h2, w2, factor):
        logits = Logits(h, w, scale=0.5, softcap=2, precompute=precompute, **SMALL)
        return total(*map_logits(row, logits, Logits(h2, w2), factor))

    def exact(h, w, h2, w2, factor):
        rows = capped(h @ w.T, 0.5, 2), h2 @ w2.T, factor
        return total(*row(*(x.flatten(0, 1) for x in rows)))

    compare(ours, exact, *arrays(), *arrays(8, seed=5), problem((*ROWS, 2))[0], wrap=wrap)


@pytest.mark.parametrize("precompute", ["none", "hidden"])
@pytest.mark.parametrize("first", ["float", "matrix", "integer"])
def test_map_logits_differentiates_what_the_function_captures(tuned, first, precompute):
    def row(z, temperature):
        value = ((z / temperature) ** 2).sum(-1)
        outputs = {"float": [], "matrix": [z[:, :2]], "integer": [z.argmax(-1)]}
        return [*outputs[first], value]

    def ours(h, w, temperature):
        logits = Logits(h, w, precompute=precompute, **SMALL)
        return map_logits(lambda z: row(z, temperature), logits)[-1].sum()

    compare(
        ours, lambda h, w, t: row((h @ w.T).flatten(0, 1), t)[-1].sum(), *arrays(), mx.array(1.5)
    )


def test_map_logits_in_a_loop_whose_variables_move_on(tuned):
    def ours(h, w):
        total, factor = 0, mx.array(1.0)
        for power in 2, 3:
            total += map_logits(lambda z: factor * (z**power).sum(-1), Logits(h, w)).sum()  # noqa: B023
            factor *= 5
        return total

    compare(ours, lambda h, w: ((h @ w.T) ** 2 + 5 * (h @ w.T) ** 3).sum(), *arrays())


def test_a_function_that_changes_out_of_sight_gets_nan_gradients(tuned):
    hidden, weight = arrays()
    settings = {"power": 2}

    def loss(hidden):
        total = map_logits(lambda z: (z ** settings["power"]).sum(-1), Logits(hidden, weight)).sum()
        settings["power"] = 4
        return total

    assert mx.isnan(mx.grad(loss)(hidden)).all()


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


def test_map_logits_returns_what_the_function_does(tuned):
    hidden, weight = arrays()
    stored, Best = hidden @ weight.T, namedtuple("Best", "index value")
    for logits in stored, Logits(hidden, weight, **SMALL):
        best = map_logits(lambda z: Best(z.argmax(-1), z.max(-1)), logits)
        assert mx.array_equal(best.index, stored.argmax(-1))
        assert_near(best.value, to_torch(stored).amax(-1), 1e-6)
        assert map_logits(lambda z: z[:, :4], logits).shape == (*ROWS, 4)


def test_map_logits_rejects_what_is_not_a_row_per_row():
    logits = Logits(*arrays())
    with pytest.raises(ValueError, match=r"fn's result has shape \(\).*\(21, \.\.\.\)"):
        map_logits(lambda z: z.sum(), logits)
    with pytest.raises(ValueError, match="fn's result is a dict"):
        map_logits(lambda z: {"max": z.max(-1)}, logits)
    with pytest.raises(ValueError, match=r"rows\[0\] has shape \(21,\).*\(3, 7\)"):
        map_logits(lambda z, _: z, logits, mx.zeros(21))
    with pytest.raises(ValueError, match=r"rows\[0\] has shape \(3, 6, 53\)"):
        map_logits(lambda z, _: z, logits, logits[:, 1:])
