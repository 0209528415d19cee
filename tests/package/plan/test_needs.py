"""Tests which rows are projected outside `mx.compile`, and that the others harm no result."""

import functools

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_xent

from ..support.enabled import assert_same, both, enabled
from ..support.graphs import matmuls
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

COUNT = 5
BATCH = INPUTS, TARGETS, MASK = make_batch(COUNT)
IGNORED = mx.where(MASK, TARGETS, -100)
EVERY_MODE = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def work_of(function):
    """Check that `function` gives stock's results, and return how many matmuls they take."""
    got, want, work, _ = on_both(lambda: [with_work(function())])
    assert_same(got, want)
    return work[0]


def cross_entropy(*args, **options):
    """This looks the name up in each call, and so finds the hook only while there is one."""
    return nn.losses.cross_entropy(*args, **options)


def masked_in_place(logits, targets, mask):
    weights = mask.astype(mx.float32)
    weights *= cross_entropy(logits, targets)
    return weights.sum()


MASKINGS = {
    "product in place": masked_in_place,
    "product": lambda z, t, m: (cross_entropy(z, t) * m).sum(),
    "product with floats": lambda z, t, m: (m.astype(mx.float32) * cross_entropy(z, t)).mean(),
    "where": lambda z, t, m: mx.where(m, cross_entropy(z, t), 0).sum(),
    "where not": lambda z, t, m: mx.where(~m, 1, cross_entropy(z, t)).sum(),
    "weights": lambda z, t, m: cross_entropy(z, t, 2.0 * m, reduction="mean"),
    "ignored targets": lambda z, t, m: mlx_xent.cross_entropy(z, mx.where(m, t, -100)).sum(),
    "steps before": lambda z, t, m: (mx.exp(-cross_entropy(z, t) / 8) * m).sum(),
    "steps after": lambda z, t, m: mx.log1p(cross_entropy(z, t) * m).sum(),
    "before the classes' sum": lambda z, t, m: (nn.log_softmax(z) * m[..., None]).sum(-1).sum(),
    "sums of sequences": lambda z, t, m: (cross_entropy(z, t) * m).sum(-1).mean(),
    "stack": lambda z, t, m: (mx.stack(list(cross_entropy(z, t))) * m).sum(),
    "transpose": lambda z, t, m: (cross_entropy(z, t).T * m.T).sum(),
}


@pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
def test_only_the_rows_that_count_are_projected_however_the_mask_is_written(masking):
    def loss(model, inputs, targets, mask):
        return masking(model(inputs), targets, mask)

    assert work_of(lambda: loss(make_model(), *BATCH)) == COUNT
    assert work_of(lambda: make_step(make_model(), loss)(*BATCH)) == 2 * COUNT
    assert work_of(lambda: make_step(make_model(trained=True), loss)(*BATCH)) == 3 * COUNT


def test_an_index_leaves_out_the_rows_that_it_does_not_pick():
    def loss(model):
        losses = token_losses(model, INPUTS, TARGETS)
        return losses[:, 6:].sum() + losses.flatten()[mx.array([0, 0, -1])].sum()

    assert work_of(lambda: make_step(make_model(), loss)()) == 2 * 5


def test_a_mask_with_no_row_gives_zeros():
    assert work_of(lambda: make_step(make_model(True), masked_loss)(*make_batch(0))) == 3


def test_a_reference_model_projects_only_the_rows_that_count():
    def step():
        reference = make_model(seed=1)

        def loss(model, inputs, targets, mask):
            scores = [(token_losses(m, inputs, targets) * mask).sum(-1) for m in (model, reference)]
            margins = (scores[1] - scores[0]) / 16
            return -nn.log_sigmoid(margins[0] - margins[1])

        return make_step(make_model(), loss)(*BATCH)

    assert work_of(step) == (2 + 1) * COUNT


def test_a_drawn_mask_is_counted_and_leaves_stocks_random_stream():
    masks = []

    def loss(model):
        masks.append(mx.random.bernoulli(0.3, SHAPE))
        return masked_loss(model, INPUTS, TARGETS, masks[-1])

    assert work_of(lambda: make_step(make_model(), loss)()) == 2 * masks[-1].sum() < ROWS


