"""Modules as heads, against PyTorch in float64 on their dequantized weights."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import linear_cross_entropy

from ..support.compare import assert_near
from ..support.module_heads import CLASSES, ROWS, SIZE, compare, make_base, torch_logits, wrap
from ..support.reference import problem, to_torch, torch_loss


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("kind", ["linear", "embedding"])
def test_layers(tuned, kind, mode, reduction):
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
def test_wrappers(tuned, wrapper, kind, mode, reduction):
    compare(wrap(make_base(kind, mode), wrapper), reduction)


@pytest.mark.parametrize("wrapper", ["LoRA", "DoRA"])
def test_a_wrapper_of_a_trainable_layer(tuned, wrapper):
    compare(wrap(make_base("linear", None), wrapper).unfreeze(), "mean")


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("wrapper", ["LoRA", "DoRA"])
def test_dropout_is_the_same_in_forward_and_backward(tuned, wrapper, reduction):
    head = wrap(make_base("linear", None), wrapper, dropout=0.5)
    mx.random.seed(7)
    mask = head.dropout(mx.ones((ROWS, SIZE)))
    assert 0.3 < (mask == 0).mean() < 0.7
    compare(head, reduction, mask)


def test_a_quantized_head_in_bfloat16(tuned):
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


@pytest.mark.parametrize("wrapper", ["LoRA", "DoRA"])
def test_float16_adapter_gradients_do_not_overflow(tuned, wrapper):
    """Summed over the rows these pass 65504. Their means do not."""
    base = make_base("linear", None)
    base.set_dtype(mx.float16)
    head = wrap(base, wrapper)
    head.lora_b /= 64
    x = mx.broadcast_to(40 * mx.random.normal((SIZE,)), (8192, SIZE)).astype(mx.float16)
    zeros = mx.zeros(8192, mx.int32)
    grads = nn.value_and_grad(
        head, lambda: linear_cross_entropy(x, head, zeros, reduction="mean")
    )()[1]

    exact = {k: to_torch(v, grad=True) for k, v in tree_flatten(head.trainable_parameters())}
    torch_loss(torch_logits(head, to_torch(x[:1]), exact), to_torch(zeros[:1])).sum().backward()
    assert exact["lora_b"].grad.abs().max() * 8192 / head.scale > 65504
    for name, grad in tree_flatten(grads):
        assert_near(grad, exact[name].grad, 2**-6)


def test_trainable_quantization_scales(tuned):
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
