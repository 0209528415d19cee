"""`lm.logits` calls a model once, and returns what it would, with a `Logits` for each head."""

import functools
import threading
from collections import namedtuple
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import Logits, cross_entropy, lm

from ..support.architectures import build
from ..support.compare import assert_near, to_numpy
from ..support.graphs import primitives
from ..support.toy_lm import BATCH, SIZE, VOCAB, Model

pytestmark = pytest.mark.filterwarnings("error")
ENDINGS = PLAIN, SCALED, CAPPED = [
    lambda m, h, _: m.head(h),
    lambda m, h, _: m.head(h) / 3,
    lambda m, h, _: mx.tanh(m.head(h) / 30) * 30,
]
AUXILIARY = []


def assert_logit_free(logits, want):
    assert logits.head is not None
    assert logits.dtype == want.dtype
    assert_near(logits.array(), to_numpy(want), 1e-6)


@pytest.mark.parametrize("finish", ENDINGS)
def test_lm_logits_changes_the_model_and_its_arguments_as_one_call_does(finish):
    class Counting(Model):
        calls = 0

        def __call__(self, tokens, log, *, state):
            self.calls += 1
            self._aux = tokens.sum()
            log.append(tokens)
            state.total += 1
            logits = super().__call__(tokens)
            return SimpleNamespace(logits=logits)

    model, log, state = Counting(finish), [], SimpleNamespace(total=mx.array(0))
    for calls in 1, 2:
        logits = lm.logits(model, BATCH, log, state=state)
        assert model.calls == len(log) == state.total.item() == calls
        assert model._aux == BATCH.sum()
        assert_logit_free(logits, Model.__call__(model, BATCH))


@pytest.mark.parametrize("in_derivative", [False, True])
@pytest.mark.parametrize("edit", [np.asarray, lambda z: np.asarray(z[..., 1:])])
def test_a_models_write_to_its_logits_through_a_numpy_view_is_kept(edit, in_derivative):
    def ban(m, h, _):
        edit(logits := m.head(h))[..., 0] = -50
        return logits / 2

    def loss(get):
        return cross_entropy(get(), BATCH, reduction="mean")

    model = Model(ban)
    run = (lambda get: nn.value_and_grad(model, loss)(get)[0]) if in_derivative else loss
    with pytest.warns(RuntimeWarning, match="evaluated"):
        got = run(lambda: lm.logits(model, BATCH))
    assert model(BATCH).min() == -25
    assert_near(got, to_numpy(run(lambda: model(BATCH))), 1e-6)


def test_a_compiled_ending_edits_only_its_own_copy(hooked_compiled_calls):
    @mx.compile
    def halved(z):
        z /= 2
        return z

    model = Model(lambda m, h, _: (halved(z := m.head(h)), z))
    for got, want in zip(lm.logits(model, BATCH), model(BATCH), strict=True):
        assert_logit_free(got, want)


def test_a_cap_that_depends_on_state_is_that_of_this_call():
    def anneal(m, h, _):
        m.cap += 1
        return mx.tanh(m.head(h) / m.cap) * m.cap

    model = Model(anneal)
    model.cap = 1.0
    assert [lm.logits(model, BATCH).softcap for _ in range(2)] == [2, 3]


def test_lm_logits_runs_a_models_callbacks_and_closures_once():
    class Calling(Model):
        def __call__(self, tokens, *callbacks):
            [callback(1) for callback in (*callbacks, self.count)]
            return super().__call__(tokens)

    model, seen = Calling(CAPPED), []
    model.calls, model.count = 0, lambda n: setattr(model, "calls", model.calls + n)
    assert lm.logits(model, BATCH, seen.append, lambda n: seen.append(2 * n)).softcap == 30
    assert (seen, model.calls) == ([1, 2], 1)


@pytest.mark.parametrize("finish", ENDINGS)
def test_lm_logits_lets_a_model_append_to_a_global_once(finish):
    AUXILIARY.clear()
    model = Model(lambda m, h, t: AUXILIARY.append(h.square().mean()) or finish(m, h, t))
    assert lm.logits(model, BATCH).head is model.head
    assert len(AUXILIARY) == 1


def test_lm_logits_runs_a_checkpointed_function_once():
    model, norm = Model(lambda m, h, _: mx.tanh(m.head(m.body(h)))), nn.BatchNorm(SIZE)
    model.body, calls = mx.checkpoint(lambda h: (calls.append(1), norm(h))[1]), []
    assert lm.logits(model, BATCH).softcap == 1
    assert calls == [1]


