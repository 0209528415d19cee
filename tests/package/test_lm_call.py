"""`lm.logits` calls a model once, and leaves no trace."""

import functools
import gc
import threading
import weakref
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, lm
from mlx_xent.lm import split

from .architectures import build
from .graphs import primitives
from .reference import assert_near, to_numpy
from .test_lm import BATCH, SIZE, SPLITS, VOCAB, Model, forget_warnings  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error")
ENDINGS = [SPLITS[name][0] for name in ("linear", "scaled after", "capped")]


def assert_split(logits, want):
    assert logits.head is not None
    assert logits.dtype == want.dtype
    assert_near(logits.array(), to_numpy(want), 1e-6)


@pytest.mark.parametrize("finish", ENDINGS)
def test_the_model_and_its_arguments_see_one_call(finish):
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
        assert_split(logits, Model.__call__(model, BATCH))


def test_a_cap_that_depends_on_state_is_that_of_this_call():
    def anneal(m, h, _):
        m.cap += 1
        return mx.tanh(m.head(h) / m.cap) * m.cap

    model = Model(anneal)
    model.cap = 1.0
    assert [lm.logits(model, BATCH).softcap for _ in range(2)] == [2, 3]


def test_callbacks_and_closures_see_one_call():
    class Calling(Model):
        def __call__(self, tokens, *callbacks):
            [callback(1) for callback in (*callbacks, self.count)]
            return super().__call__(tokens)

    model, seen = Calling(ENDINGS[2]), []
    model.calls, model.count = 0, lambda n: setattr(model, "calls", model.calls + n)
    assert lm.logits(model, BATCH, seen.append, lambda n: seen.append(2 * n)).softcap == 30
    assert (seen, model.calls) == ([1, 2], 1)


def test_state_behind_a_checkpoint_moves_once():
    model, norm = Model(lambda m, h, _: mx.tanh(m.head(m.body(h)))), nn.BatchNorm(SIZE)
    model.body, calls = mx.checkpoint(lambda h: (calls.append(1), norm(h))[1]), []
    with pytest.warns(RuntimeWarning, match="checkpointed function"):
        lm.logits(model, BATCH)
    assert calls == [1]


@pytest.mark.parametrize("ending", [lambda z: z, mx.tanh])
def test_a_head_that_the_model_compiles(ending):
    model = Model(lambda m, h, _: mx.compile(lambda h: ending(m.head(h)))(h))
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert_near(lm.logits(model, BATCH).array(), to_numpy(model(BATCH)), 1e-6)


def test_a_random_cap_is_the_one_that_the_model_drew():
    model = Model(lambda m, h, _: mx.tanh(m.head(h) / mx.random.uniform(2, 9).item()))
    mx.random.seed(1)
    want = model(BATCH)
    mx.random.seed(1)
    assert_split(lm.logits(model, BATCH), want)


def test_a_cap_in_float32_between_casts():
    model = Model(lambda m, h, _: mx.tanh(m.head(h).astype(mx.float32) / 4).astype(h.dtype))
    model.set_dtype(mx.bfloat16)
    logits = lm.logits(model, BATCH)
    assert (logits.scale, logits.softcap, logits.dtype) == (0.25, 1, mx.bfloat16)


def test_one_odd_call_does_not_end_the_saving(recwarn):
    model, found = Model(None), []
    for model.finish in ENDINGS[2], lambda m, h, _: m.head(h) + 1, ENDINGS[2]:
        found.append(lm.logits(model, BATCH).head is not None)
    assert found == [True, False, True] and len(recwarn) == 1


def test_a_cap_only_in_training():
    model = Model(lambda m, h, _: mx.tanh(m.head(h)) if m.training else m.head(h))
    assert [lm.logits(model.train(mode), BATCH).softcap for mode in (False, True)] == [None, 1]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_kv_cache(name):
    caches = pytest.importorskip("mlx_lm.models.cache")
    model = build(name)
    ours, theirs = caches.make_prompt_cache(model), caches.make_prompt_cache(model)
    for tokens in BATCH[:, :5], BATCH[:, 5:]:
        assert_split(lm.logits(model, tokens, cache=ours), model(tokens, cache=theirs))
    assert ours[0].offset == BATCH.shape[1]


@pytest.mark.parametrize("finish", ENDINGS)
def test_a_seed_gives_the_same_dropout_and_the_same_next_number(finish):
    lora = pytest.importorskip("mlx_lm.tuner.lora")
    model = Model(lambda m, h, t: finish(m, m.dropout(h), t))
    model.head = lora.LoRALinear.from_base(model.head, dropout=0.5)
    model.head.lora_b = mx.random.normal(model.head.lora_b.shape)
    mx.random.seed(1)
    want, number = model(BATCH), mx.random.uniform()
    mx.random.seed(1)
    assert_split(lm.logits(model, BATCH), want)
    assert mx.random.uniform() == number


