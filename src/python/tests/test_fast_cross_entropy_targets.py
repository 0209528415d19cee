"""What fast::cross_entropy does to its targets before any kernel sees them."""

import mlx.core as mx
import mlx_tests
import numpy as np

LOGITS = np.log(np.arange(1.0, 21.0)).reshape(4, 5)
PROBS = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)


def total_loss(logits, targets):
    return mx.fast.cross_entropy(logits, targets).sum()


class TestFastCrossEntropyTargets(mlx_tests.MLXTestCase):
    def test_wide_targets_do_not_wrap_into_range(self):
        cases = [
            (np.int64, 2**32 + 1, 1),
            (np.int64, 1 - 2**32, 1),
            (np.uint64, 2**32 + 1, 1),
            (np.uint32, 2**32 - 1, 4),
        ]
        for dtype, target, wrapped in cases:
            with self.subTest(dtype=dtype, target=target):
                # In an inner row, since a kernel may read just outside it.
                targets = mx.array(np.array([0, 4, target, 2], dtype))
                loss = np.array(mx.fast.cross_entropy(mx.array(LOGITS), targets))
                expected = -np.log(PROBS[range(4), [0, 4, wrapped, 2]])
                is_right = np.isclose(loss, expected, rtol=1e-4)
                self.assertEqual(is_right.tolist(), [True, True, False, True])

    def test_checkpoint(self):
        # It differentiates every argument.
        grad_fn = mx.grad(mx.checkpoint(total_loss))
        grad = grad_fn(mx.array(LOGITS), mx.array([0, 1, 2, 3]))
        np.testing.assert_allclose(grad, PROBS - np.eye(4, 5), rtol=1e-5)

    def test_targets_computed_from_the_logits(self):
        grad = mx.grad(lambda x: total_loss(x, mx.argmax(x, -1)))(mx.array(LOGITS))
        np.testing.assert_allclose(grad, PROBS - np.eye(5)[4], rtol=1e-5)


if __name__ == "__main__":
    mlx_tests.MLXTestRunner()
