"""Tests that a layer is taken apart only if its entries are the arrays that its own call uses."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, cross_entropy, lm

from ..support.enabled import INPUTS, SIZE, TARGETS, VOCAB, assert_same, both

pytestmark = [
    pytest.mark.usefixtures("tuned"),
    pytest.mark.filterwarnings("ignore:mlx_xent is storing"),
]


def noisy(name, x):
    """Adds weight noise, so that one access too many would show in the random stream."""
    is_changed = name in ("weight", "scales") and x is not None and x.dtype == mx.float32
    return x * mx.random.uniform(1, 2, x.shape) if is_changed else x


def overriding(base, **members):
    return type("Custom", (base,), members)


def by_item(self, name):
    return noisy(name, dict.__getitem__(self, name))


def by_attribute(self, name):
    return noisy(name, nn.Module.__getattr__(self, name))


def by_get(self, name, default=None):
    found = dict.get(self, name, default)
    return 2 * found if name == "biases" and found is not None else found


def shadowed():
    layer = nn.Embedding(VOCAB, SIZE)
    vars(layer)["weight"] = 3 * layer.weight
    return layer


def borrowed():
    layer = nn.Embedding(VOCAB, SIZE)
    layer.as_linear = nn.Embedding(VOCAB, SIZE).as_linear
    return layer


def adapter(kind, base=None, **members):
    module = pytest.importorskip(f"mlx_lm.tuner.{kind.lower()}")
    layer = getattr(module, f"{kind}Linear").from_base(nn.Linear(SIZE, VOCAB))
    layer.lora_b = mx.random.normal(layer.lora_b.shape) / 10
    layer.linear = base or layer.linear
    object.__setattr__(layer, "__class__", overriding(type(layer), **members))
    return layer


# Each key starts with the name that the error message has to give.
HEADS = {
    "__getitem__": lambda: overriding(nn.Linear, __getitem__=by_item)(SIZE, VOCAB),
    "__getattr__": lambda: overriding(nn.Embedding, __getattr__=by_attribute)(VOCAB, SIZE),
    "get": lambda: overriding(nn.QuantizedLinear, get=by_get)(64, VOCAB),
    "weight": shadowed,
    "as_linear": borrowed,
    "lora_b": lambda: adapter("LoRA", lora_b=property(lambda self: 2 * self["lora_b"])),
    "m": lambda: adapter("DoRA", m=property(lambda self: 2 * self["m"])),
    "_dequantized_weight": lambda: adapter(
        "DoRA", _dequantized_weight=lambda self: 2 * self.linear.weight
    ),
    "__getitem__ inside": lambda: adapter("LoRA", HEADS["__getitem__"]()),
}


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 64 if name == "get" else SIZE), HEADS[name]()

    def __call__(self, tokens):
        return getattr(self.head, "as_linear", self.head)(self.embed(tokens))


@pytest.mark.parametrize("name", HEADS)
def test_an_overridden_layer_gives_stocks_loss_and_gradient_under_enable(name):
    def run():
        model = Model(name)
        loss = lambda: nn.losses.cross_entropy(model(INPUTS), TARGETS).mean()  # noqa: E731
        with mx.stream(mx.cpu):  # on Hopper GPUs, MLX's quantized matmul is wrong in float32
            return nn.value_and_grad(model.embed, loss)()

    assert_same(*both(run))


@pytest.mark.parametrize("name", HEADS)
def test_lm_logits_gives_the_logits_of_an_overridden_layer(name):
    model = Model(name)
    mx.random.seed(1)
    want = cross_entropy(model(INPUTS), TARGETS)
    mx.random.seed(1)
    assert_same(cross_entropy(lm.logits(model, INPUTS), TARGETS), want)


@pytest.mark.parametrize("name", HEADS)
def test_logits_refuses_an_overridden_layer_and_names_the_cause(name):
    model = Model(name)
    with pytest.raises(ValueError, match=f"whose {name.split()[0]} was overridden"):
        Logits(model.embed(INPUTS), model.head)


def test_a_layer_that_overrides_only_what_its_call_does_not_use_is_a_head():
    head = overriding(nn.Linear, _extra_repr=lambda self: "", bias=False)(SIZE, VOCAB, bias=False)
    assert Logits(mx.ones((2, SIZE)), head).head is head


@pytest.mark.parametrize(("kind", "entry"), [(nn.Embedding, "bias"), (nn.Linear, "scales")])
def test_an_entry_that_the_layers_call_does_not_use_is_left_out(kind, entry):
    layer = kind(VOCAB, SIZE) if kind is nn.Embedding else kind(SIZE, VOCAB)
    layer[entry], hidden = mx.random.normal((VOCAB,)), mx.random.normal((*TARGETS.shape, SIZE))
    want = cross_entropy(getattr(layer, "as_linear", layer)(hidden), TARGETS)
    assert_same(cross_entropy(Logits(hidden, layer), TARGETS), want)
