"""Tests that a graph of recorded steps replays as the calls that it stands for."""

import gc
import operator
import weakref

import mlx.core as mx
import numpy as np

from mlx_xent.steps import Node, Step, in_order, leaves, reached, replay

from .support.compare import assert_near


def test_a_replay_applies_steps_with_their_constants_and_options_to_any_values():
    x = Node()
    capped = Step(mx.tanh, (Step(mx.divide, (x, 30.0)),))
    total = Step(mx.sum, (Step(mx.subtract, (1.0, capped)),), options={"axis": -1})
    for values in np.arange(6.0).reshape(2, 3), np.full((4, 2), -9.0):
        got = replay(total, {x: mx.array(values, mx.float32)})
        assert_near(got, (1 - np.tanh(values / 30)).sum(-1), 1e-6)


def test_a_shared_step_runs_once_within_a_replay_and_across_replays():
    calls = []

    def double(value):
        calls.append(value)
        return 2 * value

    x = Node()
    doubled, values = Step(double, (x,)), {x: 3}
    assert replay(Step(operator.mul, (doubled, doubled)), values) == 36
    assert replay(Step(operator.neg, (doubled,)), values) == -6
    assert calls == [3]


def test_a_replay_runs_each_step_through_the_function_that_it_is_given():
    x = Node()
    result = Step(operator.neg, (Step(operator.add, (x, "1")),))
    spelled = replay(result, {x: "x"}, lambda step, args: f"{step.name}({', '.join(args)})")
    assert spelled == "neg(add(x, 1))"


def test_each_node_is_listed_once_and_after_its_inputs():
    x, y = Node(), Node()
    inner = Step(operator.add, (x, y))
    outer = Step(operator.mul, (inner, x))
    result = Step(operator.sub, (outer, inner))
    assert in_order(result) == [x, y, inner, outer, result]
    assert leaves(result) == [x, y] and leaves(x) == [x]
    assert result.depth == 3


def test_a_walk_reaches_only_the_inputs_that_it_follows():
    x, y = Node(), Node()
    stopped = Step(mx.stop_gradient, (Step(mx.add, (x, y)),))
    result = Step(mx.multiply, (stopped, x))
    found = reached(result, lambda step: [] if step is stopped else step.inputs)
    assert found == {result, stopped, x}


def test_a_replayed_step_frees_its_arrays_without_the_garbage_collector():
    x, operand = Node(), mx.ones(2)
    step, is_alive = Step(mx.add, (x, operand)), weakref.ref(operand)
    gc.disable()
    try:
        replay(step, {x: 1})
        del step, operand
        assert is_alive() is None
    finally:
        gc.enable()
