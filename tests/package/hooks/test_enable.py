"""`enable()` and `disable()`: which layer is a head, what is replaced, and what is said."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.nn.losses import cross_entropy  # bound before the hooks are in place

import mlx_xent
from mlx_xent import Logits
from mlx_xent.compat.functions import TRANSFORMED_TYPE
from mlx_xent.hooks import stats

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
)
from ..support.graphs import matmuls, primitives
from ..support.memory import extra_bytes

pytestmark = [pytest.mark.filterwarnings("error:mlx_xent"), pytest.mark.usefixtures("tuned")]


def step(model):
    def loss():
        return nn.losses.cross_entropy(model(INPUTS), TARGETS).mean()

    return nn.value_and_grad(model, loss)()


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
def test_a_bad_size_replaces_nothing(size):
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
            if type(original) is type(step):
                assert inspect.signature(hook) == inspect.signature(original)
                assert pickle.loads(pickle.dumps(hook)) is hook

        class Layer:
            activation, normalized = mx.tanh, nn.log_softmax

        assert Layer().activation(mx.zeros(1)) == Layer().normalized(mx.zeros(1)) == 0
        compiled = mx.compile(step)
        assert type(compiled) is TRANSFORMED_TYPE and compiled.__name__ == "step"
        saved = pickle.dumps(nn.losses.cross_entropy)
    assert pickle.loads(saved) is nn.losses.cross_entropy


def test_a_transform_of_an_object_shows_it_as_it_is_now():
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


def test_a_name_that_was_imported_earlier_is_hooked_too():
    with enabled():
        assert matmuls(cross_entropy(Model()(INPUTS), TARGETS)) == CHUNKS


def test_logits_are_saved_as_plain_arrays_and_evaluated_as_asked(tmp_path):
    want = Model()(INPUTS)
    with enabled():
        z = lambda: Model()(INPUTS)  # noqa: E731
        mx.savez(tmp_path / "a", z=z())
        mx.save_safetensors(tmp_path / "b", {"z": z()})
        saved = [mx.load(tmp_path / name)["z"] for name in ("a.npz", "b.safetensors")]
        saved += [pickle.loads(pickle.dumps(z())), copy.deepcopy(z())]
        assert all(type(x) is mx.array and mx.array_equal(x, want) for x in saved)
        assert type(pickle.loads(pickle.dumps(z().max(-1)))) is mx.array
        mx.eval(stored := z()), mx.synchronize()
        assert mx.array_equal(stored, want) and not matmuls(cross_entropy(stored, TARGETS))


def edited(z):
    z[..., 1] = -9
    return z


WAYS_ON = {
    "itself": lambda z: z,
    "copy": copy.copy,
    "rows": lambda z: mx.stack([row - row.max(-1, keepdims=True) for row in z]),
    "edit": edited,
    "replace": lambda z: z.replace(precompute="none") if isinstance(z, Logits) else z,
    "array": lambda z: z.array() if isinstance(z, Logits) else z,
    "checkpoint": lambda z: mx.checkpoint(lambda z: z + 1)(z),
    "helper": lambda z: mx.compile(lambda z: z + 1)(z),
}


@pytest.mark.parametrize("way", WAYS_ON)
@pytest.mark.parametrize("read", [mlx_xent.cross_entropy, lambda z, _: z.max(-1)])
def test_a_write_through_a_numpy_view_is_kept_inside_a_derivative(read, way):
    def loss(model):
        np.asarray(logits := model(INPUTS))[..., 0] = 50
        return read(WAYS_ON[way](logits), TARGETS).mean()

    stats._warned.clear()
    with pytest.warns(RuntimeWarning, match="is storing"):
        got, want = both(lambda: nn.value_and_grad(model := Model(), loss)(model))
    assert_same(got, want)


def test_so_is_a_write_to_what_was_read():
    def loss(model):
        np.asarray(largest := (logits := model(INPUTS)).max(-1))[:] = 50
        return (largest - logits.logsumexp(-1)).mean()

    got, want = both(lambda: nn.value_and_grad(model := Model(), loss)(model)[0])
    assert want > 30
    assert_same(got, want)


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
    want = step(Model().unfreeze())
    if when == "after":
        monkeypatch.undo()
    with enabled():
        if when == "after":
            wrap()
        assert isinstance(Model()(INPUTS), Logits)
        assert_same(step(Model().unfreeze()), want)
    assert_same(step(Model().unfreeze()), want)
    monkeypatch.undo()
    mlx_xent.disable()
    assert not changed(before)


def test_another_tools_loss_is_not_skipped(monkeypatch):
    original = nn.losses.cross_entropy
    doubled = functools.wraps(original)(lambda *args: 2 * original(*args))
    monkeypatch.setattr(nn.losses, "cross_entropy", doubled)
    got, want = both(lambda: step(Model()))
    assert matmuls(got) == 2 * CHUNKS
    assert_same(got, want)


class Adapter(nn.Module):
    """One that the package has never heard of."""

    def __init__(self, base):
        super().__init__()
        self.base, self.drop = base, nn.Dropout(0.3)
        self.down, self.up = (mx.random.normal(s) / 4 for s in [(SIZE, 2), (2, VOCAB)])

    def __call__(self, x):
        return self.base(x) + (2.0 * ((self.drop(x) @ self.down) @ self.up)).astype(x.dtype)


def lora(base):
    layer = pytest.importorskip("mlx_lm.tuner.lora").LoRALinear.from_base(base, r=2, dropout=0.3)
    layer.lora_b = mx.random.normal(layer.lora_b.shape) / 40
    return layer


HEADS = {
    "with a bias": lambda m: nn.Linear(SIZE, VOCAB),
    "padded": lambda m: nn.Linear(SIZE, VOCAB + 3, bias=False),
    "tied": lambda m: lambda h: m.embed.as_linear(h),
    "a matmul": lambda m: lambda h: h @ m.embed.weight.T,
    "mx.matmul": lambda m: lambda h: 3 * mx.tanh(mx.matmul(h, m.embed.weight.T) / 3),
    "mlx-lm's LoRA": lambda m: lora(m.head),
    "any LoRA": lambda m: Adapter(m.head),
}


@pytest.mark.parametrize("name", HEADS)
def test_heads(name):
    def run():
        model = Model()
        model.head = HEADS[name](model)
        return step(model), isinstance(model(INPUTS), Logits)

    (got, is_found), (want, _) = both(run)
    assert is_found
    assert_same(got, want)


def test_a_layer_may_have_an_attribute_that_an_adapter_has():
    model = Model()
    model.embed.embedding, model.head.linear = [1], mx.ones(3)
    assert_same(*both(lambda: cross_entropy(model(INPUTS), TARGETS)))


def test_a_head_without_an_embedding():
    with enabled(1):
        assert isinstance(nn.Linear(4, 32)(mx.ones((2, 4))), Logits)
        assert type(nn.Linear(4, 16)(mx.ones((2, 4)))) is mx.array


def test_other_layers_and_small_heads_are_left_alone():
    model = Model()
    with enabled():
        hidden = model.hidden(INPUTS)
        assert type(nn.Linear(SIZE, 8 * VOCAB)(hidden)) is mx.array
        assert type(model(INPUTS[:1])) is mx.array
        assert isinstance(model(INPUTS[:2]), Logits)
    assert len({tuple(primitives(x)) for x in both(lambda: step(model), None)}) == 1


def test_a_wrong_guess_changes_no_result():
    class Wide(Model):
        def __init__(self):
            super().__init__()
            self.mlp = [nn.Linear(SIZE, VOCAB), nn.Linear(SIZE, VOCAB), nn.Linear(VOCAB, SIZE)]

        def hidden(self, tokens):
            x, (gate, up, down) = super().hidden(tokens), self.mlp
            return x + down(nn.silu(gate(x)) * up(x))

    with pytest.warns(RuntimeWarning, match="storing the logits"):
        assert_same(*both(lambda: step(Wide())))


@pytest.mark.parametrize(
    "pick",
    [
        lambda z: z[:, -1],
        lambda z: z.astype(mx.float32)[:, -1:, :],
        lambda z: mx.take_along_axis(z, mx.array([7, 200])[:, None, None], axis=1),
    ],
)
def test_a_prefill_projects_only_the_rows_that_are_read(pick):
    model, prompt = Model(vocab=8192), mx.random.randint(0, 8192, (2, 256))
    run = lambda prompt: mx.sort(pick(model(prompt)), axis=-1)  # noqa: E731
    assert_same(*both(lambda: run(prompt), 1 << 20))
    with enabled(1 << 20):
        assert extra_bytes(run, prompt, ballasts=0) < 1 << 20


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
def test_errors_are_mlxs(bad):
    def run():
        with pytest.raises((IndexError, TypeError, ValueError)) as error:
            bad(Model())
        return error.type, str(error.value)

    got, want = both(run)
    assert got == want


def test_layers_have_no_hooks_while_every_thread_generates():
    model, original = Model(), nn.Linear.__call__

    def generate():
        for _ in range(10):
            model(INPUTS[:, :1])
        return nn.Linear.__call__ is original

    with enabled(), ThreadPoolExecutor(1) as other:
        hidden = model.hidden(INPUTS)
        assert not other.submit(generate).result()  # this one may be on its way to a head
        assert generate() and isinstance(model(INPUTS), Logits)
        loss = lambda x: cross_entropy(model.head(x), TARGETS).mean()  # noqa: E731
        assert generate() and matmuls(mx.grad(loss)(hidden)) == 2 * CHUNKS


def test_threads():
    models = [Model(seed) for seed in range(4)]

    def run(model):
        if model is models[0]:  # which must not make the others' logits plain
            hidden = model.hidden(INPUTS)
            return mx.eval(y := mx.vmap(model.head)(hidden[None])) or (y, True)
        result = step(model)
        count = matmuls(result)
        return mx.eval(result) or (result, count == 2 * CHUNKS)

    want = [run(model)[0] for model in models]
    with enabled(), ThreadPoolExecutor(4) as pool:
        got, were_chunked = zip(*pool.map(run, models), strict=True)
    assert all(were_chunked)
    assert_same(list(got), want)


def test_one_warning_for_each_place_that_calls_a_model():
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


def test_heads_are_counted():
    models, (seen, read) = [Model(seed) for seed in range(3)], stats.count_heads()
    with enabled():
        step(models[0]), step(models[0]), models[1](INPUTS), models[2](INPUTS[:1])
    assert stats.count_heads() == (seen + 3, read + 1)


@pytest.mark.slow
def test_an_adapter_that_is_imported_later_is_known():
    script = """
import mlx_xent, mlx.core as mx, mlx.nn as nn
mlx_xent.enable(max_logit_bytes=1)
from mlx_lm.tuner.lora import LoRALinear
head = LoRALinear.from_base(nn.Linear(4, 64))
assert head(nn.Embedding(64, 4)(mx.arange(3))).head is head
"""
    subprocess.run([sys.executable, "-c", script], check=True)
