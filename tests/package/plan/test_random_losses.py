"""Tests seeded random losses against stock MLX, for their results and for their work."""

import functools

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from ..support.compare import ROUNDING, to_numpy
from ..support.enabled import assert_same, both
from ..support.planned import ONE_ROW, make_model, make_step, on_both, with_work
from ..support.random_losses import RandomLoss, random_batch
from ..support.seeds import seeds

# On the CPU each compiled loss runs the C++ compiler several times, so most of those are slow.
MANY = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(100, 130)]


def steps(loss, seed, counts, compiled=False, dtype=mx.float32, rounded_to=None):
    """Return each step's results and work. The seed tells whether to train, and what."""
    print(loss.source)
    models = make_model(trained=seed % 2 == 1), make_model(seed=1)
    for model in models:
        model.set_dtype(rounded_to or dtype)
        model.set_dtype(dtype)
    function = loss.function()
    if seed % 5 == 4:
        step = functools.partial(function, *models)
        step = mx.compile(step) if compiled else step
    else:
        step = make_step(models[0], lambda m, *batch: function(m, models[1], *batch), compiled)
    return [with_work(step(*random_batch(count, i))) for i, count in enumerate(counts)]


@pytest.mark.parametrize("seed", [seed for seed in range(30) if seed % 5 != 4])
@pytest.mark.usefixtures("hooked_compiled_calls")
def test_a_random_weighted_sum_takes_at_most_stocks_matmuls_on_the_rows_that_count(seed):
    counts = 4, 7
    got, want, work, stock_work = on_both(lambda: steps(RandomLoss(seed, "linear"), seed, counts))
    assert_same(got, want)
    for count, ours, stocks in zip(counts, work, stock_work, strict=True):
        assert ours <= stocks * count


@pytest.mark.parametrize("seed", [1, 4, *MANY])
@pytest.mark.usefixtures("hooked_compiled_calls")
def test_a_compiled_random_weighted_sum_takes_at_most_stocks_matmuls_on_its_bound(seed):
    run = functools.partial(steps, RandomLoss(seed, "linear"), seed, (4, 4, 3), compiled=True)
    got, want, work, stock_work = on_both(run)
    assert_same(got, want)
    for ours, stocks in zip(work, stock_work, strict=True):
        assert ours <= stocks * 4


@pytest.mark.parametrize("seed", seeds(20, 40))
def test_any_random_loss_gives_stocks_results(seed):
    loss = RandomLoss(seed, "any", may_evaluate=True)
    got, want, _, _ = on_both(lambda: steps(loss, seed, (5, 16)), 12 * ONE_ROW)
    assert_same(got, want)


# These would give mx.compile equal chains of ops to merge, at which it can fail.
WITH_EQUAL_OPS = [pytest.param(seed, marks=pytest.mark.slow) for seed in (170, 306, 899)]


@pytest.mark.parametrize("seed", [41, *MANY, *WITH_EQUAL_OPS])
def test_any_compiled_random_loss_gives_stocks_results(seed):
    run = functools.partial(steps, RandomLoss(seed, "any"), seed, (4, 3, 6, 13), compiled=True)
    got, want, _, _ = on_both(run, 12 * ONE_ROW)
    assert_same(got, want)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 7])
def test_in_half_precision_a_random_loss_has_gradients_about_as_accurate_as_stocks(seed, dtype):
    run = functools.partial(steps, RandomLoss(seed, "linear"), seed, [9])
    results = *both(lambda: run(dtype=dtype), 6 * ONE_ROW), run(rounded_to=dtype)
    gradients = [tree_flatten(result[0][0][1]) for result in results]
    for named in zip(*gradients, strict=True):
        got, stocks, exact = (to_numpy(x) for _, x in named)
        error, stocks_error = np.linalg.norm(got - exact), np.linalg.norm(stocks - exact)
        assert error <= 1.5 * stocks_error + ROUNDING[dtype][0] * np.linalg.norm(exact)
