"""Tests that reads share their passes, so that a head takes no more matmuls than on stock MLX."""

import gc

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_xent
from mlx_xent.loop import chunking

from ..support.enabled import Model, assert_same, both, enabled
from ..support.graphs import matmuls, primitives
from ..support.memory import extra_bytes, settled_memory
from ..support.planned import (
    ONE_ROW,
    ROWS,
    make_batch,
    make_model,
    make_step,
    masked_loss,
    on_both,
    token_losses,
    with_work,
)

COUNT = 4
BATCH = INPUTS, TARGETS, MASK = make_batch(COUNT)
EVERY_HEAD = pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])


def work_of(loss, trained):
    """Check that a step gives stock's results, and return its matmuls and stock's."""
    got, want, work, stock_work = on_both(
        lambda: [with_work(make_step(make_model(trained), loss)(*BATCH))]
    )
    assert_same(got, want)
    return work[0], stock_work[0]


def distillation(model, inputs, targets, mask):
    logits, teacher_logits = model(inputs), TEACHER(inputs)
    kl = nn.losses.kl_div_loss(nn.log_softmax(logits), nn.log_softmax(teacher_logits))
    losses = 0.7 * kl + 0.3 * nn.losses.cross_entropy(logits, targets)
    return (losses * mask).sum() / mask.sum()


def with_z_loss_and_accuracy(model, inputs, targets, mask):
    logits = model(inputs)
    loss = (nn.losses.cross_entropy(logits, targets) * mask).sum() / mask.sum()
    z_loss = (mx.logsumexp(logits, -1) ** 2 * mask).mean()
    return loss + 0.01 * z_loss, loss, ((logits.argmax(-1) == targets) * mask).sum()


def with_unused_reads(model, inputs, targets, mask):
    logits, teacher_logits = model(inputs), TEACHER(inputs)
    products = mx.softmax(teacher_logits, -1) * nn.log_softmax(logits)
    losses = mlx_xent.kl_div(logits, teacher_logits, mask=mask)
    losses = losses - (products * mask[..., None]).sum(-1)
    _unused = (products.sum(-1) + losses / 4) * losses.sum()
    return mx.where(mask, losses, 0).sum()


def with_a_sum_among_its_own_rows(model, inputs, targets, mask):
    losses = token_losses(model, inputs, targets)
    mean = (losses * mask).sum() / mask.sum()
    return ((losses - mx.array([mean])) ** 2 * mask).sum(), (losses * mean).sum()


TEACHER = make_model(seed=1)
WEIGHTED_SUMS = [masked_loss, distillation, with_z_loss_and_accuracy, with_unused_reads]


@EVERY_HEAD
@pytest.mark.parametrize("loss", WEIGHTED_SUMS)
def test_a_weighted_sum_of_losses_takes_stocks_matmuls_on_the_rows_that_count(loss, trained):
    work, stock_work = work_of(loss, trained)
    assert work == stock_work * COUNT


@EVERY_HEAD
def test_a_mean_of_all_rows_takes_stocks_matmuls(trained):
    work, stock_work = work_of(lambda m, x, t, _: token_losses(m, x, t).mean(), trained)
    assert work == stock_work * ROWS


@EVERY_HEAD
def test_only_a_trained_head_takes_one_more_matmul_under_a_loss_that_is_not_linear(trained):
    def loss(model, inputs, targets, mask):
        scores = (token_losses(model, inputs, targets) * mask).sum(-1) / 16
        return -nn.log_sigmoid(scores - 1).mean()

    work, stock_work = work_of(loss, trained)
    assert work == (stock_work + trained) * COUNT


def unseen_sort(x, sort=mx.sort):
    """The hooks cannot reach a default argument."""
    return sort(x)


# Without a plan, each of these takes two matmuls a row, or four with a trained head.
ESCAPES = {
    "rows": lambda x: unseen_sort(x * MASK).sum(),
    "rows and their sum": lambda x: unseen_sort(x)[:, -1].sum() + (x * MASK).sum(),
    "a sum and then rows": lambda x: (x * MASK).sum() + unseen_sort(x)[:, -1].sum(),
    "sums": lambda x: mx.array([x[0].sum(), x[1].sum()]).sum(),
    "rows as a metric": lambda x: ((x * MASK).sum(), unseen_sort(x)),
}


@EVERY_HEAD
@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
def test_results_that_go_through_an_unknown_op_take_no_more_work_than_unplanned(escape, trained):
    work, _ = work_of(lambda m, x, t, _: escape(token_losses(m, x, t)), trained)
    assert work <= (4 if trained else 2) * ROWS


@EVERY_HEAD
def test_any_function_of_mx_may_follow_a_masked_sum(trained):
    def loss(model, inputs, targets, mask):
        scores = (token_losses(model, inputs, targets) * mask).sum(-1)
        return mx.arctan(mx.sort(scores) / 16).sum()

    work, stock_work = work_of(loss, trained)
    assert work == (stock_work + trained) * COUNT


def by_sequences(model, inputs, targets, mask):
    return sum(
        (token_losses(model, inputs[i : i + 1], targets[i : i + 1]) * mask[i]).sum()
        for i in range(len(inputs))
    )


