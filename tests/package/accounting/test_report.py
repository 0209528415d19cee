"""Tests `report()` against the matmuls that really run, and the warning about stored logits."""

import inspect
import re
import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_xent
from mlx_xent.accounting import usage

from ..support.enabled import INPUTS, TARGETS, Model, enabled, loss_and_gradients
from ..support.planned import (
    ONE_ROW,
    ROWS,
    make_batch,
    make_model,
    make_step,
    masked_loss,
    token_losses,
    with_work,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:mlx_xent is storing"),
    pytest.mark.usefixtures("tuned"),
]


@pytest.fixture(autouse=True)
def no_earlier_heads():
    usage.every_head.clear()
    usage._by_key.clear()


def this_line():
    return inspect.currentframe().f_back.f_lineno


def rows_and_work():
    """Return each head's share of rows in percent, and its work in times stock MLX's."""
    found = re.findall(r"rows projected: (\d+)%; matmul work: ([\d.]+) times", mlx_xent.report())
    return [(int(rows), float(work)) for rows, work in found]


def with_accuracy(model, inputs, targets, mask):
    logits = model(inputs)
    loss = (nn.losses.cross_entropy(logits, targets) * mask).sum()
    return loss, ((logits.argmax(-1) == targets) * mask).sum()


def preference_loss(model, inputs, targets, mask):
    chosen, rejected = (token_losses(model, inputs, targets) * mask).sum(-1)
    return -nn.log_sigmoid(rejected - chosen)


def by_sequence(model, inputs, targets, mask):
    parts = [masked_loss(model, inputs[i : i + 1], targets[i : i + 1], mask[i]) for i in (0, 1)]
    return sum(parts)


def checkpointed(model, inputs, targets, mask):
    def loss(hidden):
        return (nn.losses.cross_entropy(model.head(hidden), targets) * mask).sum()

    return mx.checkpoint(loss)(model.hidden(inputs))


def stored_loss(model, inputs, targets, mask):
    logits = model(inputs)
    return nn.losses.cross_entropy(logits, targets).mean() + mx.roll(logits, 1, -1)[..., 0].mean()


@pytest.mark.usefixtures("hooked_compiled_calls")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("loss", [masked_loss, with_accuracy, preference_loss, by_sequence])
def test_the_reported_work_is_that_of_the_matmuls_that_ran(loss, trained, compiled):
    counts = [4, 5, 16]
    with enabled(ONE_ROW):
        step = make_step(make_model(trained), loss, compiled)
        work = sum(with_work(step(*make_batch(n, seed)))[1] for seed, n in enumerate(counts))
    stock_work = len(counts) * ROWS * (2 + trained)
    ((rows, reported),) = rows_and_work()
    assert reported == pytest.approx(work / stock_work, abs=0.005) and reported < 1
    assert 100 * sum(counts) // (len(counts) * ROWS) <= rows < 75


def test_the_report_counts_no_pass_that_is_never_evaluated():
    model, (inputs, targets, mask) = make_model(), make_batch(4)
    with enabled(ONE_ROW):
        logits = model(inputs)
        unused = logits.max(-1)
        assert "nothing that was computed" in mlx_xent.report()
        mx.eval((nn.losses.cross_entropy(logits, targets) * mask).sum())
        assert rows_and_work() == [(25, 0.25)]
        mx.eval(unused)
        assert rows_and_work() == [(125, 1.25)]


def test_the_report_gives_a_heads_size_its_caller_and_what_its_logits_would_have_taken():
    model = Model()
    with enabled():
        logits, line = model(INPUTS), this_line()
        mx.eval(nn.losses.cross_entropy(logits, TARGETS))
    title, of_logits, _, peak = mlx_xent.report().splitlines()
    assert title == f"mlx_xent: head of 16 x 96 classes, called at {__file__}:{line}"
    assert of_logits.endswith("not stored; they would have taken 9.0 KiB, and a chunk took 3.0 KiB")
    assert re.fullmatch(r"mlx_xent: peak memory [\d.]+ [KMG]iB\.", peak)


