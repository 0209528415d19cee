"""Tests what `enable()` reports: its warning about stored logits, and its count of heads."""

import inspect
import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent.hooks import stats

from ..support.enabled import (
    INPUTS,
    Model,
    enabled,
    loss_and_gradients,
)

pytestmark = [pytest.mark.filterwarnings("error:mlx_xent"), pytest.mark.usefixtures("tuned")]


def test_storing_logits_warns_once_for_each_line_that_calls_a_model():
    model, lines = Model(), []

    def loss(unknown):
        first, line = model(INPUTS), inspect.currentframe().f_lineno
        second = model(INPUTS).astype(mx.float32)[:, 1:]
        lines[:] = [(__file__, line), (__file__, line + 1)]
        return unknown(first).sum() + unknown(second).sum()

    with enabled(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mx.eval(loss(mx.sort))  # no gradient
        nn.value_and_grad(model, loss)(lambda z: mx.sort(z[:, -1]))  # and few rows
        assert not caught
        for _ in range(2):
            nn.value_and_grad(model, loss)(mx.sort)
    assert sorted((w.filename, w.lineno) for w in caught) == lines
    assert all("storing the logits" in str(w.message) for w in caught)


def test_each_head_is_counted_once_as_seen_and_once_as_read():
    models, (seen, read) = [Model(seed) for seed in range(3)], stats.count_heads()
    with enabled():
        (
            loss_and_gradients(models[0]),
            loss_and_gradients(models[0]),
            models[1](INPUTS),
            models[2](INPUTS[:1]),
        )
    assert stats.count_heads() == (seen + 3, read + 1)
