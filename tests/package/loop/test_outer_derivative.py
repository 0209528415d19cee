"""Tests that a read leaves the user's derivative whole, although it takes gradients inside it.

If it does not, an eval cuts the model out of that derivative, and a later compiled function has
no vjp.
"""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, cross_entropy, js_div, kl_div, map_logits, nll_loss, take, token_stats

from ..support.enabled import CHUNK, INPUTS, MASK, TARGETS, VOCAB, Model, assert_same, both

pytestmark = pytest.mark.usefixtures("tuned")

OTHER = mx.random.normal((*INPUTS.shape, VOCAB), key=mx.random.key(1))
IDS = mx.stack([TARGETS, INPUTS], -1)
BANNED = mx.arange(VOCAB) == VOCAB - 1


def focal(z, targets):
    return cross_entropy(z, targets, weights=1 - mx.softmax(z, -1).max(-1))


# Of the logits, and of a number a row that is also made from the model.
OURS = {
    "loss": lambda z, t: cross_entropy(z, TARGETS, weights=t[..., 0]),
    "bias": lambda z, t: cross_entropy(z + OTHER[0, 0], TARGETS),
    "cut": lambda z, t: cross_entropy(z[..., :50], TARGETS % 50),
    "temperature": lambda z, t: cross_entropy(z / t, TARGETS),
    "own targets": lambda z, t: cross_entropy(z - OTHER, (40 * t[..., 0]).astype(mx.int32)),
    "nll": lambda z, t: nll_loss(z, TARGETS),
    "reverse KL": lambda z, t: kl_div(OTHER, z),
    "JS": lambda z, t: js_div(OTHER * t, z),
    "several": lambda z, t: token_stats(z, IDS).logprob.sum(-1),
    "take": lambda z, t: take(z, IDS).sum(-1),
    "a row": lambda z, t: map_logits(lambda z, t: (z * t).logsumexp(-1), z, t),
    "focal": lambda z, t: map_logits(focal, z, TARGETS),
    "own soft targets": lambda z, t: map_logits(
        lambda z: cross_entropy(z, mx.softmax(2 * z, -1)), z
    ),
    "a checkpoint": lambda z, t: map_logits(mx.checkpoint(focal), z, TARGETS),
    "a capture": lambda z, t: (s := t.mean(), map_logits(lambda z: (z * s).logsumexp(-1), z))[1],
}
gather = lambda z: mx.take_along_axis(z, TARGETS[..., None], -1)  # noqa: E731
UNEDITED = {
    "temperature": lambda z: gather(nn.log_softmax(z / 0.7)),
    "mask": lambda z: nn.losses.cross_entropy(mx.where(BANNED, -1e9, z), TARGETS % 50),
    "clip": lambda z: nn.losses.cross_entropy(mx.clip(z, -3, 3), TARGETS),
    "soft": lambda z: nn.losses.cross_entropy(z, mx.softmax(OTHER, -1)),
    "z-loss": lambda z: nn.losses.cross_entropy(z, TARGETS) + mx.logsumexp(z, -1) ** 2,
    "KL": lambda z: nn.losses.kl_div_loss(nn.log_softmax(z), nn.log_softmax(OTHER)),
}


def logged(loss):
    value = loss()
    value.item()
    return value


def twice(loss):
    return loss() * loss()


class Activated(Model):
    def hidden(self, tokens):
        return nn.gelu(super().hidden(tokens))  # which is compiled


@pytest.mark.parametrize("use", [logged, twice])
@pytest.mark.parametrize("name", OURS)
def test_a_read_of_logits_leaves_the_outer_derivative_whole(name, use):
    model = Activated()

    def loss(make):
        hidden = model.hidden(INPUTS)
        return OURS[name](make(hidden), 0.5 + mx.sigmoid(hidden[..., :1])).mean()

    step = nn.value_and_grad(model, lambda make: use(lambda: loss(make)))
    assert_same(step(lambda x: Logits(x, model.head, max_logit_bytes=CHUNK)), step(model.head))


@pytest.mark.parametrize("use", [logged, twice])
@pytest.mark.parametrize("name", UNEDITED)
def test_a_loss_under_enable_leaves_the_outer_derivative_whole(name, use):
    model = Activated()
    loss = lambda: UNEDITED[name](model(INPUTS)).mean()  # noqa: E731
    assert_same(*both(lambda: nn.value_and_grad(model, use)(loss)))


def test_a_parameter_that_a_compiled_row_function_captures_gets_its_gradient():
    def step(make):
        model = Model()
        model.gain = mx.array(1.3)
        fn = mx.compile(lambda z: (z * model.gain).logsumexp(-1))
        gradient = nn.value_and_grad(model, lambda: make(fn, model).mean())
        return mx.compile(gradient, inputs=model.state, outputs=model.state)()

    got = step(lambda fn, model: map_logits(fn, Logits(model.hidden(INPUTS), model.head)))
    assert_same(got, step(lambda fn, model: fn(model(INPUTS))))


MEAN = {"max_rows": 20, "reduction": "mean"}
EQUAL = {
    "KL": lambda z, t, mask: kl_div(z, OTHER, mask=mask, max_rows=20).mean(),
    "JS": lambda z, t, mask: js_div(z, OTHER, mask=mask, **MEAN),
    "loss": lambda z, t, mask: cross_entropy(
        z[:, 1:], mx.where(mask[:, 1:], t[:, 1:], -100), **MEAN
    ),
    "stored": lambda z, t, mask: token_stats(OTHER, t).logprob.sum(),
}


@pytest.mark.parametrize("order", [(0, 1), (1, 0, 2), (0, 1, 2, 3)])
@pytest.mark.parametrize("name", EQUAL)
def test_equal_reads_give_the_same_gradients_under_compile(name, order):
    """mx.compile merges equal ops, and can lose its way among many."""
    model = Model()

    def loss(hidden, *arrays):
        logits = [Logits(x, model.head, max_logit_bytes=CHUNK) for x in hidden]
        return sum(EQUAL[name](logits[i], *arrays) for i in order)

    arguments = [model.hidden(INPUTS) + i for i in range(len(order))], TARGETS, MASK
    step = mx.value_and_grad(loss)
    assert_same(mx.compile(step)(*arguments), step(*arguments))
