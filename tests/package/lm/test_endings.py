"""`lm.loss` is right whatever a model does after its head, which is called its ending here.

An ending that `Logits` knows stays logit-free. Any other stores the logits, with one warning.
"""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import lm

from ..support.compare import assert_loss, assert_near, to_numpy
from ..support.toy_lm import BATCH, VOCAB, Model
from .batches import LENGTHS, counted


def scale_in_place(m, h, _):
    logits = m.head(h)
    logits *= 0.5
    h *= 3
    return logits


def mask_in_place(m, h, _):
    logits = m.head(h)
    logits[..., 7] = -1e4
    return logits


@mx.compile
def compiled_cap(logits, cap):
    return cap * mx.tanh(logits / cap)


@mx.custom_function
def reversed_gradient(logits):
    return logits


reversed_gradient.vjp(lambda _, grad, __: -grad)


def shift_in_place(m, h, _):
    logits = m.head(h)
    logits += h[..., :1]
    return logits


# Each has a model's ending, and the scale and the cap that the kernels take over from it.
ENDINGS = {
    "linear": (lambda m, h, _: m.head(h), 1, None),
    "tied": (lambda m, h, _: m.embed.as_linear(h), 1, None),
    "scaled before": (lambda m, h, _: m.head(h / 3), 1, None),
    "scaled after": (lambda m, h, _: m.head(h) / 3, 1 / 3, None),
    "scaled in place": (scale_in_place, 0.5, None),
    "capped": (lambda m, h, _: mx.tanh(m.head(h) / 30) * 30, 1, 30),
    "scaled and capped": (lambda m, h, _: mx.tanh(m.head(h) * 0.1) * 2, 0.2, 2),
    "capped, then scaled": (lambda m, h, _: 4 * nn.tanh(m.head(h) / 8), 0.5, 4),
    "capped when compiled": (lambda m, h, _: compiled_cap(m.head(h), 5.0), 1, 5),
    "scaled by the length": (lambda m, h, _: mx.tanh((y := m.head(h)) / len(y[0])), 1 / 9, 1),
    "scaled in training": (lambda m, h, _: m.head(h) / (2 if m.training else 1), 0.5, None),
    "a layer after the head": (lambda m, h, _: (m.head(h), m.mix(h))[0], 1, None),
    "upcast": (lambda m, h, _: m.head(h).astype(mx.float32), 1, None),
    "matmul": (lambda m, h, _: h @ m.embed.weight.T, 1, None),
    "mx.matmul, capped": (lambda m, h, _: mx.tanh(mx.matmul(h, m.embed.weight.T)), 1, 1),
    "a cut vocabulary": (lambda m, h, _: (m.padded(h) / 2)[..., :VOCAB], 0.5, None),
    "scaled by an array": (lambda m, h, _: m.head(h) / mx.array(4.0), 1, None),
    "a learned gain": (lambda m, h, _: m.head(h) * m.gain, 1, None),
    "masked in place": (mask_in_place, 1, None),
    "shifted in place": (shift_in_place, 1, None),
    "negated": (lambda m, h, _: m.head(h) * -2, 1, None),
    "capped twice": (lambda m, h, _: mx.tanh(3 * mx.tanh(m.head(h))), 1, 1),
    "clipped": (lambda m, h, _: mx.clip(m.head(h), -2, 2), 1, None),
    "scaled per class": (lambda m, h, _: m.head(h) * mx.linspace(1, 2, VOCAB), 1, None),
    "scaled by the input": (lambda m, h, tokens: m.head(h) * tokens[..., None], 1, None),
    "capped, with no gradient": (lambda m, h, _: mx.tanh(mx.stop_gradient(m.head(h))), 1, 1),
    "squared": (lambda m, h, _: (y := m.head(h)) * y, 1, None),
}
UNKNOWN = {
    "a gradient of its own": lambda m, h, _: reversed_gradient(m.head(h)),
    "two heads": lambda m, h, _: m.head(h) + m.embed.as_linear(h),
    "summed over the positions": lambda m, h, _: mx.cumsum(m.head(h), 1),
    "last position only": lambda m, h, _: mx.repeat(m.head(h[:, -1:]), h.shape[1], 1),
}


def plain_loss(model, batch, lengths):
    mask = counted(lengths)
    losses = nn.losses.cross_entropy(model(batch[:, :-1]), batch[:, 1:])
    return (losses * mask).sum() / mask.sum(), mask.sum()


def compare(model, compiled):
    (want, n_tokens), want_grads = nn.value_and_grad(model, plain_loss)(model, BATCH, LENGTHS)

    def step(batch, lengths):
        return nn.value_and_grad(model, lm.loss)(model, batch, lengths)

    if compiled:
        step = mx.compile(step, inputs=model.state, outputs=model.state)
    (loss, count), grads = step(BATCH, LENGTHS)
    assert count == n_tokens
    assert_loss(loss, want.item())
    for (_, got), (_, want) in zip(tree_flatten(grads), tree_flatten(want_grads), strict=True):
        assert_near(got, to_numpy(want), 1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "compiled"),
    [*((name, False) for name in ENDINGS), ("tied", True), ("scaled and capped", True)],
)
def test_a_known_ending_is_logit_free_and_keeps_the_loss_and_gradients(
    tuned, name, compiled, request
):
    if "compiled" in name:
        request.getfixturevalue("hooked_compiled_calls")
    finish, scale, softcap = ENDINGS[name]
    model = Model(finish)
    found = lm.logits(model, BATCH)
    assert found.head is not None
    assert found.scale == pytest.approx(scale, rel=1e-6)
    assert found.softcap == (softcap and pytest.approx(softcap, rel=1e-6))
    compare(model, compiled)


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_ending_warns_once_and_is_still_right(tuned, name):
    model = Model(UNKNOWN[name])
    with pytest.warns(RuntimeWarning, match="storing the full logits") as record:
        compare(model, compiled=False)
        compare(model, compiled=False)
    assert len(record) == 1


def test_dropout_after_the_head_is_applied_to_stored_logits(tuned):
    model = Model(lambda m, h, _: m.dropout(m.head(h)))
    mx.random.seed(1)
    want = plain_loss(model, BATCH, LENGTHS)[0].item()
    mx.random.seed(1)
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert_loss(lm.loss(model, BATCH, LENGTHS)[0], want)


def test_the_loss_of_a_head_inside_a_compiled_function_comes_from_stored_logits(tuned):
    model = Model(None)
    head = mx.compile(lambda h: model.head(h) * 2)
    model.finish = lambda m, h, _: head(h)
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert_loss(lm.loss(model, BATCH, LENGTHS)[0], plain_loss(model, BATCH, LENGTHS)[0].item())


def test_lm_logits_takes_a_model_that_skips_module_init(tuned):
    model = Model(ENDINGS["capped"][0])
    object.__delattr__(model, "_training")
    assert lm.logits(model, BATCH).softcap == pytest.approx(30)