@pytest.mark.parametrize(
    ("store", "name", "hint"),
    [
        (lambda z: mx.roll(z, 1, -1), "mx.roll", "map_logits"),
        (lambda z: mx.eval(z), "mx.eval", "Evaluate only"),
        (lambda z: z.transpose(0, 2, 1), "array.transpose", "last axis"),
        (lambda z: mx.concatenate([z, z]), "concatenate", "each part"),
        (lambda z: mx.random.categorical(z), "mx.random.categorical", "positions"),
        (lambda z: z @ mx.ones((96, 2)), "mx.matmul", "map_logits"),
    ],
)
def test_the_report_names_the_op_that_stored_the_logits_with_its_line_and_a_hint(store, name, hint):
    model = Model()
    with enabled():
        mx.eval(store(model(INPUTS)))
    _, of_logits, of_hint, _, _ = mlx_xent.report().splitlines()
    place = f"{__file__}:{store.__code__.co_firstlineno}"
    assert of_logits.endswith(f"logits: STORED, all 9.0 KiB, by {name} at {place}")
    assert hint in of_hint


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (
            lambda z: mx.topk(z, 96),
            "STORED in parts; results with many classes took 9.0 KiB of 9.0",
        ),
        (lambda z: mx.take_along_axis(z, mx.arange(48)[None, None], -1), "took 4.5 KiB of 9.0"),
        (lambda z: z.array(), "STORED, all 9.0 KiB, by Logits.array"),
        (lambda z: mx.topk(z, 5), "not stored"),
    ],
)
def test_a_result_that_has_most_of_the_logits_is_reported_as_stored(read, expected):
    with enabled():
        mx.eval(read(Model()(INPUTS)))
    assert expected in mlx_xent.report()


def test_the_report_says_unknown_for_an_op_that_the_hooks_cannot_see():
    model, unseen = Model(), [mx.roll]
    with enabled():
        mx.eval(unseen[0](model(INPUTS), 1, -1))
    assert "STORED, all 9.0 KiB, by an unknown op" in mlx_xent.report()


@pytest.mark.usefixtures("hooked_compiled_calls")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_a_step_that_stores_its_logits_is_reported_with_stock_mlxs_work(trained, compiled):
    with enabled(ONE_ROW):
        step = make_step(make_model(trained), stored_loss, compiled)
        assert [with_work(step(*make_batch(4)))[1] for _ in range(2)] == [2 + trained] * 2
    assert "STORED" in mlx_xent.report() and rows_and_work() == [(100, 1)]


def test_the_last_position_of_a_prefill_is_not_reported_as_stored_logits():
    model = Model()
    with enabled():
        mx.eval(mx.random.categorical(model(INPUTS)[:, -1]))
    assert "only 1.1 KiB of 9.0 KiB were stored" in mlx_xent.report()
    assert rows_and_work() == [(12, 0.12)]


@pytest.mark.usefixtures("hooked_compiled_calls")
def test_a_checkpointed_head_is_reported_with_no_more_work_than_stock_mlxs():
    with enabled(ONE_ROW):
        _, work = with_work(make_step(make_model(), checkpointed)(*make_batch(16)))
    ((_, reported),) = rows_and_work()
    _, stock_matmuls = with_work(make_step(make_model(), checkpointed)(*make_batch(16)))
    assert reported == pytest.approx(work / (ROWS * stock_matmuls), abs=0.005)


def test_the_work_of_a_sparse_gradient_is_reported_as_unknown():
    model = Model()
    with enabled():
        mlx_xent.enable(sparse_gradient=0.25)
        mx.eval(loss_and_gradients(model))
    assert "matmul work: unknown" in mlx_xent.report()


def test_the_report_says_why_a_head_was_not_helped():
    small, mapped = Model(), Model()
    with enabled():
        mx.eval(small(INPUTS[:1]))
        mx.eval(mx.vmap(mapped)(mx.stack([INPUTS, INPUTS])))
    _, of_small, _, of_mapped, _ = mlx_xent.report().splitlines()
    assert "too small" in of_small and "vmap" in of_mapped


def test_the_report_of_a_step_that_was_compiled_before_enable_says_so():
    step = make_step(make_model(), masked_loss, compiled=True)
    with enabled(ONE_ROW):
        mx.eval(step(*make_batch(4)))
    assert "compiled before enable()" in mlx_xent.report() and not rows_and_work()


def test_models_that_are_called_from_different_lines_are_reported_apart():
    student, teacher = Model(0), Model(1)
    with enabled():
        p = nn.log_softmax(student(INPUTS))
        q = nn.log_softmax(teacher(INPUTS))
        mx.eval(nn.losses.kl_div_loss(p, q))
    assert rows_and_work() == [(100, 1), (100, 1)]


def test_storing_logits_warns_once_for_each_line_that_calls_a_model_and_names_the_op():
    model, lines = Model(), []

    def roll(z):
        return mx.roll(z, 1, -1)

    def loss(unknown):
        first, line = model(INPUTS), this_line()
        second = model(INPUTS).astype(mx.float32)[:, 1:]
        lines[:] = [(__file__, line), (__file__, line + 1)]
        return unknown(first).sum() + unknown(second).sum()

    with enabled(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mx.eval(loss(roll))  # no gradient
        nn.value_and_grad(model, loss)(lambda z: roll(z[:, -1]))  # and few rows
        assert not caught
        for _ in range(2):
            nn.value_and_grad(model, loss)(roll)
    assert sorted((w.filename, w.lineno) for w in caught) == lines
    culprit = f"mx.roll at {__file__}:{roll.__code__.co_firstlineno + 1}"
    assert all(culprit in str(w.message) for w in caught)
