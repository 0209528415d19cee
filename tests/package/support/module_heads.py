"""Makes modules to use as heads, and compares their loss with PyTorch's in float64."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import linear_cross_entropy

from .compare import assert_near
from .reference import problem, to_torch, torch_loss

ROWS, SIZE, CLASSES = 12, 64, 96
OPTIONS = {"label_smoothing": 0.1, "softcap": 9.0}


def make_base(kind, mode):
    mx.random.seed(0)
    layer = nn.Linear(SIZE, CLASSES) if kind == "linear" else nn.Embedding(CLASSES, SIZE)
    return layer.to_quantized(mode=mode) if mode else layer


def wrap(base, wrapper, dropout=0.0):
    module = pytest.importorskip(f"mlx_lm.tuner.{wrapper.lower()}")
    cls = getattr(module, wrapper + ("Embedding" if hasattr(base, "as_linear") else "Linear"))
    head = cls.from_base(base.freeze(), r=4, dropout=dropout, scale=2.0)
    head.lora_b = mx.random.normal(head.lora_b.shape) / 4
    return head


def torch_logits(head, x, parameters, dropped=None):
    """`parameters` are the trainable ones, as tensors."""
    prefix = next((f"{name}." for name in ("linear", "embedding") if name in head), "")
    base = head[prefix[:-1]] if prefix else head
    weight = base.weight
    if "scales" in base:
        sizes = base.group_size, base.bits, base.mode
        weight = mx.dequantize(weight, base.scales, base.get("biases"), *sizes, dtype=mx.float32)
    weight = parameters.get(prefix + "weight", to_torch(weight))
    logits = x @ weight.T
    if prefix:
        update = head.scale * parameters["lora_a"] @ parameters["lora_b"]
        update = update if prefix == "embedding." else update.T
        logits = logits + (x if dropped is None else dropped) @ update.T
        if "m" in head:
            logits = logits * parameters["m"] / (weight + update).norm(dim=1).detach()
    return logits + parameters.get(prefix + "bias", to_torch(base.get("bias", 0)))


def compare(head, reduction, mask=None, max_rows=None):
    model = nn.Module()
    model.hidden, model.head = mx.random.normal((ROWS, SIZE)), head
    targets = problem((ROWS, CLASSES))[1]
    options = OPTIONS | {"reduction": reduction}

    exact = {k: to_torch(v, grad=True) for k, v in tree_flatten(head.trainable_parameters())}
    x = to_torch(model.hidden, grad=True)
    logits = torch_logits(head, x, exact, None if mask is None else x * to_torch(mask))
    if mask is None:
        with mx.stream(mx.cpu):  # MLX 0.32.5's quantized matmul is wrong in float32 on Hopper GPUs
            assert_near(getattr(head, "as_linear", head)(model.hidden), logits, 1e-5)
    want = torch_loss(logits, to_torch(targets), **options).square().sum()
    want.backward()

    def loss():
        mx.random.seed(7)
        given = options | {"max_logit_bytes": 2000, "max_rows": max_rows}
        return linear_cross_entropy(model.hidden, head, targets, **given).square().sum()

    got, grads = nn.value_and_grad(model, loss)()
    assert_near(got, want, 1e-5)
    assert_near(grads["hidden"], x.grad, 1e-5)
    grads = dict(tree_flatten(grads.get("head", {})))
    assert grads.keys() == exact.keys()
    for name, grad in grads.items():
        assert_near(grad, exact[name].grad, 1e-5)
