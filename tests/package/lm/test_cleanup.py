"""`lm.logits` leaves the model and MLX as it found them, even after an error or among threads."""

import gc
import inspect
import pickle
import sys
import threading
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, lm

from ..support.compare import assert_near, to_numpy
from ..support.toy_lm import BATCH, SIZE, Model

pytestmark = pytest.mark.filterwarnings("error")
ENDINGS = PLAIN, SCALED, CAPPED = [
    lambda m, h, _: m.head(h),
    lambda m, h, _: m.head(h) / 3,
    lambda m, h, _: mx.tanh(m.head(h) / 30) * 30,
]


def state_of(model):
    """Return the state of the model's layers, and of each namespace that a hook could be in."""
    layers = [(k, type(m), m.training, list(m), list(vars(m))) for k, m in model.named_modules()]
    spaces = mx, mx.array, type(nn.silu), nn.Linear, nn.Embedding, nn.QuantizedLinear
    return layers, [{k: id(x) for k, x in vars(space).items()} for space in spaces]


def stashing(kept):
    def finish(m, h, _):
        kept.append(m.padded(h))
        return mx.tanh(m.head(h))

    return finish


def has_recipe(x):
    """Whether `x` keeps more than its values, or ops on it are still followed."""
    return isinstance(x, Logits) or any(vars(x).values()) or type(x / 2) is not mx.array


def test_logits_that_a_model_keeps_and_does_not_return_become_plain_arrays():
    model = Model(stashing(kept := []))
    assert lm.logits(model, BATCH).head is model.head
    assert not has_recipe(kept[0])
    assert type(pickle.loads(pickle.dumps(kept[0]))) is mx.array


def test_lm_logits_restores_the_model_and_mlx_after_an_error():
    kept = []
    model = Model(lambda m, h, t: stashing(kept)(m, h, t) + {}["broken model"])
    before = state_of(model)
    with pytest.raises(KeyError, match="broken model"):
        lm.logits(model, BATCH)
    assert state_of(model) == before and not has_recipe(kept[0])


def test_lm_logits_restores_the_model_and_mlx_after_ctrl_c_at_any_call():
    """Python delivers a signal when a function starts, among other places."""
    model = Model(stashing(kept := []))
    before, interrupted = state_of(model), 0

    def interrupt(frame, *_):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and not next(countdown):
            raise KeyboardInterrupt

    while True:
        countdown = iter(range(interrupted, -(10**9), -1))
        try:
            sys.settrace(interrupt)
            lm.logits(model, BATCH)
            break
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        assert state_of(model) == before and not any(map(has_recipe, kept)), interrupted
        kept.clear()
    assert interrupted > 100


@pytest.mark.parametrize("finish", ENDINGS)
def test_token_losses_holds_neither_memory_nor_the_model_after_it_returns(tuned, finish):
    model = Model(finish)
    mx.eval(model.parameters(), lm.token_losses(Model(finish), BATCH, BATCH))
    state = state_of(model)
    gc.collect()
    mx.synchronize()
    gc.disable()
    try:
        before = mx.get_active_memory()
        mx.eval(lm.token_losses(model, BATCH, BATCH))
        mx.synchronize()
        assert mx.get_active_memory() - before < BATCH.size * SIZE * 4
        assert state_of(model) == state
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_threads_can_call_one_model_at_once_with_and_without_lm_logits():
    """Each thread is inside the model while the others enter it or leave it."""
    barrier, results = threading.Barrier(3, timeout=60), {}

    def finish(m, h, _):
        barrier.wait()
        logits = m.head(h)
        barrier.wait()
        return mx.tanh(logits)

    model = Model(finish)
    mx.eval(model.parameters(), BATCH)
    before = state_of(model)

    def work(i):
        logits = lm.logits(model, BATCH[i]) if i else model(BATCH[i])
        results[i] = type(logits), getattr(logits, "head", None), to_numpy(logits)

    with mx.stream(mx.cpu):
        threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    model.finish = PLAIN
    assert state_of(model) == before
    for i, (kind, head, values) in results.items():
        assert kind is (Logits if i else mx.array) and head is (model.head if i else None)
        assert_near(mx.tanh(model(BATCH[i])), values, 1e-6)
    assert len(results) == 3
