"""Transforms of the gradient, which run the fallback of CrossEntropyVJP."""

import math

import mlx.core as mx
import mlx_tests
import numpy as np


class TestFastCrossEntropyVJP(mlx_tests.MLXTestCase):
    def test_second_order(self):
        x, v = np.random.default_rng(0).normal(size=(2, 4, 33))
        y = [0, 32, 7, 7]
        probs = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        loss, grad = -np.log(probs[range(4), y]), probs - np.eye(33)[y]
        expected = grad * (grad * v).sum(-1, keepdims=True)
        expected += loss[:, None] * probs * (v - (probs * v).sum(-1, keepdims=True))

        # The square makes the cotangent depend on the logits too.
        targets = mx.array(y)
        grad_fn = mx.grad(lambda x: (mx.fast.cross_entropy(x, targets) ** 2).sum() / 2)
        _, (out,) = mx.vjp(grad_fn, [mx.array(x)], [mx.array(v)])
        np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-5)

    def test_vmap_with_a_masked_target(self):
        logits = mx.array([[0, 0, -math.inf], [0, 0, -1e9]])
        grad_fn = mx.grad(lambda x: mx.fast.cross_entropy(x, mx.array(2)))
        grad = mx.vmap(grad_fn)(logits)
        np.testing.assert_allclose(grad, [[0.5, 0.5, -1]] * 2, rtol=1e-5)


if __name__ == "__main__":
    mlx_tests.MLXTestRunner()
