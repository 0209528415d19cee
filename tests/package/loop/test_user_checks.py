"""Tests the checks on a user's row function, which may draw, change, capture or differentiate.

Each function here has to get the right gradient, an error or NaN.
"""

import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import Logits, cross_entropy, map_logits

from ..support.compare import WRAPS, assert_near, to_numpy
from ..support.enabled import CHUNK, INPUTS, TARGETS, Model, assert_same
from ..support.graphs import primitives

pytestmark = pytest.mark.usefixtures("tuned")

ROWS, SIZE, CLASSES = 24, 32, 200


@pytest.mark.parametrize("precompute", ["none", "hidden"])
@pytest.mark.parametrize(
    "draw", [mx.random.categorical, lambda z: mx.array(np.random.randint(CLASSES, size=len(z)))]
)
def test_a_row_function_that_draws_never_gets_another_draws_gradient(draw, precompute):
    """The on-policy ratio is 1 whatever is drawn, so its value cannot tell."""
    hidden, weight = mx.random.normal((ROWS, SIZE)), mx.random.normal((CLASSES, SIZE)) / 9

    def sample(z):
        log_p = -cross_entropy(z, actions := mx.stop_gradient(draw(z)))
        return mx.exp(log_p - mx.stop_gradient(log_p)), actions

    def loss(hidden):
        ratios, actions = map_logits(sample, Logits(hidden, weight, precompute=precompute))
        return ratios.sum(), actions

    if precompute == "none" and draw is mx.random.categorical:
        with pytest.raises(ValueError, match="draws random numbers.*pass it as a row"):
            mx.value_and_grad(loss)(hidden)
        return
    (_, actions), grad = mx.value_and_grad(loss)(hidden)
    if precompute == "none":  # Only the second pass shows that NumPy has drawn.
        assert mx.isnan(grad).all()
    else:
        want = mx.grad(lambda h: -nn.losses.cross_entropy(h @ weight.T, actions).sum())(hidden)
        assert_near(grad, to_numpy(want), 1e-5)


@pytest.mark.parametrize("generator", ["a key of its own", "numpy"])
@pytest.mark.parametrize("wrap", ["eager", "compiled"])
def test_a_row_function_that_hides_its_draws_gets_nan_gradients(generator, wrap):
    hidden, weight = mx.random.normal((ROWS, SIZE)), mx.random.normal((CLASSES, SIZE)) / 9
    keys = map(mx.random.key, range(100))

    def ratio(z):
        if generator == "numpy":
            actions = mx.array(np.random.randint(CLASSES, size=len(z)))
        else:
            actions = mx.stop_gradient(mx.random.categorical(z, key=next(keys)))
        log_p = -cross_entropy(z, actions)
        return mx.exp(log_p - mx.stop_gradient(log_p))

    step = WRAPS[wrap](mx.grad(lambda h: map_logits(ratio, Logits(h, weight)).sum()))
    assert mx.isnan(step(hidden)).all()


def test_a_row_function_that_draws_is_refused_on_a_worker_thread():
    def job():
        noisy = lambda z: (z + mx.random.normal(z.shape)).max(-1)  # noqa: E731
        try:
            mx.grad(lambda h: map_logits(noisy, Logits(h, mx.ones((9, 4)))).sum())(mx.ones((2, 4)))
        except ValueError as error:
            errors.append(str(error))

    errors, worker = [], threading.Thread(target=job)
    worker.start()
    worker.join()
    assert len(errors) == 1 and "draws random numbers" in errors[0]


def test_a_row_function_that_changes_out_of_sight_gets_nan_gradients():
    hidden, weight = mx.random.normal((ROWS, SIZE)), mx.random.normal((CLASSES, SIZE)) / 9
    settings = {"power": 2}

    def loss(hidden):
        total = map_logits(lambda z: (z ** settings["power"]).sum(-1), Logits(hidden, weight)).sum()
        settings["power"] = 4
        return total

    assert mx.isnan(mx.grad(loss)(hidden)).all()


def test_a_derivative_in_a_row_function_is_refused_where_an_eval_could_come():
    model = Model()

    def penalty(z, targets):
        return mx.grad(lambda z: cross_entropy(z, targets).sum())(z).square().sum(-1)

    def ours(x):
        return map_logits(penalty, Logits(x, model.head, max_logit_bytes=CHUNK), TARGETS).sum()

    stored, hidden = lambda x: penalty(model.head(x), TARGETS).sum(), model.hidden(INPUTS)
    with pytest.raises(ValueError, match="a derivative or a checkpoint of its own"):
        mx.grad(ours)(hidden)
    assert_same(ours(hidden), stored(hidden))
    assert_same(mx.compile(mx.grad(ours))(hidden), mx.grad(stored)(hidden))


def test_a_constant_that_a_row_function_captures_costs_no_matmul():
    model, scale = Model(), mx.array(0.5)
    read = lambda x: map_logits(lambda z: (z * scale).logsumexp(-1), Logits(x, model.head))  # noqa: E731
    found = mx.value_and_grad(lambda x: read(x).sum())(model.hidden(INPUTS))
    assert primitives(found).count("Matmul") == 2