Output = namedtuple("Output", "logits_of_tokens hidden")


@pytest.mark.parametrize(
    "pack", [lambda *xs: xs, lambda *xs: list(xs), Output, lambda z, h: {0: z, 1: h}]
)
def test_lm_logits_keeps_the_container_that_a_model_returns(pack):
    model = Model(lambda m, h, _: pack(m.head(h), mx.cumsum(h, 1)))
    got, want = lm.logits(model, BATCH), model(BATCH)
    assert type(got) is type(want) and type(got[1]) is mx.array
    assert_logit_free(got[0], want[0])
    assert mx.array_equal(got[1], want[1])


def test_each_of_a_models_heads_is_logit_free_and_gets_its_gradient(tuned):
    model = Model(lambda m, h, _: {"next": m.head(h), "later": (m.padded(h) / 2, None)})

    def loss(call):
        found = call(model, BATCH)
        both = found["next"], found["later"][0]
        assert call is not lm.logits or [z.head for z in both] == [model.head, model.padded]
        return sum(cross_entropy(z, BATCH, reduction="mean") for z in both)

    got, want = (nn.value_and_grad(model, loss)(call)[1] for call in (lm.logits, Model.__call__))
    for name in "mix", "head", "padded":
        assert_near(got[name]["weight"], to_numpy(want[name]["weight"]), 1e-5)


def test_a_compiled_helper_inside_the_model_stays_compiled():
    model = Model(lambda m, h, _: m.head(nn.silu(m.mix(h))))
    compiled = [name for name in primitives(model(BATCH)) if name.startswith("Compiled")]
    assert compiled and set(compiled) <= set(primitives(lm.logits(model, BATCH).hidden))


def test_a_compiled_ending_with_state_is_not_run_again(hooked_compiled_calls):
    state = [mx.array(2.0)]
    model = Model(lambda m, h, _: ending(m.head(h)))
    ending = mx.compile(lambda z: z * state[0], inputs=state)
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert_near(lm.logits(model, BATCH), to_numpy(model(BATCH)), 1e-6)


def test_a_compiled_ending_keeps_what_it_traced(hooked_compiled_calls):
    cap = 3.0
    ending = mx.compile(lambda z: cap * mx.tanh(z / cap))
    model = Model(lambda m, h, _: ending(m.head(h)))
    want, cap = to_numpy(model(BATCH)), 1.0
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert_near(lm.logits(model, BATCH), want, 1e-6)


def test_logits_split_into_codebooks_stay_logit_free():
    model = Model(lambda m, h, _: mx.split(m.head(h), [3], -1))
    for got, want in zip(lm.logits(model, BATCH), model(BATCH), strict=True):
        assert_logit_free(got, want)


@pytest.mark.parametrize("ending", [lambda z: z, mx.tanh])
def test_a_head_that_the_model_compiles_is_stored_with_a_warning(ending):
    model = Model(lambda m, h, _: mx.compile(lambda h: ending(m.head(h)))(h))
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert_near(lm.logits(model, BATCH).array(), to_numpy(model(BATCH)), 1e-6)


def test_a_random_cap_is_the_one_that_the_model_drew():
    model = Model(lambda m, h, _: mx.tanh(m.head(h) / mx.random.uniform(2, 9).item()))
    mx.random.seed(1)
    want = model(BATCH)
    mx.random.seed(1)
    assert_logit_free(lm.logits(model, BATCH), want)


def test_a_cap_in_float32_between_two_casts_is_recognised():
    model = Model(lambda m, h, _: mx.tanh(m.head(h).astype(mx.float32) / 4).astype(h.dtype))
    model.set_dtype(mx.bfloat16)
    logits = lm.logits(model, BATCH)
    assert (logits.scale, logits.softcap, logits.dtype) == (0.25, 1, mx.bfloat16)


def test_a_model_is_logit_free_again_after_a_call_that_stored_its_logits(recwarn):
    model, found = Model(None), []
    for model.finish in CAPPED, lambda m, h, _: mx.roll(m.head(h), 1, -1), CAPPED:
        found.append(lm.logits(model, BATCH).head is not None)
    assert found == [True, False, True] and len(recwarn) == 1


def test_a_narrower_head_is_found_by_the_next_call(recwarn):
    model, found = Model(None), []
    for name in "padded", "head", "head", "padded", "head":
        model.finish = lambda m, h, _, name=name: m[name](h)
        found.append((logits := lm.logits(model, BATCH)).head is model[name])
        assert_near(logits, to_numpy(model(BATCH)), 1e-6)
    assert found == [True, False, True, True, True]


