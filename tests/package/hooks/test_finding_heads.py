"""Tests which layers `enable()` takes for a head, and that its choice changes no result."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.nn.losses import cross_entropy

import mlx_xent
from mlx_xent import Logits

from ..support.enabled import (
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
from ..support.graphs import matmuls, primitives
from ..support.process import run_python

pytestmark = [pytest.mark.filterwarnings("error:mlx_xent"), pytest.mark.usefixtures("tuned")]


class Adapter(nn.Module):
    """An adapter that the package has never heard of."""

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
def test_each_kind_of_head_is_found_and_gives_stock_mlxs_gradients(name):
    def run():
        model = Model()
        model.head = HEADS[name](model)
        return loss_and_gradients(model), isinstance(model(INPUTS), Logits)

    (got, is_found), (want, _) = both(run)
    assert is_found
    assert_same(got, want)


def test_a_layer_may_have_an_attribute_that_an_adapter_has():
    model = Model()
    model.embed.embedding, model.head.linear = [1], mx.ones(3)
    assert_same(*both(lambda: cross_entropy(model(INPUTS), TARGETS)))


def test_without_an_embedding_only_a_much_wider_layer_is_a_head():
    with enabled(1):
        assert isinstance(nn.Linear(4, 32)(mx.ones((2, 4))), Logits)
        assert type(nn.Linear(4, 16)(mx.ones((2, 4)))) is mx.array


@pytest.mark.usefixtures("hooked_compiled_calls")
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mx.compile(f)], ids=["eager", "compiled"])
def test_a_bare_matmul_is_a_head_in_a_model_without_an_embedding_layer(wrap):
    def loss(weights):
        logits = weights["table"][INPUTS] @ weights["head"]
        found.append(isinstance(logits, Logits))
        return cross_entropy(logits, TARGETS).mean()

    found = []
    weights = {"table": mx.random.normal((VOCAB, 8)), "head": mx.random.normal((8, VOCAB))}
    assert_same(*both(lambda: wrap(mx.value_and_grad(loss))(weights)))
    assert found[0] is False and found[1:] and all(found[1:])


def test_classes_names_heads_that_no_guess_finds():
    model = Model()
    heads = [nn.Linear(SIZE, width) for width in (8, 200, 201)]

    def found():
        return [isinstance(head(model.hidden(INPUTS)), Logits) for head in (*heads, model.head)]

    with enabled(64):
        assert found() == [False, False, False, True]
        mlx_xent.enable(classes=200)
        assert found() == [False, True, False, True]
        mlx_xent.enable(classes=(8, 201))
        mlx_xent.enable()
        assert found() == [True, False, True, True]
        loss = cross_entropy(heads[0](model.hidden(INPUTS)), TARGETS % 8)
    assert_same(loss, cross_entropy(heads[0](model.hidden(INPUTS)), TARGETS % 8))


@pytest.mark.parametrize("classes", [0, [4, -1], 2.5, "96", b"96", True])
def test_enable_refuses_classes_that_are_not_positive_integers_and_hooks_nothing(classes):
    with pytest.raises(ValueError, match="classes"):
        mlx_xent.enable(classes=classes)
    assert type(Model()(INPUTS)) is mx.array and not hasattr(mx.sum, "__wrapped__")


def test_enable_leaves_inner_layers_and_small_heads_alone():
    model = Model()
    with enabled():
        hidden = model.hidden(INPUTS)
        assert type(nn.Linear(SIZE, 8 * VOCAB)(hidden)) is mx.array
        assert type(model(INPUTS[:1])) is mx.array
        assert isinstance(model(INPUTS[:2]), Logits)
    assert len({tuple(primitives(x)) for x in both(lambda: loss_and_gradients(model), None)}) == 1


def test_taking_an_inner_layer_for_a_head_changes_no_result():
    class Wide(Model):
        def __init__(self):
            super().__init__()
            self.mlp = [nn.Linear(SIZE, VOCAB), nn.Linear(SIZE, VOCAB), nn.Linear(VOCAB, SIZE)]

        def hidden(self, tokens):
            x, (gate, up, down) = super().hidden(tokens), self.mlp
            return x + down(nn.silu(gate(x)) * up(x))

    with pytest.warns(RuntimeWarning, match="storing the logits"):
        assert_same(*both(lambda: loss_and_gradients(Wide())))


def test_each_thread_finds_its_own_head_while_another_is_inside_vmap():
    models = [Model(seed) for seed in range(4)]

    def run(model):
        if model is models[0]:  # which must not make the others' logits plain
            hidden = model.hidden(INPUTS)
            return mx.eval(y := mx.vmap(model.head)(hidden[None])) or (y, True)
        result = loss_and_gradients(model)
        count = matmuls(result)
        return mx.eval(result) or (result, count == 2 * CHUNKS)

    want = [run(model)[0] for model in models]
    with enabled(), ThreadPoolExecutor(4) as pool:
        got, were_chunked = zip(*pool.map(run, models), strict=True)
    assert all(were_chunked)
    assert_same(list(got), want)


@pytest.mark.slow
def test_an_adapter_that_is_imported_after_enable_is_a_head():
    script = """
import mlx_xent, mlx.core as mx, mlx.nn as nn
mlx_xent.enable(max_logit_bytes=1)
from mlx_lm.tuner.lora import LoRALinear
head = LoRALinear.from_base(nn.Linear(4, 64))
assert head(nn.Embedding(64, 4)(mx.arange(3))).head is head
"""
    done = run_python(script)
    assert done.returncode == 0, done.stderr
