"""Tests that what a compiled function's Python may change can be put back."""

import random
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten

from mlx_xent.compat.state import save_generators, save_random_key, save_tree


def draws():
    return [mx.random.uniform().item() for _ in range(3)]


def as_lists(tree):
    return [(name, x.tolist()) for name, x in tree_flatten(tree)]


def test_a_restored_key_gives_the_same_draws():
    restore = save_random_key()
    first = draws()
    assert draws() != first
    restore()
    assert draws() == first
    mx.random.seed(5)
    restore()
    assert draws() == first


def test_a_restored_key_reaches_a_compiled_function_that_has_it_as_state():
    draw = mx.compile(lambda: mx.random.split(mx.random.state[0]), inputs=mx.random.state)
    restore = save_tree([mx.random.state])
    first = draw().tolist()
    draws()
    assert draw().tolist() != first
    assert restore()[0] is mx.random.state
    assert draw().tolist() == first


def test_restored_generators_of_python_and_numpy_give_the_same_draws():
    restore = save_generators()
    first = random.random(), np.random.rand()
    restore()
    assert (random.random(), np.random.rand()) == first


def test_a_tree_is_restored_into_its_own_containers_as_often_as_asked():
    items = [mx.array(1), 2]
    entries = {"items": items, "count": mx.array(3)}
    restore = save_tree(entries)
    for _ in range(2):
        items.append(mx.array(4))
        items[0] = mx.array(5)
        entries["count"] += 1
        entries["new"] = entries.pop("items")
        assert restore() is entries
        assert entries["items"] is items
        assert entries == {"items": [1, 2], "count": 3}


class Pair(NamedTuple):
    array: mx.array
    items: list


def test_a_named_tuple_keeps_its_type_and_its_lists():
    items = [mx.array(2)]
    state = [Pair(mx.array(1), items)]
    restore = save_tree(state)
    items.clear()
    state[0] = None
    restore()
    assert type(state[0]) is Pair
    assert state[0].items is items
    assert state == [(1, [2])]


def test_a_model_and_an_optimizer_are_as_before_a_step():
    model, optimizer = nn.Linear(2, 3), optim.Adam(0.1)
    state = [model.state, optimizer.state]
    optimizer.init(model.parameters())
    before = as_lists(state)
    restore = save_tree(state)
    optimizer.update(model, model.parameters())
    assert as_lists(state) != before
    restore()
    assert as_lists([model.state, optimizer.state]) == before
