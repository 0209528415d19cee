"""Tests the option `max_rows`, with which only the rows that are not ignored are projected."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, cross_entropy, linear_cross_entropy

from ..support.array_heads import CLASSES, ROWS, THREE_CHUNKS, arrays, compare
from ..support.compare import assert_near
from ..support.graphs import matmuls
from ..support.module_heads import compare as compare_head
from ..support.module_heads import make_base, wrap
from ..support.reference import check, every_option, probabilities, problem, to_torch

TARGETS = mx.where(mx.arange(21).reshape(ROWS) % 3 == 1, mx.arange(21).reshape(ROWS), -100)
COUNTED = 7


@pytest.mark.parametrize("max_rows", [COUNTED, 12, 99])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_max_rows_changes_no_loss_or_gradient(backend, reduction, max_rows):
    options = every_option(ROWS, CLASSES) | {"reduction": reduction, "precompute": "all"}
    free = arrays() | {name: options.pop(name) for name in ("weights", "class_weights")}
    compare(free, max_logit_bytes=2000, targets=TARGETS, max_rows=max_rows, **options)


def test_max_rows_changes_no_result_under_compile(tuned):
    compare(arrays(), wrap=mx.compile, targets=TARGETS, max_rows=8, reduction="mean")


@pytest.mark.parametrize(("wrapper", "mode"), [("LoRA", "mxfp4"), ("DoRA", None)])
def test_max_rows_changes_no_result_of_an_adapter(tuned, wrapper, mode):
    compare_head(wrap(make_base("linear", mode), wrapper), "mean", max_rows=11)


def test_only_max_rows_rows_are_projected(tuned):
    """Without the hooks, a compiled function cannot count the rows for itself."""
    counts = []

    @mx.compile
    def loss(targets, max_rows):
        options = {"max_logit_bytes": THREE_CHUNKS, "max_rows": max_rows}
        losses = linear_cross_entropy(**arrays(), targets=targets, **options)
        counts.append(matmuls(losses))
        return losses

    loss(TARGETS, None), loss(TARGETS, COUNTED)
    assert counts == [3, 1]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("soft", [False, True])
def test_more_valid_rows_than_max_rows_give_nan(tuned, soft, reduction, stored):
    hidden, head, _ = arrays().values()
    targets = probabilities((*ROWS, CLASSES)) if soft else TARGETS

    def loss(hidden):
        logits = hidden @ head.T if stored else Logits(hidden, head, precompute="hidden")
        losses = cross_entropy(logits, targets, reduction=reduction, max_rows=COUNTED - 1)
        return losses.sum(), losses

    (_, losses), grad = mx.value_and_grad(loss)(hidden)
    assert mx.isnan(losses).all() and mx.isnan(grad).any()


def test_a_target_outside_the_classes_gives_nan_in_its_row_with_max_rows(tuned):
    targets = mx.where(TARGETS == 19, 999, TARGETS)
    losses = linear_cross_entropy(**arrays(), targets=targets, max_rows=COUNTED)
    assert mx.array_equal(mx.isnan(losses), targets == 999)


def test_max_rows_holds_for_stored_logits_with_the_classes_on_another_axis(tuned):
    logits, targets = problem((4, 9, 5), axis=1)
    counted = (targets != -100).sum().item()
    assert counted < targets.size
    check(logits, targets, axis=1, max_rows=counted)
    assert mx.isnan(cross_entropy(logits, targets, axis=1, max_rows=counted - 1)).all()


def test_max_rows_of_0_gives_zeros_if_every_row_is_ignored(tuned):
    free, options = arrays(), {"targets": mx.full(ROWS, -100), "reduction": "mean", "max_rows": 0}
    loss, grads = mx.value_and_grad(lambda a: linear_cross_entropy(**a, **options))(free)
    assert loss.item() == 0 and not any(grad.any() for grad in grads.values())


def test_a_negative_max_rows_is_refused():
    with pytest.raises(ValueError, match="max_rows is -1"):
        linear_cross_entropy(**arrays(), targets=TARGETS, max_rows=-1)


@pytest.mark.parametrize("max_rows", [None, 12])
def test_nan_in_an_ignored_row_does_not_reach_the_heads_gradient(tuned, max_rows):
    head, hidden = wrap(nn.Linear(32, CLASSES), "DoRA").unfreeze(), arrays()["hidden"]

    def gradients(hidden):
        options = {"reduction": "sum", "max_rows": max_rows}
        step = nn.value_and_grad(
            head, lambda: linear_cross_entropy(hidden, head, TARGETS, **options)
        )
        return nn.utils.tree_flatten(step()[1])

    with_nans = mx.where((TARGETS == -100)[..., None], mx.nan, hidden)
    for (_, got), (_, want) in zip(gradients(with_nans), gradients(hidden), strict=True):
        assert_near(got, to_torch(want), 1e-6)
