"""Tests that containers around a `Logits` behave under `enable()` as they do on stock MLX."""

import collections

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, lm

from ..support.enabled import INPUTS, TARGETS, Model, assert_same, both

pytestmark = pytest.mark.usefixtures("tuned", "hooked_compiled_calls")

Pair = collections.namedtuple("Pair", "first second")


class Frozen(dict):
    def __init__(self, first, second):
        super().__init__({0: first, 1: second})

    def refuse(self, *_):
        raise TypeError("frozen")

    __setitem__ = update = refuse


class Batch(list):
    def __init__(self, first, second):
        super().__init__([first, second])


CONTAINERS = {
    "tuple": lambda a, b: (a, b),
    "named tuple": Pair,
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {0: a, 1: b},
    "ordered dict": lambda a, b: collections.OrderedDict({0: a, 1: b}),
    "frozen dict": Frozen,
    "list subclass": Batch,
}
TRANSFORMS = {
    "value_and_grad": lambda fn: lambda *args: mx.value_and_grad(fn)(*args)[0],
    "compile": lambda fn: mx.compile(fn),
    "compile with state": lambda fn: mx.compile(fn, inputs=[]),
    "checkpoint": lambda fn: mx.checkpoint(fn),
}


def edit_both(gain, batch):
    """It knows only its arguments, so the hooks run it uncompiled."""
    logits, weights = batch[0][0], batch[0][1]
    logits /= 2
    weights *= 3
    return gain * (logits.logsumexp(-1) * weights).sum()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_edit_in_place_reaches_what_it_reaches_on_stock_mlx(transform, container):
    def run():
        logits, weights = Model()(INPUTS), mx.ones(INPUTS.shape)
        batch = CONTAINERS[container](logits, weights)
        losses = [TRANSFORMS[transform](edit_both)(mx.array(1.0), (batch,)) for _ in range(2)]
        return losses, logits.max(-1), weights, batch[0].max(-1), batch[1]

    assert_same(*both(run))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_logits_are_returned_in_the_container_that_stock_mlx_gives(transform, container):
    def run():
        model = Model()

        def loss(gain):
            logits = gain * model(INPUTS)
            value = nn.losses.cross_entropy(logits, TARGETS).mean()
            return value, CONTAINERS[container](logits, TARGETS)

        return TRANSFORMS[transform](loss)(mx.array(2.0))[1]

    got, want = both(run)
    assert type(got) is type(want) and isinstance(got[0], Logits)
    assert_same([got[0].max(-1), got[1]], [want[0].max(-1), want[1]])


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_models_container_keeps_its_type_unless_it_refuses_the_change(container):
    class Wrapped(Model):
        def __call__(self, tokens):
            return CONTAINERS[container](super().__call__(tokens), tokens)

    model = Wrapped()
    found = lm.logits(model, INPUTS)
    assert found[0].head is model.head and found[1] is INPUTS
    assert type(found) is (dict if container == "frozen dict" else type(model(INPUTS)))
