"""Tests that MLX's text for Graphviz still tells what the planner has to know of a graph."""

import mlx.core as mx
import pytest

from mlx_xent.compat.arrays import plain_array
from mlx_xent.compat.graph_state import is_evaluated
from mlx_xent.compat.graph_walk import (
    Graph,
    are_behind,
    are_surely_equal,
    has_collective,
    is_same_node,
)

from ..support.process import run_python


def evaluated(*shape):
    x = mx.random.normal(shape)
    mx.eval(x)
    return x


def test_a_graph_shows_the_ops_behind_an_array():
    x = evaluated(3, 3)
    y = mx.exp(x) @ x
    assert Graph(y).op_names() == {"Exp", "Matmul"}
    assert not is_evaluated(y)
    mx.eval(y)
    assert Graph(y).op_names() == set()
    assert Graph(-y).op_names() == {"Negative"}


def test_a_graph_goes_on_through_each_output_of_an_op_with_several():
    x = evaluated(4)
    for part in mx.split(mx.exp(x), 2):
        assert Graph(part).op_names() == {"Exp", "Split"}
        assert Graph(part, [x]).has_marked()


def test_a_marked_array_is_found_only_behind_what_is_made_from_it():
    x, other = evaluated(3), evaluated(3)
    between = mx.exp(x)
    assert Graph(x, [x]).has_marked()
    assert Graph(between + other, [x]).has_marked()
    assert Graph(between + other, [between, between]).has_marked()
    assert not Graph(2 * other, [x, between]).has_marked()
    assert not Graph(x, [between]).has_marked()
    assert Graph(-other, [between]).op_names() == {"Negative"}


def test_a_barrier_hides_a_marked_array_only_if_it_is_on_every_path():
    x = evaluated(3)
    stopped = mx.stop_gradient(x)
    assert Graph(-stopped, [x]).has_marked()
    assert not Graph(-stopped, [x]).has_marked(unless_behind=["StopGradient"])
    assert Graph(stopped + x, [x]).has_marked(unless_behind=["StopGradient"])


def test_the_arguments_of_a_trace_can_be_marked():
    found = []

    def function(x, y):
        found.extend([Graph(-x, [x]).has_marked(), Graph(-y, [x]).has_marked()])
        return x

    mx.compile(function)(evaluated(3), evaluated(3))
    assert found == [True, False]


def test_there_can_be_more_arrays_than_mlx_takes_keywords():
    arrays = [mx.array(float(i)) for i in range(3000)]
    results = [-x for x in arrays[::2]]
    assert are_behind(arrays, results) == [True, False] * 1500
    assert Graph(results[-1], arrays).has_marked()
    assert not Graph(results[-1], arrays[1::2]).has_marked()
    assert not has_collective(results)


def test_an_array_that_only_the_cpu_can_hold_can_be_marked():
    wide = mx.array([1.0], mx.float64)
    assert Graph(-wide.astype(mx.float32, stream=mx.cpu), [wide]).has_marked()


def test_a_graph_of_one_rank_has_no_collective():
    assert not has_collective([evaluated(3).sum(), mx.exp(evaluated(3))])


def test_two_objects_are_one_node_only_if_no_op_lies_between_them():
    x = evaluated(3)
    assert is_same_node(x, x)
    assert is_same_node(x, plain_array(x))
    assert not is_same_node(x, mx.stop_gradient(x))
    assert not is_same_node(mx.exp(x), mx.exp(x))


SAME_VIEWS = {
    "itself": lambda x: x,
    "cast": lambda x: x.astype(mx.bfloat16),
    "reshape": lambda x: x.reshape(2, 12),
    "two transposes": lambda x: x.T.T,
    "cast and transposes": lambda x: x.astype(mx.float16).T.T,
}


@pytest.mark.parametrize("view", SAME_VIEWS.values(), ids=SAME_VIEWS)
def test_the_same_view_is_surely_equal_only_if_it_is_of_the_same_array(view):
    x = evaluated(4, 6)
    assert are_surely_equal(view(x), view(x))
    assert not are_surely_equal(view(x), view(evaluated(4, 6)))


# The ops of each pair have the same names, and the text does not show their options.
LOOK_ALIKES = {
    "slices": lambda x: (x[:2], x[2:]),
    "parts": lambda x: mx.split(x, 2),
    "factors": lambda x: (2 * x, 3 * x),
    "casts": lambda x: (x.astype(t).astype(x.dtype) for t in (mx.float16, mx.bfloat16)),
    "square transposes": lambda x: (x.T, x.transpose(0, 1)),
    "reshaped transposes": lambda x: (y.reshape(2, 8) for y in (x.T, x.transpose(0, 1))),
    "transposed reshapes": lambda x: (x.reshape(8, 2).T, x.reshape(2, 8).transpose(0, 1)),
}


@pytest.mark.parametrize("make_pair", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_arrays_that_only_look_alike_are_not_surely_equal(make_pair):
    first, second = make_pair(evaluated(4, 4))
    assert not are_surely_equal(first, second)
    assert not mx.array_equal(first, second)


LONG_CHAIN = """
import mlx.core as mx
from mlx_xent.compat.graph_walk import Graph
first = last = mx.array([1.0])
for _ in range(100_000):
    last = -last
graph = Graph(last, [first])
print(graph.op_names(), graph.has_marked())
"""


def test_a_chain_of_a_hundred_thousand_ops_does_not_overflow_the_stack():
    assert run_python(LONG_CHAIN).stdout.strip() == "{'Negative'} True"
