"""Tests the probes of whether an array is evaluated or traced. They fail if MLX changes."""

import mlx.core as mx
import pytest

from mlx_xent.compat import graph_state


@pytest.mark.parametrize("transform", [mx.grad, mx.compile, mx.vmap])
def test_is_traced_follows_a_transforms_arguments(transform):
    def total(x):
        y = 2 * x
        assert not graph_state.is_traced(graph_state.untraced({"y": y})["y"] + mx.ones(2))
        assert graph_state.is_traced(y) and graph_state.is_traced(y.argmax())
        return y.sum()

    transform(total)(mx.ones((2, 2)))


def test_is_evaluated_does_not_evaluate():
    def total(x):
        y = 2 * x
        assert not graph_state.is_evaluated(y) and not graph_state.is_evaluated(y)
        z = y + 1
        mx.eval(z)
        assert graph_state.is_evaluated(y)
        return z.sum()

    total(mx.ones(2))
    assert mx.grad(total)(mx.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("transform", "can_evaluate"), [(mx.grad, True), (mx.compile, False), (mx.vmap, False)]
)
def test_only_a_placeholder_cannot_be_evaluated(transform, can_evaluate):
    answers = []

    def total(x):
        answers.append(graph_state.try_to_evaluate(2 * x))
        return x.sum()

    transform(total)(mx.ones((2, 2)))
    assert answers == [can_evaluate]


def test_compilation_is_disabled_for_a_while_and_then_as_it_was():
    calls = []
    count = mx.compile(lambda: calls.append(None))
    with graph_state.compilation_disabled():
        with graph_state.compilation_disabled():
            count()
        count(), count()
    count(), count()
    assert len(calls) == 4