def test_a_mask_from_the_models_own_losses_projects_each_row_once():
    def loss(model):
        losses = token_losses(model, INPUTS, TARGETS)
        return (losses * (losses > 7)).sum()

    assert work_of(lambda: make_step(make_model(), loss)()) == 2 * ROWS


def test_a_mask_from_another_part_of_the_model_is_not_evaluated_for_a_count():
    scorer = nn.Linear(16, 1, bias=False)
    with enabled(ONE_ROW):
        model = make_model()
        scores = scorer(model.hidden(INPUTS)).squeeze(-1)
        loss = masked_loss(model, INPUTS, TARGETS, scores > 0)
    assert (matmuls(scores), matmuls(loss)) == (1, 1 + ROWS)


WEIGHTINGS = {
    "product": lambda z, w: (cross_entropy(z, TARGETS) * w).sum(),
    "weights": lambda z, w: cross_entropy(z, TARGETS, w, reduction="sum"),
    "our weights": lambda z, w: mlx_xent.cross_entropy(z, TARGETS, w, reduction="sum"),
}


@pytest.mark.parametrize("weighting", WEIGHTINGS.values(), ids=WEIGHTINGS)
@pytest.mark.parametrize("compiled", ["none", "outside", "inside"])
def test_the_gradient_of_a_weight_of_zero_is_its_rows_loss(weighting, compiled):
    def run():
        model = make_model()

        def loss(weights):
            return weighting(model(INPUTS), 2 * weights)

        gradient = mx.grad(mx.compile(loss) if compiled == "inside" else loss)
        gradient = mx.compile(gradient) if compiled == "outside" else gradient
        return [gradient(MASK.astype(mx.float32)) for _ in range(2)]

    got, want = both(run, 4 * ONE_ROW)
    assert_same(got, want)
    assert (got[1] > 0).all()


@EVERY_MODE
@pytest.mark.usefixtures("hooked_compiled_calls")
def test_a_weight_of_zero_among_the_parameters_gets_its_gradient(compiled):
    def loss(model, inputs, targets, mask):
        return (token_losses(model, inputs, targets) * model.row_weights * mask).sum()

    def run():
        model = make_model()
        model.row_weights = mx.zeros(SHAPE)
        step = make_step(model, loss, compiled)
        return [with_work(step(*make_batch(4))) for _ in range(2)]

    got, want, work, _ = on_both(run)
    assert_same(got, want)
    assert (got[1][1]["row_weights"] > 0).sum() == 4
    assert work[1] == 2 * 4


INNER_TRANSFORMS = {
    "grad": lambda function, x: mx.grad(function)(x),
    "jvp": lambda function, x: mx.jvp(function, [x], [x]),
    "vmap": lambda function, x: mx.vmap(function)(x),
}


@pytest.mark.parametrize("transform", INNER_TRANSFORMS.values(), ids=INNER_TRANSFORMS)
def test_a_weight_of_zero_that_an_inner_transform_has_captured_gets_its_gradient(transform):
    def loss(parameters):
        weights = 2 * parameters
        transform(lambda x: (x * weights).sum(), mx.ones(SHAPE))
        return (token_losses(model, INPUTS, TARGETS) * weights).sum()

    model = make_model()
    assert_same(*both(lambda: mx.grad(loss)(MASK.astype(mx.float32)), ONE_ROW))


def test_a_weight_of_zero_gets_its_gradient_from_a_derivative_that_is_older_than_the_hooks():
    model = make_model()
    gradient = mx.grad(lambda weights: (token_losses(model, INPUTS, TARGETS) * weights).sum())
    assert_same(*both(lambda: gradient(MASK.astype(mx.float32)), ONE_ROW))


