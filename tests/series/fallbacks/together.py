"""What takes more than one fix. A patch cannot carry these, since any fix may be left out."""

import math

import mlx.core as mx
import numpy as np
import test_fast_cross_entropy as kernels
from mlx_tests import MLXTestCase
from test_fast_cross_entropy import loss_and_grad, random_inputs, reference, to_numpy


class TestTogether(MLXTestCase):
    assertClose = kernels.TestFastCrossEntropy.assertClose
    assertGradClose = kernels.TestFastCrossEntropy.assertGradClose

    def test_jvp_of_a_gradient(self):
        logits, targets = random_inputs((4, 33))
        tangent = mx.random.normal(logits.shape)
        _, (out,) = mx.jvp(lambda x: loss_and_grad(x, targets)[1], [logits], [tangent])
        probs, v = reference(logits, targets)[1] + np.eye(33)[targets.tolist()], to_numpy(tangent)
        self.assertClose(out, probs * (v - (probs * v).sum(-1, keepdims=True)))

    def test_wide_targets_out_of_range(self):
        cases = {
            np.uint32: [7, 2**32 - 1],
            np.int64: [7, -8, 2**32 + 1, 2**32 - 1, 1 - 2**32],
            np.uint64: [7, 2**32 + 1, 2**64 - 1],
        }
        for dtype, values in cases.items():
            targets = mx.array(np.array(values, dtype))
            loss, grad = loss_and_grad(mx.zeros((len(values), 7)), targets)
            self.assertTrue(mx.isnan(loss).all() and mx.isnan(grad).all())

    def test_vmap(self):
        logits, targets = random_inputs((3, 3, 33), mx.bfloat16)
        same_logits = mx.broadcast_to(logits[0], logits.shape)
        same_targets = mx.broadcast_to(targets[0], targets.shape)
        cases = [
            ((0, 0), (logits, targets), (logits, targets)),
            ((2, 1), (mx.moveaxis(logits, 0, 2), targets.T), (logits, targets)),
            ((0, None), (logits, targets[0]), (logits, same_targets)),
            ((None, 0), (logits[0], targets), (same_logits, targets)),
        ]
        for in_axes, inputs, batched in cases:
            with self.subTest(in_axes=in_axes):
                loss, grad = mx.vmap(loss_and_grad, in_axes)(*inputs)
                expected_loss, expected_grad = reference(*batched)
                self.assertClose(loss, expected_loss)
                self.assertGradClose(grad, expected_grad)

    def test_vmap_edge_cases(self):
        logits = mx.array([[1e8, 1e8], [0, -math.inf], [0, 0], [0, 0], [0, math.inf]])
        loss, grad = mx.vmap(loss_and_grad)(logits, mx.array([0, 1, -1, 2, 0]))
        self.assertClose(loss[:3], [math.log(2), math.inf, math.log(2)])
        self.assertClose(grad[:3], [[-0.5, 0.5], [1, -1], [0.5, -0.5]])
        self.assertTrue(mx.isnan(loss[3:]).all())
        self.assertTrue(mx.isnan(grad[3:]).all())
