"""Tests each kind of layer as a head, against PyTorch in float64 on its dequantized weights."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import Logits, linear_cross_entropy
from mlx_xent.loop.read import Read

from ..support.compare import assert_near
from ..support.module_heads import CLASSES, ROWS, SIZE, compare, make_base, torch_logits, wrap
from ..support.reference import problem, to_torch, torch_loss


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("kind", ["linear", "embedding"])
def test_a_dense_or_quantized_layer_as_head_matches_float64(tuned, kind, mode, reduction):
    compare(make_base(kind, mode), reduction)


WRAPPED = [
    ("LoRA", "linear", None),
    ("LoRA", "linear", "affine"),
    ("LoRA", "embedding", None),
    ("LoRA", "embedding", "mxfp4"),
    ("DoRA", "linear", None),
    ("DoRA", "linear", "affine"),
    ("DoRA", "embedding", None),
]


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("wrapper", "kind", "mode"), WRAPPED)
def test_a_lora_or_dora_head_matches_float64(tuned, wrapper, kind, mode, reduction):
    compare(wrap(make_base(kind, mode), wrapper), reduction)


@pytest.mark.parametrize(("wrapper", "kind", "mode"), WRAPPED)
def test_a_head_whose_chunks_are_padded_matches_float64(tuned, wrapper, kind, mode, monkeypatch):
    """A kink beside a learned operand pads each chunk to 5 rows, if a joint pass might follow."""
    monkeypatch.setattr(Read, "rows_of_joint_pass", lambda _: ROWS)  # Float32 would never have one.
    model = nn.Module()
    model.head = wrap(make_base(kind, mode), wrapper)
    model.hidden = mx.random.normal((ROWS, SIZE))
    model.offsets = mx.random.normal((ROWS, 1))

    def loss():
        z = Logits(model.hidden, model.head, max_logit_bytes=20 * CLASSES * 4)
        return (z - model.offsets).abs().sum()

    parameters = tree_flatten(model.trainable_parameters())
    exact = {name: to_torch(x, grad=True) for name, x in parameters}
    of_head = {name.removeprefix("head."): x for name, x in exact.items()}
    want = (torch_logits(model.head, exact["hidden"], of_head) - exact["offsets"]).abs().sum()
    want.backward()

    got, grads = nn.value_and_grad(model, loss)()
    assert_near(got, want, 1e-5)
    for name, grad in tree_flatten(grads):
        assert_near(grad, exact[name].grad, 1e-5)


@pytest.mark.parametrize("wrapper", ["LoRA", "DoRA"])
def test_an_adapter_on_a_trainable_layer_matches_float64(tuned, wrapper):
    compare(wrap(make_base("linear", None), wrapper).unfreeze(), "mean")


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("wrapper", ["LoRA", "DoRA"])
def test_an_adapters_dropout_is_the_same_in_forward_and_backward(tuned, wrapper, reduction):
    head = wrap(make_base("linear", None), wrapper, dropout=0.5)
    mx.random.seed(7)
    mask = head.dropout(mx.ones((ROWS, SIZE)))
    assert 0.3 < (mask == 0).mean() < 0.7
    compare(head, reduction, mask)


def test_a_quantized_head_in_bfloat16_is_close_to_float64(tuned):
    weight = (mx.random.normal((256, 128), key=mx.random.key(0)) / 8).astype(mx.bfloat16)
    head = nn.QuantizedLinear(128, 256, bias=False)
    head.weight, head.scales, head.biases = mx.quantize(weight)
    x = mx.random.normal((128, 128), key=mx.random.key(1)).astype(mx.bfloat16)
    targets = problem((128, 256))[1]
    loss, grad = mx.value_and_grad(
        lambda x: linear_cross_entropy(x, head, targets, reduction="mean", max_logit_bytes=2**15)
    )(x)

    exact = to_torch(x, grad=True)
    weight = mx.dequantize(
        head.weight, head.scales.astype(mx.float32), head.biases.astype(mx.float32)
    )
    want = torch_loss(exact @ to_torch(weight).T, to_torch(targets), reduction="mean")
    want.backward()
    assert_near(loss, want, 2**-8)
    assert_near(grad, exact.grad, 2**-5)


def test_trainable_quantization_scales_get_their_gradients(tuned):
    head = make_base("linear", "affine")
    head.unfreeze(keys=["scales", "biases"])
    x, targets = mx.random.normal((ROWS, SIZE)), problem((ROWS, CLASSES))[1]
    grads = nn.value_and_grad(
        head, lambda: linear_cross_entropy(x, head, targets, reduction="sum", max_logit_bytes=2000)
    )()[1]

    one = mx.ones_like(head.scales)
    levels = to_torch(mx.dequantize(head.weight, one, 0 * one))
    scales, biases = to_torch(head.scales, grad=True), to_torch(head.biases, grad=True)
    logits = to_torch(x) @ (levels * scales + biases).T + to_torch(head.bias)
    torch_loss(logits, to_torch(targets), reduction="sum").backward()
    assert_near(grads["scales"], scales.grad, 1e-5)
    assert_near(grads["biases"], biases.grad, 1e-5)