def test_a_cap_that_applies_only_in_training_follows_the_models_mode():
    model = Model(lambda m, h, _: mx.tanh(m.head(h)) if m.training else m.head(h))
    assert [lm.logits(model.train(mode), BATCH).softcap for mode in (False, True)] == [None, 1]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_lm_logits_advances_a_kv_cache_as_the_model_does(name):
    caches = pytest.importorskip("mlx_lm.models.cache")
    model = build(name)
    ours, theirs = caches.make_prompt_cache(model), caches.make_prompt_cache(model)
    for tokens in BATCH[:, :5], BATCH[:, 5:]:
        assert_logit_free(lm.logits(model, tokens, cache=ours), model(tokens, cache=theirs))
    assert ours[0].offset == BATCH.shape[1]


@pytest.mark.parametrize("finish", ENDINGS)
def test_lm_logits_draws_the_models_dropout_and_leaves_the_same_random_state(finish):
    lora = pytest.importorskip("mlx_lm.tuner.lora")
    model = Model(lambda m, h, t: finish(m, m.dropout(h), t))
    model.head = lora.LoRALinear.from_base(model.head, dropout=0.5)
    model.head.lora_b = mx.random.normal(model.head.lora_b.shape)
    mx.random.seed(1)
    want, number = model(BATCH), mx.random.uniform()
    mx.random.seed(1)
    assert_logit_free(lm.logits(model, BATCH), want)
    assert mx.random.uniform() == number


def test_a_head_keeps_the_weight_that_the_model_swapped_in_for_the_call():
    def normalized(m, h, _):
        weight = m.head.weight
        m.head.weight = weight / mx.linalg.norm(weight, axis=1, keepdims=True)
        logits = m.head(h)
        m.head.weight = weight
        return logits

    model = Model(normalized)
    assert_logit_free(lm.logits(model, BATCH), model(BATCH))


def test_lm_logits_finds_the_head_anew_on_each_call():
    model = Model(lambda m, h, _: m.embed.as_linear(h) if m.tied else m.head(h))
    for model.tied in False, True, False:
        model.head = nn.Linear(SIZE, VOCAB)
        logits = lm.logits(model, BATCH)
        assert logits.head is (model.embed if model.tied else model.head)
        assert_logit_free(logits, model(BATCH))


def test_a_half_precision_head_keeps_the_models_rounding_and_dtype():
    model = Model(lambda m, h, _: (m.head(h) * 0.3).astype(mx.float32))
    model.set_dtype(mx.bfloat16)
    logits = lm.logits(model, BATCH)
    assert (logits.dtype, logits.scale) == (mx.float32, mx.array(0.3, mx.bfloat16).item())


@pytest.mark.parametrize("compilation", [mx.enable_compile, mx.disable_compile])
def test_a_learned_scale_gets_its_gradient(tuned, compilation):
    model, gain = Model(None), mx.array(1.5)

    def total(gain, ours):
        model.finish = lambda m, h, _: m.head(h) * gain
        return (lm.logits(model, BATCH) if ours else model(BATCH)).sum()

    compilation()
    try:
        assert_near(mx.grad(total)(gain, True), to_numpy(mx.grad(total)(gain, False)), 1e-6)
    finally:
        mx.enable_compile()


def test_an_overridden_call_that_wraps_its_parents_is_not_taken_for_a_linear():
    class Doubled(nn.Linear):
        @functools.wraps(nn.Linear.__call__)
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = Model(PLAIN)
    model.head = Doubled(SIZE, VOCAB)
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert mx.array_equal(lm.logits(model, BATCH), model(BATCH))
    with pytest.raises(ValueError, match="head is a Doubled whose __call__ was overridden"):
        Logits(mx.zeros(SIZE), model.head)


def test_logits_refuses_a_linear_whose_call_was_replaced(monkeypatch):
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: x @ self.weight.T)
    with pytest.raises(ValueError, match="head is a Linear whose __call__ was .* replaced"):
        Logits(mx.zeros(SIZE), nn.Linear(SIZE, VOCAB))


def test_lm_logits_takes_a_model_that_cannot_be_copied():
    model = Model(CAPPED)
    model.lock, model.steps = threading.Lock(), (step for step in range(9))
    assert_logit_free(lm.logits(model, BATCH), model(BATCH))
