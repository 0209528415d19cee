"""Tests that `enable()` replaces MLX's names by faithful hooks, and `disable()` puts them back."""

import functools
import inspect
import pickle
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.nn.losses import cross_entropy  # bound before the hooks are in place

import mlx_xent
from mlx_xent import Logits
from mlx_xent.compat.functions import TRANSFORMED_TYPE

from ..support.enabled import (
    CHUNK,
    CHUNKS,
    INPUTS,
    SIZE,
    TARGETS,
    VOCAB,
    Model,
    assert_same,
    both,
    enabled,
    loss_and_gradients,
)
from ..support.graphs import matmuls

pytestmark = [pytest.mark.filterwarnings("error:mlx_xent"), pytest.mark.usefixtures("tuned")]


@pytest.fixture
def fewer_modules():
    """Unlike in the other tests, the hooks search all the modules here."""


def names():
    owners = [
        mx,
        mx.fast,
        mx.array,
        nn,
        nn.losses,
        nn.layers,
        TRANSFORMED_TYPE,
        sys.modules[__name__],
    ]
    owners += [x for x in vars(nn).values() if isinstance(x, type)]
    return {(owner, k): x for owner in owners for k, x in vars(owner).items() if callable(x)}


def changed(before):
    return {key: x for key, x in names().items() if x is not before[key]}


def test_enabling_twice_is_harmless_and_disabling_puts_back_every_name():
    before = names()
    with enabled():
        once = names()
        mlx_xent.enable()
        mlx_xent.lm.logits(Model(), INPUTS)
        assert changed(before) and not changed(once)
        assert Model()(INPUTS).max_logit_bytes == CHUNK
    mlx_xent.disable()
    assert not changed(before)
    assert type(Model()(INPUTS)) is mx.array


@pytest.mark.parametrize("size", [0, -1, 2.5, "1"])
def test_enable_with_a_bad_size_replaces_nothing(size):
    before = names()
    with pytest.raises(ValueError, match="max_logit_bytes"):
        mlx_xent.enable(max_logit_bytes=size)
    assert not changed(before)


def test_a_hook_passes_for_the_original():
    before = names()
    with enabled():
        for (owner, name), hook in changed(before).items():
            original = before[owner, name]
            for attribute in "__name__", "__qualname__", "__doc__":
                assert getattr(hook, attribute) == getattr(original, attribute), name
            if type(original) is type(names):
                assert inspect.signature(hook) == inspect.signature(original)
                assert pickle.loads(pickle.dumps(hook)) is hook

        class Layer:
            activation, normalized = mx.tanh, nn.log_softmax

        assert Layer().activation(mx.zeros(1)) == Layer().normalized(mx.zeros(1)) == 0
        compiled = mx.compile(names)
        assert type(compiled) is TRANSFORMED_TYPE and compiled.__name__ == "names"
        saved = pickle.dumps(nn.losses.cross_entropy)
    assert pickle.loads(saved) is nn.losses.cross_entropy


def test_a_transformed_object_shows_its_current_attributes():
    class Counter:
        def __init__(self):
            self.calls = 0

        def __call__(self, x):
            self.calls += 1
            return x.sum()

    with enabled():
        (gradient := mx.grad(Counter()))(mx.ones(2))
        assert gradient.calls == 1
        assert type(pickle.loads(pickle.dumps(mx.compile(nn.Linear(2, 2))))) is nn.Linear


def test_a_name_that_was_imported_before_enable_is_hooked():
    with enabled():
        assert matmuls(cross_entropy(Model()(INPUTS), TARGETS)) == CHUNKS


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_tool_may_wrap_a_layer(when, monkeypatch):
    """As for quantization-aware training, with other weights for the time of the call."""

    def wrap():
        original = nn.Linear.__call__

        @functools.wraps(original)
        def call(self, x):
            weight = self.weight
            self.weight = weight + mx.stop_gradient(mx.round(weight * 8) / 8 - weight)
            y, self.weight = original(self, x), weight
            return y

        monkeypatch.setattr(nn.Linear, "__call__", call)

    before = names()
    wrap()
    want = loss_and_gradients(Model().unfreeze())
    if when == "after":
        monkeypatch.undo()
    with enabled():
        if when == "after":
            wrap()
        assert isinstance(Model()(INPUTS), Logits)
        assert_same(loss_and_gradients(Model().unfreeze()), want)
    assert_same(loss_and_gradients(Model().unfreeze()), want)
    monkeypatch.undo()
    mlx_xent.disable()
    assert not changed(before)


def test_another_tools_loss_is_not_skipped(monkeypatch):
    original = nn.losses.cross_entropy
    doubled = functools.wraps(original)(lambda *args: 2 * original(*args))
    monkeypatch.setattr(nn.losses, "cross_entropy", doubled)
    got, want = both(lambda: loss_and_gradients(Model()))
    assert matmuls(got) == 2 * CHUNKS
    assert_same(got, want)


@pytest.mark.parametrize(
    "bad",
    [
        lambda m: m.head(mx.ones((9, 9, SIZE + 1))),
        lambda m: m.head("hidden"),
        lambda m: m.head(),
        lambda m: nn.losses.cross_entropy(m(INPUTS), TARGETS[:2]),
        lambda m: nn.losses.cross_entropy(m(INPUTS), TARGETS, reduction="average"),
        lambda m: mx.take_along_axis(m(INPUTS), TARGETS, -1),
        lambda m: mx.topk(m(INPUTS), VOCAB + 1),
        lambda m: mx.softmax(m(INPUTS), axis=3),
    ],
)
def test_a_bad_call_of_a_hooked_layer_or_op_raises_mlxs_error(bad):
    def run():
        with pytest.raises((IndexError, TypeError, ValueError)) as error:
            bad(Model())
        return error.type, str(error.value)

    got, want = both(run)
    assert got == want