# Each is finite on the real losses, and is not on the 0 that stands for a dropped row.
OVERFLOWS = {
    "ratio": lambda x, old: mx.exp(64 * (old - x)),
    "clipped ratio": lambda x, old: mx.minimum(mx.exp(64 * (old - x)), 1.2) * x,
    "logarithm": lambda x, old: mx.log(x),
    "quotient": lambda x, old: old / x,
    "root": lambda x, old: mx.sqrt(x),
}


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("function", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_overflow_in_a_dropped_row_reaches_neither_the_loss_nor_the_gradient(function, trained):
    def loss(model):
        losses = token_losses(model, INPUTS, TARGETS)
        return (function(losses, old) * MASK).sum()

    old = token_losses(make_model(), INPUTS, TARGETS)
    mx.eval(old)
    got, want, work, _ = on_both(lambda: [with_work(make_step(make_model(trained), loss)())])
    # The exponent multiplies a loss's rounding error of about 1e-6 by 64.
    assert_same(got, want, 1e-4)
    assert work == [(2 + trained) * COUNT]


@EVERY_MODE
def test_no_row_is_dropped_if_the_rows_losses_are_returned(compiled):
    def loss(model, inputs, targets, mask):
        losses = token_losses(model, inputs, targets)
        return (losses * mask).sum(), losses

    def run():
        step = make_step(make_model(trained=True), loss, compiled)
        return [with_work(step(*BATCH)) for _ in range(2)]

    got, want, work, _ = on_both(run)
    assert_same(got, want)
    assert work == [3 * ROWS] * 2


def test_losses_that_the_program_keeps_on_the_side_have_every_row():
    def step():
        kept = []

        def loss(model):
            kept.append(token_losses(model, INPUTS, TARGETS))
            return (kept[0] * MASK).sum()

        return make_step(make_model(), loss)(), kept

    assert work_of(step) == 2 * ROWS


def test_an_edit_of_a_mask_after_its_use_does_not_change_the_rows():
    def loss(model):
        mask = MASK.astype(mx.float32)
        masked = token_losses(model, INPUTS, TARGETS) * mask
        mask[:] = 0
        return masked.sum()

    assert work_of(lambda: make_step(make_model(), loss)()) == 2 * COUNT


def test_two_sums_with_other_masks_in_evaluation_project_each_row_once():
    def evaluate():
        losses = token_losses(make_model(), INPUTS, TARGETS)
        return (losses * MASK).sum(), (losses * MASK).mean(), (losses * ~MASK).sum()

    assert work_of(evaluate) == ROWS


OUR_FUNCTIONS = {
    "cross_entropy": lambda z, _: mlx_xent.cross_entropy(z, IGNORED, reduction="mean"),
    "weights": lambda z, _: mlx_xent.cross_entropy(z, TARGETS, 1.0 * MASK, reduction="sum"),
    "token_stats": lambda z, _: mlx_xent.token_stats(z, IGNORED).logprob.sum(),
    "kl_div": lambda z, teacher: mlx_xent.kl_div(z, teacher, mask=MASK, reduction="mean"),
}


@pytest.mark.parametrize("function", OUR_FUNCTIONS.values(), ids=OUR_FUNCTIONS)
def test_our_own_functions_need_no_bound_on_the_rows_even_without_the_hooks(function):
    model = make_model()
    teacher = mx.random.normal((*SHAPE, len(model.head.weight)))
    hidden = model.hidden(INPUTS)
    by_chunks = functools.partial(mlx_xent.Logits, head=model.head, max_logit_bytes=ONE_ROW)

    got, work = with_work(mx.value_and_grad(lambda x: function(by_chunks(x), teacher))(hidden))
    assert_same(got, mx.value_and_grad(lambda x: function(model.head(x), teacher))(hidden))
    assert work == 2 * COUNT
    model.eval()
    assert matmuls(function(by_chunks(hidden), teacher)) == COUNT


@pytest.mark.usefixtures("hooked_compiled_calls")
def test_our_own_loss_needs_no_bound_on_the_rows_in_a_step_that_is_compiled_under_the_hooks():
    def loss(model, inputs, targets, mask):
        targets = mx.where(mask, targets, -100)
        return mlx_xent.linear_cross_entropy(
            model.hidden(inputs), model.head, targets, reduction="mean", max_logit_bytes=ONE_ROW
        )

    def run():
        step = make_step(make_model(trained=True), loss, compiled=True)
        return [with_work(step(*make_batch(4, seed))) for seed in range(2)]

    got, want, work, work_without_hooks = on_both(run)
    assert_same(got, want)
    assert (work, work_without_hooks) == ([3 * 4] * 2, [3 * ROWS] * 2)
