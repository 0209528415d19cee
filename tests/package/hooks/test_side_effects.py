"""Tests that a compiled step's further traces freeze stock's Python values, and leave no mark."""

import collections
import itertools
import random
import sys
import threading
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from ..support.enabled import assert_same
from ..support.planned import (
    ROWS,
    make_batch,
    make_model,
    make_step,
    masked_loss,
    on_both,
    with_work,
)

pytestmark = pytest.mark.usefixtures("hooked_compiled_calls")

n_calls = 0


def in_a_closure():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return count

    return draw


def in_a_global():
    global n_calls
    n_calls = 0

    def draw():
        global n_calls
        n_calls += 1
        return n_calls

    return draw


def in_an_attribute():
    class Schedule:
        def __init__(self):
            self.settings = SimpleNamespace(weight=1.0)

        def __call__(self):
            self.settings.weight *= 2
            return self.settings.weight

    return Schedule()


def in_a_class():
    class Counter:
        count = 0

        def draw(self):
            Counter.count += 1
            return self.count

    return Counter().draw


def in_a_list():
    return_next = [5.0, 4.0, 3.0, 2.0, 1.0]
    return lambda: return_next.pop()


def in_a_deque():
    weights = collections.deque([1.0, 2.0, 3.0, 4.0])
    return lambda: weights.rotate() or weights[0]


def in_an_ordered_dict():
    weights = collections.OrderedDict(a=1.0, b=2.0, c=3.0)
    return lambda: weights.move_to_end(next(iter(weights))) or next(iter(weights.values()))


def in_an_array():
    counts = {"calls": mx.array(0.0)}

    def draw():
        counts["calls"] += 1
        return mx.array(counts["calls"])

    return draw


def in_a_numpy_array():
    count = np.zeros(1)
    return lambda: float(np.add(count, 1, out=count)[0])


def by_a_captured_key():
    key = mx.random.key(0)

    def draw():
        nonlocal key
        key, subkey = mx.random.split(key)
        return mx.random.uniform(key=subkey)

    return draw


def by_a_generator(make):
    def start():
        generator = make(0)
        return lambda: float(generator.random())

    return start


def by_an_iterator(make):
    def start():
        iterator = make()
        return lambda: next(iterator)

    return start


def rows_projected(start):
    """Check the steps of two shapes against stock's, whose loss is weighted by a Python value."""

    def run():
        draw = start()
        step = make_step(make_model(), lambda *args: draw() * masked_loss(*args), compiled=True)
        batches = itertools.product([(2, 8), (4, 4)], [4, 6, 12])
        results = [with_work(step(*make_batch(count, shape=shape))) for shape, count in batches]
        return [*results, with_work(mx.array(draw()))]

    got, want, work, _ = on_both(run)
    assert_same(got, want)
    return [n // 2 for n in work[:3]]


@pytest.mark.parametrize(
    "start",
    [
        *(in_a_closure, in_a_global, in_an_attribute, in_a_class, in_a_list, in_a_deque),
        *(in_an_ordered_dict, in_an_array, in_a_numpy_array, by_a_captured_key),
        *map(by_a_generator, [random.Random, np.random.default_rng, np.random.RandomState]),
    ],
)
def test_a_step_that_changes_python_state_gives_stocks_results_and_drops_rows(alone, start):
    assert rows_projected(start) == [4, 6, ROWS]


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: iter([1, 2, 3]), lambda: (2 * i for i in range(1, 99))]
)
def test_a_step_that_advances_an_iterator_is_traced_only_once(alone, make):
    assert rows_projected(by_an_iterator(make)) == [ROWS] * 3


def test_an_iterator_that_the_step_only_reaches_costs_nothing(alone):
    def start():
        trainer = SimpleNamespace(batches=(i for i in range(9)), weight=2.0)
        return lambda: trainer.weight

    assert rows_projected(start) == [4, 6, ROWS]


@pytest.mark.parametrize(
    ("start", "rows"), [(in_a_closure, [ROWS] * 3), (lambda: lambda: 2.0, [4, 6, ROWS])]
)
def test_beside_another_thread_no_change_is_undone(start, rows):
    is_over = threading.Event()
    thread = threading.Thread(target=is_over.wait)
    thread.start()
    try:
        assert rows_projected(start) == rows
    finally:
        is_over.set()
        thread.join()


def test_a_variable_of_an_imported_module_is_restored(alone):
    settings = type(sys)("settings")
    namespace = {"settings": settings, "__name__": "trainer"}
    exec("def draw():\n    settings.step += 1\n    return settings.step", namespace)

    def start():
        settings.step = 0
        return namespace["draw"]

    assert rows_projected(start) == [4, 6, ROWS]
