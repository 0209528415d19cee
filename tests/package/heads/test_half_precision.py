"""Tests a head's gradients in half precision, against float64 and beside unfused MLX."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

from mlx_xent import Logits, linear_cross_entropy, map_logits

from ..support.compare import assert_near, to_numpy
from ..support.module_heads import SIZE, make_base, torch_logits, wrap
from ..support.reference import to_torch, torch_loss


def normal(*shape, std=1.0, seed=0):
    return std * mx.random.normal(shape, key=mx.random.key(seed))


def plain_losses(logits, targets):
    z = logits.astype(mx.float32)
    return mx.logsumexp(z, -1) - mx.take_along_axis(z, targets[:, None], -1)[:, 0]


def errors(got, want):
    """Relative, in norm: of the whole array, and of its worst row."""
    want = want.detach().numpy()
    error = to_numpy(got) - want
    rows = np.linalg.norm(error, axis=-1) / np.linalg.norm(want, axis=-1)
    return np.linalg.norm(error) / np.linalg.norm(want), rows.max()


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("chunks", [4, 5, 16, pytest.param(256, marks=pytest.mark.slow)])
def test_the_heads_gradient_does_not_get_worse_with_more_chunks(tuned, chunks, dtype):
    rows, size, classes = 64 * chunks - 1, 96, 256  # the weight is 1.5 chunks, so it has blocks
    hidden = (normal(rows, size) + normal(size, seed=1)).astype(dtype)  # states share a mean
    weight = normal(classes, size, std=0.03, seed=2).astype(dtype)
    targets = mx.random.categorical(-mx.log(mx.arange(1, classes + 1)), num_samples=rows)
    options = {"reduction": "mean", "max_logit_bytes": 64 * classes * 2, "precompute": "all"}
    got = mx.grad(lambda w: linear_cross_entropy(hidden, w, targets, **options))(weight)
    plain = mx.grad(lambda w: plain_losses(hidden @ w.T, targets).mean())(weight)

    exact = to_torch(weight, grad=True)
    torch_loss(to_torch(hidden) @ exact.T, to_torch(targets), reduction="mean").backward()
    whole, worst_row = errors(got, exact.grad)
    assert whole <= 2.0**-8
    assert worst_row <= 2 * errors(plain, exact.grad)[1]


@pytest.mark.parametrize("mode", [None, "affine", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("size", [1e-2, 1e-5])
def test_an_adapter_near_zero_gets_its_gradient_in_float16(tuned, size, mode):
    lora = pytest.importorskip("mlx_lm.tuner.lora")
    base = nn.Linear(64, 256, bias=False)
    base.set_dtype(mx.float16)
    weight = base.weight
    if mode:
        base = base.to_quantized(mode=mode)
        sizes = base.group_size, base.bits, mode
        weight = mx.dequantize(
            base.weight, base.scales, base.get("biases"), *sizes, dtype=mx.float32
        )
    head = lora.LoRALinear.from_base(base.freeze())
    head.lora_b = normal(8, 256, std=size)
    hidden, targets = normal(512, 64).astype(mx.float16), mx.arange(512) % 256
    step = nn.value_and_grad(
        head, lambda: linear_cross_entropy(hidden, head, targets, reduction="mean")
    )
    grads = step()[1]

    a, b = (to_torch(x, grad=True) for x in (head.lora_a, head.lora_b))
    logits = to_torch(hidden) @ (to_torch(weight).T + head.scale * a @ b)
    torch_loss(logits, to_torch(targets), reduction="mean").backward()
    for name, exact in ("lora_a", a), ("lora_b", b):
        assert max(errors(grads[name], exact.grad)) < 0.01


@pytest.mark.parametrize("bias_dtype", [mx.bfloat16, mx.float32])
def test_a_bias_is_added_before_the_logits_are_rounded(tuned, bias_dtype):
    mean, head = normal(24, std=8, seed=1), nn.Linear(24, 200)
    weight = normal(200, 24, std=0.3, seed=2)
    head.weight = weight.astype(mx.bfloat16)
    head.bias = (normal(200, seed=3) - weight @ mean).astype(bias_dtype)  # it offsets the product
    hidden, targets = (normal(100, 24) + mean).astype(mx.bfloat16), mx.arange(100)
    logits = to_torch(hidden) @ to_torch(head.weight).T + to_torch(head.bias)
    want = torch_loss(logits, to_torch(targets))
    plain = errors(plain_losses(head(hidden), targets), want)[0]
    assert errors(linear_cross_entropy(hidden, head, targets), want)[0] <= 2 * plain


@pytest.mark.parametrize("precompute", ["none", "all"])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_loss_scale_rescues_small_probabilities_in_float16(tuned, reduction, precompute):
    """The other classes have a probability of 6e-9, which is 0 in float16."""
    hidden, targets = mx.ones((8, 2), mx.float16), mx.zeros(8, mx.int32)
    weight = mx.array([[9.5, 9.5]] + [[1.0, -1.0]] * 50, mx.float16)

    def loss(hidden, weight):
        options = {"reduction": reduction, "precompute": precompute}
        return 2.0**15 * linear_cross_entropy(hidden, weight, targets, **options)

    exact = [to_torch(x, grad=True) for x in (hidden, weight)]
    (2.0**15 * torch_loss(exact[0] @ exact[1].T, to_torch(targets), reduction=reduction)).backward()
    for grad, x in zip(mx.grad(loss, (0, 1))(hidden, weight), exact, strict=True):
        assert errors(grad, x.grad)[1] < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"logit_scale": 50.0},
        {"z_loss": 1.0},
        {"weights": mx.full(16, 3000.0)},
        {"class_weights": mx.full(20, 500.0), "label_smoothing": 0.5},
    ],
)
def test_large_options_do_not_overflow_a_scaled_float16_gradient(tuned, options):
    hidden, weight = normal(16, 4) / 64, normal(20, 4, std=200, seed=1)
    hidden, weight, targets = hidden.astype(mx.float16), weight.astype(mx.float16), mx.arange(16)

    def loss(hidden):
        given = options | {"reduction": "sum", "precompute": "hidden"}
        return linear_cross_entropy(hidden, weight, targets, **given) / 1000

    logits = to_torch(hidden @ weight.T, grad=True)
    exact = {name: to_torch(x) for name, x in options.items()}
    (torch_loss(logits, to_torch(targets), reduction="sum", **exact) / 1000).backward()
    assert_near(mx.grad(loss)(hidden), logits.grad @ to_torch(weight), 2**-9)


def test_a_users_function_gets_its_true_cotangent_in_float16(tuned):
    """Nothing bounds such a function's gradient. With a cotangent of 1, this one's overflows."""
    hidden, weight = normal(8, 4).astype(mx.float16), normal(20, 4, seed=1).astype(mx.float16)

    def loss(hidden):
        logits = Logits(hidden, weight, precompute="hidden")
        return map_logits(lambda z: 1e6 * z.astype(mx.float32).sum(-1), logits).sum() / 1e6

    want = torch.ones(8, 20, dtype=torch.float64) @ to_torch(weight)
    assert_near(mx.grad(loss)(hidden), want, 2**-9)


@pytest.mark.parametrize("wrapper", ["LoRA", "DoRA"])
def test_float16_adapter_gradients_do_not_overflow(tuned, wrapper):
    """Summed over the rows, these gradients pass 65504. Their means do not."""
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
