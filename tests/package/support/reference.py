"""Defines the losses in PyTorch, in float64, and makes problems to try them on."""

import mlx.core as mx
import numpy as np
import torch
import torch.nn.functional as F

import mlx_xent

from .compare import assert_gradient, assert_loss, to_numpy


def to_torch(x, grad=False):
    return torch.tensor(to_numpy(x), requires_grad=grad) if isinstance(x, mx.array) else x


def torch_loss(
    logits,
    targets,
    weights=None,
    axis=-1,
    label_smoothing=0.0,
    reduction="none",
    ignore_index=-100,
    class_weights=None,
    logit_scale=1.0,
    softcap=None,
    z_loss=0.0,
    max_rows=None,  # these two change no result
    precompute=None,
):
    z = logit_scale * logits.movedim(axis, -1)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    shape, z = z.shape[:-1], z.reshape(-1, z.shape[-1])
    if class_weights is None:
        class_weights = torch.ones(z.shape[-1], dtype=z.dtype)

    # PyTorch does not differentiate its class weights, so spell out what it does with them.
    if targets.is_floating_point():
        probabilities = targets.movedim(axis, -1).reshape(z.shape)
        counts, count = torch.ones(len(z), dtype=z.dtype), len(z)
    else:
        counts = targets.flatten() != ignore_index
        labels = targets.flatten() * counts
        probabilities = F.one_hot(labels, z.shape[-1]).to(z.dtype)
        count = (class_weights[labels] * counts).sum()
    smoothed = (1 - label_smoothing) * probabilities + label_smoothing / z.shape[-1]
    loss = F.cross_entropy(z, smoothed * class_weights, reduction="none")
    loss = ((loss + z_loss * z.logsumexp(-1) ** 2) * counts).reshape(shape)
    if weights is not None:
        loss = loss * weights
    if reduction == "mean":
        return loss.sum() / count if count else loss.sum() * 0
    return loss.sum() if reduction == "sum" else loss


def torch_options(options):
    return {name: to_torch(value) for name, value in options.items()}


def loss_and_gradient(function, x, cotangent=None):
    if cotangent is None:
        (_, loss), grad = mx.value_and_grad(lambda x: ((y := function(x)).sum(), y))(x)
    else:
        (loss,), (grad,) = mx.vjp(function, [x], [cotangent])
    assert grad.dtype == x.dtype
    return loss, grad


def check(logits, targets, **options):
    """Compare the loss, and its gradient under a random cotangent, with PyTorch."""
    exact = to_torch(logits, grad=True)
    want = torch_loss(exact, to_torch(targets), **torch_options(options))
    cotangent = mx.random.uniform(0.5, 2, tuple(want.shape), key=mx.random.key(0))
    want.backward(to_torch(cotangent))
    loss, grad = loss_and_gradient(
        lambda x: mlx_xent.cross_entropy(x, targets, **options), logits, cotangent
    )
    assert loss.dtype == mx.float32
    assert_loss(loss, want)
    assert_gradient(grad, exact.grad, options.get("axis", -1))


def problem(shape, dtype=mx.float32, axis=-1, seed=0):
    """Logits, and targets of which about a fifth are ignored."""
    rng = np.random.default_rng(seed)
    rows = np.delete(shape, axis).tolist()
    targets = np.where(rng.random(rows) < 0.2, -100, rng.integers(shape[axis], size=rows))
    targets.flat[:1] = shape[axis] - 1
    logits = 3 * rng.standard_normal(shape, np.float32)
    return mx.array(logits).astype(dtype), mx.array(targets.astype(np.int32))


def every_option(rows, classes, seed=1):
    rng = np.random.default_rng(seed)
    return {
        "weights": mx.array(rng.uniform(0.5, 2, rows).astype(np.float32)),
        "class_weights": mx.array(rng.uniform(0.25, 4, classes).astype(np.float32)),
        "label_smoothing": 0.1,
        "logit_scale": 0.7,
        "softcap": 8.0,
        "z_loss": 0.01,
    }


def probabilities(shape, axis=-1, dtype=mx.float32):
    return mx.softmax(2 * mx.random.normal(shape, key=mx.random.key(2)), axis).astype(dtype)


def restride(x, rng):
    """The same values in another memory layout."""
    order = rng.permutation(x.ndim).tolist()
    stored = x.transpose(order)
    if rng.random() < 0.5:
        margin = int(rng.integers(1, 9))
        padded = mx.pad(stored, [(0, 0)] * (x.ndim - 1) + [(margin, 0)], constant_values=77)
        stored = padded[..., margin:]
    else:
        stored = mx.contiguous(stored[..., ::-1])[..., ::-1]
    return stored.transpose(np.argsort(order).tolist())
