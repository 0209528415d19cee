"""`lm.loss`, `lm.token_losses` and `lm.iterate_batches` stand in for mlx-lm's own functions."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import lm

from ..support.compare import assert_loss
from ..support.reference import to_torch, torch_loss
from ..support.toy_lm import BATCH, Model
from .batches import LENGTHS, counted


def head_alone(model, hidden, _):
    return model.head(hidden)


def test_lm_loss_counts_the_tokens_that_mlx_lm_counts(tuned):
    trainer = pytest.importorskip("mlx_lm.tuner.trainer")
    model = Model(head_alone)
    for lengths in LENGTHS, mx.array([[0, 1], [5, 5], [8, 20]]):
        loss, count = lm.loss(model, BATCH, lengths)
        want, want_count = trainer.default_loss(model, BATCH, lengths)
        assert count == want_count
        assert_loss(loss, want.item())


def test_lm_loss_of_a_fully_masked_batch_is_zero_with_zero_gradients(tuned):
    model = Model(lambda m, h, _: m.embed.as_linear(h))
    (loss, count), grads = nn.value_and_grad(model, lm.loss)(model, BATCH, mx.array([[9, 4]] * 3))
    assert (loss.item(), count.item()) == (0, 0)
    assert not any(grad.any() for _, grad in tree_flatten(grads))


def test_token_losses_match_float64(tuned):
    model = Model(lambda m, h, _: mx.tanh(m.head(h) / 30) * 30)
    targets = mx.where(counted(LENGTHS), BATCH[:, 1:], -100)
    want = torch_loss(to_torch(model(BATCH[:, :-1])), to_torch(targets))
    assert_loss(lm.token_losses(model, BATCH[:, :-1], targets), want)


def test_lm_loss_and_token_losses_take_the_options_of_cross_entropy(tuned):
    model = Model(lambda m, h, _: m.head(h) / 3)
    options = {"label_smoothing": 0.1, "z_loss": 0.01}
    targets = mx.where(counted(LENGTHS), BATCH[:, 1:], -100)
    want = torch_loss(to_torch(model(BATCH[:, :-1])), to_torch(targets), **options)
    options |= {"max_logit_bytes": 999, "precompute": "none"}
    assert_loss(lm.token_losses(model, BATCH[:, :-1], targets, max_rows=15, **options), want)
    loss, count = lm.loss(model, BATCH, LENGTHS, 15, ignore_index=-1, **options)
    assert_loss(loss, want.sum() / count.item())
    assert mx.isnan(lm.loss(model, BATCH, LENGTHS, 14)[0])


def test_iterate_batches_adds_a_max_rows_that_takes_few_values():
    trainer = pytest.importorskip("mlx_lm.tuner.trainer")
    data = [([1] * (33 - n % 5), n % 26) for n in range(120)]
    bounds = set()
    theirs = list(trainer.iterate_batches(data, 2, 64, seed=1))
    for (batch, lengths, bound), want in zip(
        lm.iterate_batches(data, 2, 64, seed=1), theirs, strict=True
    ):
        assert mx.array_equal(batch, want[0]) and mx.array_equal(lengths, want[1])
        count = trainer.default_loss(lambda x: mx.zeros((*x.shape, 2)), batch, lengths)[1].item()
        assert count <= bound < count + batch.size / 8
        bounds.add((batch.shape, bound))
    shapes = [shape for shape, _ in bounds]
    assert 3 < max(map(shapes.count, shapes)) <= 8


def test_iterate_batches_warns_when_no_token_counts():
    pytest.importorskip("mlx_lm")
    with pytest.warns(RuntimeWarning, match="no token of a batch counts"):
        list(lm.iterate_batches([([1] * 40, 38)] * 2, 2, max_seq_length=33))


def test_lm_loss_and_token_losses_name_a_bad_argument():
    model = Model(head_alone)
    with pytest.raises(ValueError, match=r"lengths has shape \(3,\)"):
        lm.loss(model, BATCH, mx.array([9, 9, 9]))
    with pytest.raises(ValueError, match=r"targets has shape \(3, 8\)"):
        lm.token_losses(model, BATCH, BATCH[:, 1:])
    with pytest.raises(ValueError, match="model returned a tuple"):
        lm.loss(Model(lambda m, h, _: (m.head(h), h)), BATCH, LENGTHS)
