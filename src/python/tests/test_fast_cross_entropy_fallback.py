"""The fallback of CrossEntropy: the CPU runs it, and jvp and vmap do anywhere."""

import math

import mlx.core as mx
import mlx_tests
import numpy as np


def on_cpu(logits, targets):
    return mx.fast.cross_entropy(logits, targets, stream=mx.cpu)


class TestFastCrossEntropyFallback(mlx_tests.MLXTestCase):
    def check(self, logits, targets, expected):
        for fn in [on_cpu, mx.vmap(mx.fast.cross_entropy)]:
            loss = fn(logits, mx.array(targets))
            self.assertEqual(loss.dtype, mx.float32)
            np.testing.assert_allclose(loss, expected, rtol=1e-5, atol=1e-6)

    def test_jvp(self):
        logits, tangent = mx.log(mx.array([[1.0, 3.0]])), mx.array([[2.0, 10.0]])
        _, (out,) = mx.jvp(
            lambda x: mx.fast.cross_entropy(x, mx.array([0])), [logits], [tangent]
        )
        np.testing.assert_allclose(out, [-0.75 * 2 + 0.75 * 10], rtol=1e-5)

    def test_equal_logits(self):
        logits = mx.array([[10.0**exponent] * 2 for exponent in range(21)])
        self.check(logits, [1] * 21, [math.log(2)] * 21)

    def test_half_precision(self):
        for dtype in [mx.float16, mx.bfloat16]:
            logits = mx.array([[24, 21]], dtype)
            self.check(logits, [0], [math.log1p(math.exp(-3))])

    def test_targets_out_of_range(self):
        logits = mx.log(mx.array([[1.0, 3.0]] * 5))
        targets = [-2, 2, -3, 2**31 - 1, -1]
        self.check(logits, targets, [math.log(4), *[math.nan] * 3, math.log(4 / 3)])
        grad = mx.grad(lambda x: on_cpu(x, mx.array(targets)).sum())(logits)
        expected = [[-0.75, 0.75], *[[math.nan] * 2] * 3, [0.25, -0.25]]
        np.testing.assert_allclose(grad, expected, rtol=1e-5)

    def test_logits_that_are_not_finite(self):
        inf, nan = math.inf, math.nan
        logits = mx.array([[0, -inf], [-inf, 0], [0, inf], [0, nan], [-inf, -inf]])
        self.check(logits, [0] * 5, [0, inf, nan, nan, nan])

    def test_no_classes(self):
        loss = on_cpu(mx.zeros((2, 0)), mx.array([0, -1]))
        self.assertEqual(mx.isnan(loss).tolist(), [True, True])

    def test_shapeless_compile(self):
        fn = mx.compile(on_cpu, shapeless=True)
        for rows, n in [(2, 3), (5, 40)]:
            loss = fn(mx.zeros((rows, n)), mx.full((rows,), n - 1))
            np.testing.assert_allclose(loss, [math.log(n)] * rows, rtol=1e-5)


if __name__ == "__main__":
    mlx_tests.MLXTestRunner()
