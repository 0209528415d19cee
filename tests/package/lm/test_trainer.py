"""The mlx-lm adapter on small models of its own."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import lm

from ..support.compare import assert_loss, assert_near, to_numpy
from ..support.reference import to_torch, torch_loss
from ..support.toy_lm import BATCH, VOCAB, Model

LENGTHS = mx.array([[0, 9], [3, 6], [2, 4]])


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


# how the model ends, and the scale and cap that the kernels take over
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
    "last position only": lambda m, h, _: mx.broadcast_to(m.head(h[:, -1:]), (*h.shape[:2], VOCAB)),
}


def counted(lengths):
    return mx.array([[low <= i <= high for i in range(1, 9)] for low, high in lengths.tolist()])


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
        request.getfixturevalue("compiled_caps")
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


def test_lm_loss_counts_the_tokens_that_mlx_lm_counts(tuned):
    trainer = pytest.importorskip("mlx_lm.tuner.trainer")
    model = Model(ENDINGS["linear"][0])
    for lengths in LENGTHS, mx.array([[0, 1], [5, 5], [8, 20]]):
        loss, count = lm.loss(model, BATCH, lengths)
        want, want_count = trainer.default_loss(model, BATCH, lengths)
        assert count == want_count
        assert_loss(loss, want.item())


def test_lm_loss_of_a_fully_masked_batch_is_zero_with_zero_gradients(tuned):
    model = Model(ENDINGS["tied"][0])
    (loss, count), grads = nn.value_and_grad(model, lm.loss)(model, BATCH, mx.array([[9, 4]] * 3))
    assert (loss.item(), count.item()) == (0, 0)
    assert not any(grad.any() for _, grad in tree_flatten(grads))


def test_token_losses_match_float64(tuned):
    model = Model(ENDINGS["capped"][0])
    targets = mx.where(counted(LENGTHS), BATCH[:, 1:], -100)
    want = torch_loss(to_torch(model(BATCH[:, :-1])), to_torch(targets))
    assert_loss(lm.token_losses(model, BATCH[:, :-1], targets), want)


def test_lm_loss_and_token_losses_take_the_options_of_cross_entropy(tuned):
    model, options = Model(ENDINGS["scaled after"][0]), {"label_smoothing": 0.1, "z_loss": 0.01}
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


def test_lm_logits_takes_a_model_that_skips_module_init(tuned):
    model = Model(ENDINGS["capped"][0])
    object.__delattr__(model, "_training")
    assert lm.logits(model, BATCH).softcap == pytest.approx(30)


def test_lm_loss_and_token_losses_name_a_bad_argument():
    model = Model(ENDINGS["linear"][0])
    with pytest.raises(ValueError, match=r"lengths has shape \(3,\)"):
        lm.loss(model, BATCH, mx.array([9, 9, 9]))
    with pytest.raises(ValueError, match=r"targets has shape \(3, 8\)"):
        lm.token_losses(model, BATCH, BATCH[:, 1:])
    with pytest.raises(ValueError, match="model returned a tuple"):
        lm.loss(Model(lambda m, h, _: (m.head(h), h)), BATCH, LENGTHS)
