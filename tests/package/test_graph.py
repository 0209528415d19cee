"""The behaviour of MLX from which the package tells what a graph is for."""

import mlx.core as mx
import pytest

from mlx_xent.graph import LANDMARK, SOURCE, ancestors, may_need_gradient

TRANSFORMS = {
    "none": (lambda f: f, False),
    "compile": (mx.compile, False),
    "grad": (mx.grad, True),
    "compile of grad": (lambda f: mx.compile(mx.grad(f)), True),
    "grad of compile": (lambda f: mx.grad(mx.compile(f)), True),
}


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_may_need_gradient(transform, evaluated):
    wrap, differentiates = TRANSFORMS[transform]
    constant, argument, answers = mx.ones(3), mx.ones(3), []
    if evaluated:
        mx.eval(constant, argument)

    def function(x):
        candidates = x, mx.tanh(x) * constant, mx.stop_gradient(x)[1:], constant * 2
        answers.extend(may_need_gradient(y, [constant, x]) for y in candidates)
        return x.sum()

    assert wrap(function)(argument).sum().item() == 3
    assert answers == [differentiates, differentiates, False, False]


def test_ancestors():
    x = mx.array([1.0, 2.0])
    y = mx.exp(x)
    assert ancestors(x) == {SOURCE}
    assert ancestors(mx.tanh(y)) == {"Tanh", "Exp", SOURCE}
    assert ancestors(mx.tanh(y), y) == {"Tanh", LANDMARK}
    assert ancestors(y, y) == {LANDMARK}
    assert ancestors(y + x, y) == {"Add", LANDMARK, SOURCE}
    assert ancestors(mx.tanh(y), stop_at="Exp") == {"Tanh", "Exp"}