def by_slices(model, inputs, targets, mask):
    logits = model(inputs)
    rows = range(len(inputs))
    losses = [nn.losses.cross_entropy(logits[i], targets[i], 1.0 * mask[i]).sum() for i in rows]
    return mx.stack(losses).sum()


def by_slices_in_place(model, inputs, targets, mask):
    logits = model(inputs)
    total = mx.array(0.0)
    for i in range(len(inputs)):
        total += nn.losses.cross_entropy(logits[i], targets[i], 1.0 * mask[i], reduction="sum")
    return total


EVERY_LOOP = pytest.mark.parametrize("loop", [by_sequences, by_slices, by_slices_in_place])


@EVERY_HEAD
@EVERY_LOOP
def test_a_loop_takes_stocks_work_on_the_rows_that_count(loop, trained):
    work, _ = work_of(loop, trained)
    assert work == (2 + trained) * COUNT


@EVERY_LOOP
def test_the_graph_of_a_loop_grows_linearly(loop):
    def n_ops(n_sequences):
        batch = make_batch(n_sequences, shape=(n_sequences, 2))
        with enabled(ONE_ROW):
            return len(primitives(make_step(make_model(trained=True), loop)(*batch)))

    few, more, many = n_ops(8), n_ops(16), n_ops(32)
    assert many - more <= 2 * (more - few)


WIDE, SIZE = 4096, 64
WEIGHT_BYTES = WIDE * SIZE * 4


def wide_model():
    model = Model(vocab=WIDE, size=SIZE)
    model.head.unfreeze()
    model.embed.freeze()
    return model


@EVERY_LOOP
def test_a_loop_holds_one_weight_gradient_and_one_chunk_as_a_single_call_does(loop):
    model, batch = wide_model(), make_batch(16 * 32, shape=(16, 32))
    with enabled(16 * WIDE * 4):
        single, looped = (extra_bytes(make_step(model, f), *batch) for f in (masked_loss, loop))
    assert looped < single + WEIGHT_BYTES


def test_a_loop_of_calls_that_each_fit_in_a_chunk_does_not_keep_their_logits():
    model, batch = wide_model(), make_batch(16 * 32, shape=(16, 32))
    with enabled(64 * WIDE * 4):
        single = extra_bytes(make_step(model, masked_loss), *batch)
        looped = extra_bytes(make_step(model, by_sequences), *batch)
    assert looped < single + WEIGHT_BYTES


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_an_item_inside_the_function_takes_no_more_memory_than_on_stock_mlx(reduction):
    def loss(model, inputs, targets, _):
        value = nn.losses.cross_entropy(model(inputs), targets, reduction=reduction).mean()
        return value, mx.array(value.item())

    def run():
        step, batch = make_step(wide_model(), loss), make_batch(0, shape=(4, 64))
        return step(*batch), extra_bytes(step, *batch)

    (got, peak), (want, stock_peak) = both(run, 16 * WIDE * 4)
    assert_same(got, want)
    assert peak <= stock_peak


def test_a_short_batch_that_fits_in_the_default_chunk_projects_only_the_rows_that_count():
    """With fewer rows, the weight's gradient and a GPU matmul's workspace would set the peak."""

    def run():
        step, batch = make_step(wide_model(), masked_loss), make_batch(32, shape=(8, 128))
        return step(*batch), extra_bytes(step, *batch)

    (got, peak), (want, _) = both(run, max_logit_bytes=None)
    assert_same(got, want)
    assert peak < 8 * 128 * WIDE * 4 / 2


@pytest.mark.parametrize(
    ("trained", "size", "n_chunks"), [(False, 1024, 4), (True, 256, 4), (True, 1024, 2)]
)
def test_a_trained_heads_default_chunk_grows_with_its_hidden_size(trained, size, n_chunks):
    """Nothing is evaluated, so the head can be as wide as a real one."""
    classes, n_rows = 1 << 17, 2048
    if chunking.default_chunk_bytes(4 * classes) != 512 * 4 * classes:
        pytest.skip("this platform's default chunk has more than 512 rows")
    head, targets = nn.Linear(size, classes, bias=False), mx.zeros(n_rows, mx.int32)
    if not trained:
        head.freeze()

    def loss(hidden, parameters):
        head.update(parameters)
        return mlx_xent.linear_cross_entropy(hidden, head, targets, reduction="mean")

    result = mx.grad(loss, (0, 1))(mx.zeros((n_rows, size)), head.trainable_parameters())
    assert matmuls(result) == (2 + trained) * n_chunks


@pytest.mark.parametrize("loss", [*WEIGHTED_SUMS, with_a_sum_among_its_own_rows, by_slices])
@pytest.mark.parametrize("is_training", [False, True], ids=["evaluation", "training"])
def test_a_step_leaves_no_array_for_the_garbage_collector(loss, is_training):
    model = make_model(trained=True)
    step = make_step(model, loss) if is_training else lambda *batch: loss(model, *batch)
    with enabled(4 * ONE_ROW):
        mx.eval(step(*BATCH))
        before = settled_memory()
        gc.disable()
        try:
            for seed in range(3):
                mx.eval(step(*make_batch(COUNT, seed)))
            mx.synchronize()
            assert mx.get_active_memory() == before
        finally:
            gc.enable()
