"""Tests that a compiled step projects only the rows that count, and behaves as on stock MLX.

A frozen head takes two matmuls for each row that is projected, and one without a gradient.
"""

import functools
import random

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map

from mlx_xent.hooks import counted_traces

from ..support.enabled import assert_same, both, enabled
from ..support.planned import (
    ONE_ROW,
    ROWS,
    SHAPE,
    make_batch,
    make_model,
    make_step,
    masked_loss,
    on_both,
    token_losses,
    with_work,
)

pytestmark = pytest.mark.usefixtures("hooked_compiled_calls", "alone")


def rows_projected(run, matmuls_a_row=2):
    """Check that `run` gives stock's results, and return how many rows each call projects."""
    got, want, work, _ = on_both(run)
    assert_same(got, want)
    return [n / matmuls_a_row for n in work]


def steps_of(loss, counts, trained=False):
    def run():
        step = make_step(make_model(trained), loss, compiled=True)
        return [with_work(step(*make_batch(n, seed))) for seed, n in enumerate(counts)]

    return run


@pytest.mark.parametrize("trained", [False, True])
def test_each_call_projects_the_rows_that_count_rounded_up_to_a_traced_bound(trained):
    run = steps_of(masked_loss, [4, 4, 3, 5, 6, 0], trained)
    assert rows_projected(run, matmuls_a_row=2 + trained) == [4, 4, 4, 6, 6, 4]


@pytest.mark.parametrize("trained", [False, True])
def test_a_step_can_have_as_many_arrays_as_a_large_model(trained):
    def run():
        model = make_model(trained)
        model.others = [mx.array(float(i)) for i in range(1100)]
        step = make_step(model, masked_loss, compiled=True)
        return [with_work(step(*make_batch(4)))]

    assert rows_projected(run, matmuls_a_row=2 + trained) == [4]


def test_a_count_above_all_bounds_takes_the_trace_with_every_row():
    assert rows_projected(steps_of(masked_loss, [4, 7, 16, 4])) == [4, ROWS, ROWS, 4]


def test_counting_pauses_while_it_drops_nothing_and_then_resumes():
    rows = rows_projected(steps_of(masked_loss, [4] + [16] * 4 + [4] * 10))
    assert rows == [4] + [ROWS] * (4 + 8) + [4, 4]


def test_compiled_evaluation_projects_only_the_rows_that_count():
    def run():
        evaluate = mx.compile(functools.partial(masked_loss, make_model()))
        return [with_work(evaluate(*make_batch(4, seed))) for seed in range(3)]

    assert rows_projected(run, matmuls_a_row=1) == [4, 4, 4]


def test_python_values_stay_as_they_were_when_stock_mlx_traced():
    def run():
        settings = {"weight": 2.0}
        model = make_model()
        step = make_step(model, lambda *args: settings["weight"] * masked_loss(*args), True)
        results = []
        for seed, count in enumerate([4, 6, 2, 12, 4]):
            results.append(with_work(step(*make_batch(count, seed))))
            settings["weight"] += 1
        return results

    assert rows_projected(run) == [4, 6, 4, ROWS, 4]


def test_all_traces_freeze_the_same_draws_of_python_and_numpy():
    def run():
        random.seed(0)
        np.random.seed(0)

        def loss(*args):
            return (random.random() + np.random.rand()) * masked_loss(*args)

        results = steps_of(loss, [4, 4, 6])()
        return [*results, with_work(mx.array([random.random(), np.random.rand()]))]

    assert rows_projected(run) == [4, 4, 6, 0]


def test_python_runs_only_during_the_calls_in_which_it_runs_on_stock_mlx():
    def run():
        runs = []

        def loss(model, inputs, targets, mask, _):
            runs[-1] = True
            return masked_loss(model, inputs, targets, mask)

        step = make_step(make_model(), loss, compiled=True)
        for count, option in [(4, 0), (6, 0), (12, 0), (2, 1), (2, 0), (4, 1), (4, "a"), (4, 0)]:
            runs.append(False)
            mx.eval(step(*make_batch(count), option))
        return runs

    got, want = both(run, ONE_ROW)
    assert got == want == [True, False, False, True, False, False, True, False]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_an_optimizer_that_sets_itself_up_in_a_trace_keeps_stocks_state(accumulation):
    calls_with_python = []

    def run():
        model, optimizer = make_model(trained=True), optim.SGD(0.1, momentum=0.9)
        state = [model.state, optimizer.state, mx.random.state]
        results = []
        calls_with_python.append(set())

        @functools.partial(mx.compile, inputs=state, outputs=state)
        def step(batch, earlier, updates):
            calls_with_python[-1].add(len(results))
            loss, gradients = make_step(model, masked_loss)(*batch)
            if earlier is not None:
                gradients = tree_map(mx.add, gradients, earlier)
            if updates:
                optimizer.update(model, gradients)
            return loss, None if updates else gradients

        earlier = None
        for i in range(1, 10):
            loss, earlier = step(make_batch(4, i), earlier, i % accumulation == 0)
            after = tree_map(mx.array, [model.parameters(), optimizer.state, earlier or []])
            results.append(with_work([loss, after]))
        return results

    assert rows_projected(run, matmuls_a_row=3)[-3:] == [4, 4, 4]
    assert calls_with_python[0] == calls_with_python[1]


def test_a_mask_in_the_state_is_counted_as_it_is_before_each_call():
    def run():
        model, (inputs, targets, _) = make_model(), make_batch(0)
        state = {"length": mx.array(2)}

        @functools.partial(mx.compile, inputs=state, outputs=state)
        def step():
            mask = mx.broadcast_to(mx.arange(SHAPE[1]) < state["length"], SHAPE)
            state["length"] += 1
            return make_step(model, masked_loss)(inputs, targets, mask)

        results = []
        for length in 2, 2, None, None, 1:
            if length is not None:
                state["length"] = mx.array(length)
            results.append(with_work([step(), mx.array(state["length"])]))
        return results

    assert rows_projected(run) == [4, 4, 6, ROWS, 4]