def test_a_weight_that_is_swapped_for_the_call():
    def normalized(m, h, _):
        weight = m.head.weight
        m.head.weight = weight / mx.linalg.norm(weight, axis=1, keepdims=True)
        logits = m.head(h)
        m.head.weight = weight
        return logits

    model = Model(normalized)
    assert_split(lm.logits(model, BATCH), model(BATCH))


def test_the_head_is_looked_up_anew():
    model = Model(lambda m, h, _: m.embed.as_linear(h) if m.tied else m.head(h))
    for model.tied in False, True, False:
        model.head = nn.Linear(SIZE, VOCAB)
        logits = lm.logits(model, BATCH)
        assert logits.head is (model.embed if model.tied else model.head)
        assert_split(logits, model(BATCH))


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
        return (lm.logits(model, BATCH).array() if ours else model(BATCH)).sum()

    compilation()
    try:
        with pytest.warns(RuntimeWarning, match="depends on its parameters"):
            assert_near(mx.grad(total)(gain, True), to_numpy(mx.grad(total)(gain, False)), 1e-6)
    finally:
        mx.enable_compile()


def test_a_subclass_that_passes_for_its_parent():
    class Doubled(nn.Linear):
        @functools.wraps(nn.Linear.__call__)
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = Model(SPLITS["linear"][0])
    model.head = Doubled(SIZE, VOCAB)
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert mx.array_equal(lm.logits(model, BATCH).array(), model(BATCH))
    with pytest.raises(ValueError, match="head is a Doubled whose __call__ was overridden"):
        Logits(mx.zeros(SIZE), model.head)


def test_a_replaced_method_is_named(monkeypatch):
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: x @ self.weight.T)
    with pytest.raises(ValueError, match="head is a Linear whose __call__ was .* replaced"):
        Logits(mx.zeros(SIZE), nn.Linear(SIZE, VOCAB))


@pytest.mark.parametrize(("ending", "splits"), [("scaled after", True), ("capped", False)])
def test_what_cannot_be_copied_matters_only_to_a_cap(ending, splits, recwarn):
    model = Model(SPLITS[ending][0])
    model.lock, model.steps = threading.Lock(), (step for step in range(9))
    logits = lm.logits(model, BATCH)
    assert (logits.head is not None) == splits
    assert ["cannot be copied" in str(warning.message) for warning in recwarn] == [True] * (
        not splits
    )
    assert_near(logits.array(), to_numpy(model(BATCH)), 1e-6)


def test_only_the_graph_after_the_head_is_listed(monkeypatch):
    model, sizes, print_graph = Model(SPLITS["capped"][0]), [], mx.export_to_dot

    def counting(file, *arrays, **named):
        with monkeypatch.context() as patch:
            patch.setattr(mx, "export_to_dot", print_graph)
            sizes.append(primitives(*arrays))
        print_graph(file, *arrays, **named)

    monkeypatch.setattr(mx, "export_to_dot", counting)
    assert lm.logits(model, BATCH).softcap == 30
    assert len(sizes) == 1 and len(sizes[0]) < 10 and "Gather" not in sizes[0]


def state_of(model):
    return [(k, type(m), m.training, list(m), list(vars(m))) for k, m in model.named_modules()]


def test_the_model_is_left_as_it_was_found_after_an_error():
    model = Model(lambda m, h, _: m.head(h) + {}["broken model"])
    before = state_of(model)
    with pytest.raises(KeyError, match="broken model"):
        lm.logits(model, BATCH)
    assert state_of(model) == before


@pytest.mark.parametrize("finish", ENDINGS)
def test_nothing_outlives_the_call(tuned, finish):
    model = Model(finish)
    mx.eval(model.parameters(), lm.token_losses(Model(finish), BATCH, BATCH))
    state = state_of(model)
    gc.collect(), mx.synchronize(), gc.disable()
    try:
        before = mx.get_active_memory()
        mx.eval(lm.token_losses(model, BATCH, BATCH)), mx.synchronize()
        assert mx.get_active_memory() - before < BATCH.size * SIZE * 4
        assert state_of(model) == state
        alive, key = weakref.ref(model), (id(model), True)
        assert key in split._hints
        del model
        assert alive() is None and key not in split._hints
    finally:
        gc.enable()


def test_two_threads_share_a_model():
    """Each thread is inside the model while the other one enters it or leaves it."""
    barrier, results = threading.Barrier(2, timeout=60), {}

    def finish(m, h, _):
        barrier.wait()
        logits = m.head(h)
        barrier.wait()
        return logits

    model = Model(finish)
    mx.eval(model.parameters(), BATCH)
    before = state_of(model)

    def work(i):
        logits = lm.logits(model, BATCH[i])
        results[i] = logits.head, to_numpy(logits.array())

    with mx.stream(mx.cpu):
        threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    model.finish = SPLITS["linear"][0]
    assert state_of(model) == before
    for i in range(2):
        assert results[i][0] is model.head
        assert_near(model(BATCH[i]), results[i][1], 1e-6)
