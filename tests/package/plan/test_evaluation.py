"""Tests that the results which a scoring program evaluates come from one pass over the rows."""

import itertools
import sys
from functools import partial
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.nn.losses import cross_entropy

from mlx_xent.accounting import ledger, usage
from mlx_xent.plan import evaluation, planner, recording, release
from mlx_xent.plan.evaluation import plan_evaluation

from ..support.enabled import Model, assert_same, both, enabled
from ..support.graphs import matmuls, primitives
from ..support.memory import settled_memory
from ..support.planned import ONE_ROW, ROWS, make_batch

pytestmark = pytest.mark.usefixtures("tuned")

COUNT = 4
INPUTS, TARGETS, MASK = make_batch(COUNT)


def rows_projected(score):
    """Check what `score(logits)` gives against stock MLX, and return its work in rows.

    accounting/test_report.py compares the ledger with the matmuls of the graph.
    """

    def total():
        ledger.settle_all()
        return sum(head.usage.work for head in usage.every_head)

    def run():
        results = score(Model()(INPUTS))
        mx.eval(results)
        return [mx.array(x) for x in results]

    before = total()
    assert_same(*both(run, ONE_ROW))
    return total() - before


def masked_sums(z):
    return (cross_entropy(z, TARGETS) * MASK).sum(), ((z.argmax(-1) == TARGETS) * MASK).sum()


def test_reads_that_are_evaluated_together_share_a_pass():
    reads = lambda z: [cross_entropy(z, TARGETS), z.argmax(-1), mx.topk(z, 3).sum(-1)]  # noqa: E731
    assert rows_projected(reads) == ROWS


@pytest.mark.parametrize(
    "convert", [float, int, bool, lambda x: x.item(), lambda x: x.tolist(), "{:.0f}".format, repr]
)
def test_the_first_conversion_of_a_sum_computes_the_other_sums_of_its_rows(convert):
    def score(z):
        loss, hits = masked_sums(z)
        convert(loss)
        return loss, hits

    assert rows_projected(score) == COUNT


def test_arrays_of_rows_that_are_evaluated_in_turn_share_a_pass():
    def score(z):
        losses, best = cross_entropy(z, TARGETS), z.argmax(-1)
        return losses.tolist(), best.tolist()

    assert rows_projected(score) == ROWS


def test_an_array_of_rows_that_is_only_a_step_to_a_sum_is_not_computed():
    def score(z):
        losses, is_hit = cross_entropy(z, TARGETS), z.argmax(-1) == TARGETS
        return (losses * MASK).sum().item(), (is_hit * MASK).sum().item()

    assert rows_projected(score) <= 2 * COUNT


def test_a_result_of_other_rows_is_not_computed_with_the_last_position():
    def score(z):
        unused = masked_sums(z)  # noqa: F841
        return z[:, -1].argmax(-1).tolist(), z[:, -1].max(-1).tolist()

    assert rows_projected(score) == 2 * len(INPUTS)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("rows", [slice(None, -1), slice(1, None), slice(None, None, -1)], ids=str)
def test_a_loss_of_most_rows_joins_a_read_of_all_rows(rows, is_masked):
    weights = MASK[:, rows] if is_masked else mx.ones_like(MASK)[:, rows]

    def score(z):
        loss = cross_entropy(z[:, rows], TARGETS[:, rows], weights * 0.5, reduction="sum")
        return loss, ((z.argmax(-1)[:, rows] == TARGETS[:, rows]) * weights).sum()

    assert rows_projected(score) == weights.sum().item()


def test_a_loss_that_has_joined_all_rows_still_falls_back_to_stored_logits():
    def score(z):
        loss, best = cross_entropy(z[:, :-1], TARGETS[:, 1:]), z.argmax(-1)
        if type(z) is not mx.array:
            plan_evaluation([z[:, 0].max(-1)])
        return loss, best, z.var(-1)

    assert rows_projected(score) == ROWS


@pytest.mark.parametrize("use", [lambda part: part, lambda part: mx.roll(part, 1, -1)])
def test_many_slices_of_the_classes_that_are_stored_take_one_projection(use):
    assert rows_projected(lambda z: [use(part) for part in mx.split(z, 8, -1)]) == ROWS


def test_a_slice_of_the_classes_uses_the_logits_that_a_later_op_stores():
    assert rows_projected(lambda z: [z[..., :3], z.var(-1)]) == ROWS


def is_interrupted(action, n_calls):
    """Run `action`, with Ctrl-C at that call of a function that moves arrays between passes."""
    files = {module.__file__ for module in (evaluation, planner, recording, release)}
    calls = itertools.count()

    def interrupt(frame, *_):
        is_generator = frame.f_code.co_name == "<genexpr>"  # Closing one ignores exceptions.
        if frame.f_code.co_filename in files and not is_generator and next(calls) == n_calls:
            raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("use", [lambda _, loss: loss.item(), lambda z, _: z.var(-1)])
def test_ctrl_c_leaves_the_programs_arrays_with_their_values(use):
    model = Model()

    def score():
        z = model(INPUTS)
        losses = cross_entropy(z[:, :-1], TARGETS[:, 1:])
        return z, [losses.mean(), losses, z.max(-1).mean()]

    _, want = score()
    with enabled(ROWS // 2 * ONE_ROW):
        for n_calls in itertools.count(step=5):
            z, results = score()
            was_interrupted = is_interrupted(partial(use, z, results[0]), n_calls)
            assert_same(results, want)
            if not was_interrupted:
                break
    assert n_calls > 20


def test_evaluating_a_result_does_not_visit_those_of_other_batches():
    model = Model()
    with enabled(ROWS // 2 * ONE_ROW):
        results = [masked_sums(model(INPUTS)) for _ in range(3)]
        with patch.object(recording, "record_of", wraps=recording.record_of) as record_of:
            results[0][0].item()
    visited = {id(call.args[0]) for call in record_of.call_args_list}
    assert [[id(x) in visited for x in sums] for sums in results] == [[1, 1], [0, 0], [0, 0]]


def test_the_reads_of_one_pass_share_their_steps():
    with enabled(ROWS // 2 * 2 * ONE_ROW):
        log_p = nn.log_softmax(Model()(INPUTS))
        best = mx.argpartition(log_p, -3, -1)[..., -3:]
        results = [best, mx.take_along_axis(log_p, best, -1), log_p.sum(-1)]
        plan_evaluation(results)
    assert matmuls(results) == primitives(results).count("ArgPartition") == 2


def test_a_result_that_is_computed_with_another_holds_no_logits():
    model, (inputs, targets, _) = Model(vocab=4096), make_batch(0, shape=(2, 128))
    before = settled_memory()
    with enabled(64 << 10):
        z = model(inputs)
        loss, accuracy = cross_entropy(z, targets).mean(), (z.argmax(-1) == targets).mean()
        loss.item()
    assert not matmuls(accuracy) and settled_memory() - before < z.nbytes / 16
