"""Makes a small head for the tests of `Logits` and `map_logits`, and compares with PyTorch."""

import mlx.core as mx
import torch

from ..support.compare import assert_near
from ..support.reference import problem, to_torch

ROWS, SIZE, CLASSES = (3, 7), 16, 53
SMALL = {"max_logit_bytes": 4 * CLASSES * 4}


def arrays(size=SIZE, seed=0):
    return problem((*ROWS, size), seed=seed)[0] / 3, problem((CLASSES, size), seed=seed + 1)[0] / 4


def capped(z, scale, softcap):
    return softcap * torch.tanh(scale * z / softcap)


def compare(ours, exact, *inputs, wrap=lambda f: f):
    """Checks a scalar function of some arrays, and all its gradients."""
    value, grads = wrap(mx.value_and_grad(lambda xs: ours(*xs)))(list(inputs))
    tensors = [to_torch(x, grad=True) for x in inputs]
    (want := exact(*tensors)).backward()
    assert_near(value, want, 1e-5)
    for grad, x in zip(grads, tensors, strict=True):
        assert_near(grad, x.grad, 1e-5)
