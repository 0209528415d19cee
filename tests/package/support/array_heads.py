"""Makes arrays to use as heads, and compares their loss with PyTorch's in float64."""

import mlx.core as mx

from mlx_xent import linear_cross_entropy

from .compare import assert_near
from .reference import problem, to_torch, torch_loss, torch_options

ROWS, SIZE, CLASSES = (3, 7), 32, 101
THREE_CHUNKS = 7 * CLASSES * 4


def arrays(dtype=mx.float32, rows=ROWS, size=SIZE, classes=CLASSES):
    keys = mx.random.split(mx.random.key(3), 3)
    return {
        "hidden": mx.random.normal((*rows, size), key=keys[0]).astype(dtype),
        "head": (mx.random.normal((classes, size), key=keys[1]) * 2 / size**0.5).astype(dtype),
        "bias": mx.random.normal((classes,), key=keys[2]).astype(dtype),
    }


def same(function):
    return function


def compare(free, tolerance=1e-5, max_logit_bytes=THREE_CHUNKS, wrap=same, inside=same, **fixed):
    """Check the loss, and the gradient of each array in `free` under a cotangent."""
    exact = {name: to_torch(x, grad=True) for name, x in free.items()}
    given = exact | torch_options(fixed)
    logits = given.pop("hidden") @ given.pop("head").T + given.pop("bias", 0)
    want = torch_loss(logits, **given)
    cotangent = mx.random.uniform(-1, 2, tuple(want.shape), key=mx.random.key(5))
    want.backward(to_torch(cotangent))

    def function(free):
        loss = linear_cross_entropy(**free, **fixed, max_logit_bytes=max_logit_bytes)
        return (loss * cotangent).sum(), loss

    (_, loss), grads = wrap(mx.value_and_grad(inside(function)))(free)
    assert loss.dtype == mx.float32
    assert_near(loss, want, tolerance)
    for name, x in free.items():
        assert grads[name].dtype == x.dtype
        assert_near(grads[name], exact[name].grad, tolerance)


def targets(rows=ROWS, classes=CLASSES):
    return problem((*rows, classes))[1]
