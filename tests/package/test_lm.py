"""The mlx-lm adapter on small models of its own."""

import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import lm
from mlx_xent.lm import split

from .reference import assert_loss, assert_near, to_numpy, to_torch, torch_loss

VOCAB, SIZE = 50, 16
BATCH = mx.random.randint(0, VOCAB, (3, 9), key=mx.random.key(0))
LENGTHS = mx.array([[0, 9], [3, 6], [2, 4]])


class Model(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.embed, self.mix = nn.Embedding(VOCAB, SIZE), nn.Linear(SIZE, SIZE)
        self.head, self.gain = nn.Linear(SIZE, VOCAB), mx.array(1.0)
        self.dropout = nn.Dropout(0.5)
        self.finish = finish

    def __call__(self, tokens):
        return self.finish(self, 8 * mx.tanh(self.mix(self.embed(tokens))), tokens)


def scale_in_place(m, h, _):
    logits = m.head(h)
    logits *= 0.5
    h *= 3
    return logits


def mask_in_place(m, h, _):
    logits = m.head(h)
    logits[..., 7] = -1e4
    return logits


# how the model ends, and the scale and cap to be found
SPLITS = {
    "linear": (lambda m, h, _: m.head(h), 1, None),
    "tied": (lambda m, h, _: m.embed.as_linear(h), 1, None),
    "scaled before": (lambda m, h, _: m.head(h / 3), 1, None),
    "scaled after": (lambda m, h, _: m.head(h) / 3, 1 / 3, None),
    "scaled in place": (scale_in_place, 0.5, None),
    "capped": (lambda m, h, _: mx.tanh(m.head(h) / 30) * 30, 1, 30),
    "scaled and capped": (lambda m, h, _: mx.tanh(m.head(h) * 0.1) * 2, 0.2, 2),
    "upcast": (lambda m, h, _: m.head(h).astype(mx.float32), 1, None),
}
UNSURE = {
    "raw matmul": lambda m, h, _: h @ m.embed.weight.T,
    "masked in place": mask_in_place,
    "clipped": lambda m, h, _: mx.clip(m.head(h), -1e6, 1e6),
    "shifted": lambda m, h, _: m.head(h) + 1,
    "scaled per class": lambda m, h, _: m.head(h) * mx.array([1.0] * (VOCAB - 1) + [1.001]),
    "learned scale that is 1 for now": lambda m, h, _: m.head(h) * m.gain,
    "scaled by the input": lambda m, h, tokens: m.head(h) * tokens[..., None],
    "squared": lambda m, h, _: (y := m.head(h)) * y,
    "two heads": lambda m, h, _: m.head(h) + m.embed.as_linear(h),
    "stopped gradient": lambda m, h, _: mx.stop_gradient(m.head(h)),
    "last position only": lambda m, h, _: mx.broadcast_to(m.head(h[:, -1:]), (*h.shape[:2], VOCAB)),
}


@pytest.fixture(autouse=True)
def forget_warnings(monkeypatch):
    monkeypatch.setattr(split, "_warned", set())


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
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", SPLITS)
def test_splits(tuned, name, compiled):
    finish, scale, softcap = SPLITS[name]
    model = Model(finish)
    found = lm.logits(model, BATCH)
    assert found.scale == pytest.approx(scale, rel=1e-6)
    assert found.softcap == (softcap and pytest.approx(softcap, rel=1e-6))
    compare(model, compiled)


@pytest.mark.parametrize("name", UNSURE)
def test_when_unsure_it_warns_once_and_is_still_right(tuned, name):
    model = Model(UNSURE[name])
    with pytest.warns(RuntimeWarning, match="storing the full logits") as record:
        compare(model, compiled=False)
        compare(model, compiled=False)
    assert len(record) == 1


def test_dropout_after_the_head_is_not_missed(tuned):
    with pytest.warns(RuntimeWarning, match="not a scale or a soft-cap"):
        lm.loss(Model(lambda m, h, _: m.dropout(m.head(h))), BATCH, LENGTHS)


def test_a_head_inside_a_compiled_function_is_not_split(tuned):
    model = Model(None)
    head = mx.compile(lambda h: model.head(h) * 2)
    model.finish = lambda m, h, _: head(h)
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert_loss(lm.loss(model, BATCH, LENGTHS)[0], plain_loss(model, BATCH, LENGTHS)[0].item())


def test_it_counts_the_tokens_that_mlx_lm_counts(tuned):
    trainer = pytest.importorskip("mlx_lm.tuner.trainer")
    model = Model(SPLITS["linear"][0])
    for lengths in LENGTHS, mx.array([[0, 1], [5, 5], [8, 20]]):
        loss, count = lm.loss(model, BATCH, lengths)
        want, want_count = trainer.default_loss(model, BATCH, lengths)
        assert count == want_count
        assert_loss(loss, want.item())


def test_a_fully_masked_batch_gives_zero(tuned):
    model = Model(SPLITS["tied"][0])
    (loss, count), grads = nn.value_and_grad(model, lm.loss)(model, BATCH, mx.array([[9, 4]] * 3))
    assert (loss.item(), count.item()) == (0, 0)
    assert not any(grad.any() for _, grad in tree_flatten(grads))


def test_token_losses(tuned):
    model = Model(SPLITS["capped"][0])
    targets = mx.where(counted(LENGTHS), BATCH[:, 1:], -100)
    want = torch_loss(to_torch(model(BATCH[:, :-1])), to_torch(targets))
    assert_loss(lm.token_losses(model, BATCH[:, :-1], targets), want)


def snapshot(model):
    return [
        (name, type(m), m.training, list(m), list(vars(m))) for name, m in model.named_modules()
    ]


@pytest.mark.parametrize("fails_on_call", [None, 1, 2])
def test_the_model_is_left_as_it_was_found(tuned, fails_on_call):
    calls = []

    def finish(m, h, _):
        calls.append(h)
        if len(calls) == fails_on_call:
            raise KeyError("broken model")
        return m.head(m.dropout(h)) * 2

    model = Model(finish)
    model.mix.eval()
    before = snapshot(model)
    mx.random.seed(1)
    if fails_on_call == 1:
        with pytest.raises(KeyError, match="broken model"):
            lm.loss(model, BATCH, LENGTHS)
    else:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loss, next_number = lm.loss(model, BATCH, LENGTHS)[0], mx.random.uniform()
        assert len(caught) == (fails_on_call == 2)
        mx.random.seed(1)
        assert_loss(loss, plain_loss(model, BATCH, LENGTHS)[0].item())
        assert next_number == mx.random.uniform()
    assert snapshot(model) == before


def test_a_model_that_skips_module_init(tuned):
    model = Model(SPLITS["capped"][0])
    object.__delattr__(model, "_training")
    assert lm.logits(model, BATCH).softcap == pytest.approx(30)


def test_bad_arguments():
    model = Model(SPLITS["linear"][0])
    with pytest.raises(ValueError, match=r"lengths has shape \(3,\)"):
        lm.loss(model, BATCH, mx.array([9, 9, 9]))
    with pytest.raises(ValueError, match=r"targets has shape \(3, 8\)"):
        lm.token_losses(model, BATCH, BATCH[:, 1:])
    with pytest.raises(ValueError, match="model returned a tuple"):
        lm.loss(Model(lambda m, h, _: (m.head(h), h)), BATCH, LENGTHS)