def test_a_loss_that_is_summed_into_the_state_is_added_once_a_call():
    def run():
        model, state = make_model(), {"total": mx.array(0.0)}

        @functools.partial(mx.compile, inputs=state, outputs=state)
        def step(*batch):
            loss, gradients = make_step(model, masked_loss)(*batch)
            state["total"] += loss
            return gradients

        return [with_work([step(*make_batch(4, i)), mx.array(state["total"])]) for i in range(3)]

    assert rows_projected(run) == [4, 4, 4]


def drawn_loss(model, inputs, targets, _):
    mask = mx.argsort(mx.random.uniform(shape=SHAPE), 1) < mx.random.randint(1, 4)
    return masked_loss(model, inputs, targets, mask), mask


def test_a_drawn_mask_is_the_same_for_the_count_and_for_the_step():
    got, want, work, _ = on_both(steps_of(drawn_loss, [0] * 8))
    assert_same(got, want)
    counts = [mask.sum().item() for (_, mask), _ in got]
    assert len(set(counts)) > 1
    assert all(2 * count <= n for count, n in zip(counts, work, strict=True))
    assert min(work) < 2 * ROWS


def test_a_draw_without_the_random_state_as_an_input_is_one_constant_in_all_traces():
    def loss(model, inputs, targets, mask):
        return masked_loss(model, inputs, targets, mask * mx.random.uniform(1, 2, SHAPE))

    def run():
        step = mx.compile(make_step(make_model(), loss))
        return [with_work(step(*make_batch(n, n))) for n in (4, 3, 6, 16)]

    assert rows_projected(run) == [4, 4, 6, ROWS]


def test_a_step_that_cannot_run_twice_keeps_its_one_trace():
    def run():
        weights = iter([2.0])
        return steps_of(lambda *args: next(weights) * masked_loss(*args), [4, 4, 4])()

    assert rows_projected(run) == [ROWS] * 3


def test_a_state_that_is_only_an_output_gets_stocks_values():
    def run():
        model, state = make_model(), {"calls": mx.array(0)}

        @functools.partial(mx.compile, outputs=state)
        def evaluate(*batch):
            state["calls"] = state["calls"] + 1
            return masked_loss(model, *batch)

        return [[evaluate(*make_batch(4, i)), mx.array(state["calls"])] for i in range(3)]

    assert_same(*both(run, ONE_ROW))


def test_two_passes_of_one_step_each_get_their_own_bound():
    def run():
        step = make_step(make_model(), masked_loss)
        two_steps = mx.compile(lambda first, second: (step(*first), step(*second)))
        counts = [(2, 8), (2, 8), (4, 8), (8, 2)]
        return [with_work(two_steps(make_batch(a), make_batch(b, 1))) for a, b in counts]

    assert rows_projected(run) == [2 + 8, 2 + 8, 4 + 10, 2 * ROWS]


def test_shapes_that_come_after_the_cap_on_traces_project_all_rows(monkeypatch, capsys):
    monkeypatch.setattr(counted_traces, "MAX_EXTRA_TRACES", 3)

    def loss(*args):
        print(args[1].shape)
        return masked_loss(*args)

    def run():
        capsys.readouterr()
        evaluate = mx.compile(functools.partial(loss, make_model()))
        shapes = [(2, 8), (4, 4), (2, 8), (4, 4)]
        return [with_work(evaluate(*make_batch(4, shape=shape))) for shape in shapes]

    assert rows_projected(run, matmuls_a_row=1) == [4, ROWS, 4, ROWS]
    assert capsys.readouterr().out.splitlines() == ["(2, 8)"] * (1 + 3) + ["(4, 4)"]


def test_a_step_that_was_traced_under_the_hooks_works_after_they_are_gone():
    batch = make_batch(9)
    with enabled(ONE_ROW):
        step = make_step(make_model(), masked_loss, compiled=True)
        mx.eval(step(*make_batch(4)), step(*make_batch(4)))
    assert_same(step(*batch), make_step(make_model(), masked_loss)(*batch))


def test_per_row_losses_that_go_into_the_state_have_every_row():
    def run():
        model, state = make_model(), {"rows": mx.zeros(SHAPE)}

        @functools.partial(mx.compile, inputs=state, outputs=state)
        def evaluate(inputs, targets, mask):
            state["rows"] = token_losses(model, inputs, targets)
            return (state["rows"] * mask).sum()

        return [with_work([evaluate(*make_batch(4, i)), mx.array(state["rows"])]) for i in range(3)]

    assert rows_projected(run, matmuls_a_row=1) == [ROWS] * 3


def test_a_mask_from_the_model_does_not_run_the_model_for_a_count(capsys):
    """A count that ran the scorer would be a trace more, and so a run more of its Python."""

    def run():
        model, scorer = make_model(), nn.Linear(16, 1, bias=False)

        def loss(model, inputs, targets, _):
            print("run")
            is_hard = scorer(model.hidden(inputs)).squeeze(-1) > 0
            return masked_loss(model, inputs, targets, is_hard)

        capsys.readouterr()
        step = make_step(model, loss, compiled=True)
        return [with_work(step(*make_batch(0, i))) for i in range(3)]

    got, want, work, stock_work = on_both(run)
    assert_same(got, want)
    assert work == [n - 2 + 2 * ROWS for n in stock_work]
    assert capsys.readouterr().out == "run\n"
