"""The three steps of `mlx_xent.sharded` give the whole loss. Every shard is in one process."""

from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import sharded

from .conftest import slow_in_the_simulator
from .support.compare import assert_loss, assert_near
from .support.reference import (
    every_option,
    probabilities,
    problem,
    to_torch,
    torch_loss,
    torch_options,
)

ROWS, SIZE, CLASSES = (2, 5), 8, 90
SHARDS = list(pairwise([0, 1, 1, 70, 90]))  # one class wide, empty, wide and narrow


def linear(weight, bias):
    layer = nn.Linear(1, 1)
    layer.weight, layer.bias = weight, bias
    return layer


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("kind", "reduction"), [("logits", "none"), ("array", "mean"), ("module", "none")]
)
@slow_in_the_simulator
def test_the_sharded_steps_give_the_loss_and_gradients_of_the_whole_vocabulary(
    backend, kind, reduction, soft
):
    hidden = problem((*ROWS, SIZE))[0] / 3
    weight, bias = problem((CLASSES, SIZE), seed=1)[0] / 3, problem((CLASSES,))[0]
    logits = hidden @ weight.T + bias
    targets = probabilities(logits.shape) if soft else problem(logits.shape)[1]
    options = every_option(ROWS, CLASSES) | {"reduction": reduction}

    def arguments(start, stop):
        mine = targets[..., start:stop] if soft else targets
        extra = options | {"vocab_start": start, "vocab_size": CLASSES}
        if kind == "logits":
            return (logits[..., start:stop], None, mine), extra
        if kind == "module":
            return (hidden, linear(weight[start:stop], bias[start:stop]), mine), extra
        extra |= {"bias": bias[start:stop], "max_logit_bytes": 1000}
        return (hidden, weight[start:stop], mine), extra

    calls = [arguments(*shard) for shard in SHARDS]
    statistics = [sharded.statistics(*args, **extra) for args, extra in calls]
    assert statistics[0].shape == (8, *ROWS)
    loss = sharded.loss(statistics, calls[0][0][2], vocab_size=CLASSES, **options)
    cotangent = mx.random.uniform(shape=loss.shape, key=mx.random.key(0))
    shares, grads = zip(
        *(sharded.gradients(*a, statistics, cotangent=cotangent, **e) for a, e in calls),
        strict=True,
    )

    exact = [to_torch(x, grad=True) for x in (hidden, weight, bias)]
    exact_logits = exact[0] @ exact[1].T + exact[2]
    exact_logits.retain_grad()
    want = torch_loss(exact_logits, to_torch(targets), **torch_options(options))
    want.backward(to_torch(cotangent))
    assert_loss(loss, want)
    if kind == "logits":
        assert_near(mx.concatenate(shares, -1), exact_logits.grad, 1e-5)
        return
    assert_near(sum(shares), exact[0].grad, 1e-5)
    for name, x in ("weight", exact[1]), ("bias", exact[2]):
        assert_near(mx.concatenate([grad[name] for grad in grads]), x.grad, 1e-5)


def halves(logits, targets):
    return [
        sharded.statistics(logits[:, at : at + 2], None, targets, vocab_start=at, vocab_size=4)
        for at in (0, 2)
    ]


def test_the_sharded_loss_merges_extreme_and_invalid_rows_across_shards(backend):
    inf, nan = np.inf, np.nan
    logits = mx.array(
        [[1e20] * 4, [21, 0, -inf, -inf], [0, 0, nan, 0], [nan] * 4, [0] * 4, [inf, 0, 0, 0]]
    )
    targets = mx.array([3, 0, 0, -100, 4, 0])
    loss = sharded.loss(halves(logits, targets), targets, vocab_size=4)
    assert_loss(loss, [np.log(4), np.log1p(np.exp(-21)), nan, 0, nan, nan], atol=0)


def test_the_sharded_loss_is_nan_unless_it_has_each_shard_once_and_their_targets(tuned):
    logits, targets = mx.zeros((3, 4)), mx.arange(3)
    statistics = halves(logits, targets)
    assert mx.isnan(sharded.loss(statistics, targets[::-1], vocab_size=4)).all()
    for wrong in statistics[:1], statistics[1:], statistics[:1] * 2, statistics + statistics[1:]:
        assert mx.isnan(sharded.loss(wrong, targets, vocab_size=4)).all()
    assert_loss(sharded.loss(statistics[::-1], targets, vocab_size=4), [np.log(4)] * 3)


def test_the_sharded_steps_name_a_bad_argument_and_refuse_autodiff(tuned):
    logits, targets = mx.zeros((3, 4)), mx.arange(3)
    statistics = halves(logits, targets)
    with pytest.raises(ValueError, match=r"statistics has shape \(6, 3\)"):
        sharded.loss(statistics[0], targets, vocab_size=4)
    with pytest.raises(ValueError, match=r"statistics has shape \(2, 6, 3\).*\(2, 8, 3\)"):
        sharded.loss(statistics, targets, vocab_size=4, label_smoothing=0.1)
    with pytest.raises(ValueError, match="statistics has shapes"):
        sharded.loss([statistics[0], statistics[1][:, :2]], targets, vocab_size=4)
    with pytest.raises(ValueError, match=r"vocab_start is 1.*\[0, 0\]"):
        sharded.statistics(logits, None, targets, vocab_start=1, vocab_size=4)
    with pytest.raises(ValueError, match="use sharded.gradients"):
        mx.grad(lambda x: sharded.loss(halves(x, targets), targets, vocab_size=4).sum())(logits)
