import io
import itertools
import math
import os
import tempfile
import unittest

import mlx.core as mx
import mlx.nn as nn
import mlx_tests
import numpy as np

# The relative tolerance of a gradient, which has the dtype of the logits.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 1e-3, mx.bfloat16: 8e-3}

# On both sides of the limit of the block kernel.
SIZES = [7, 4099]

needs_gpu = unittest.skipUnless(mx.is_available(mx.gpu), "Requires a GPU")
skip_on_cuda = unittest.skipIf(mx.cuda.is_available(), "Not handled by the CUDA kernel")


def to_numpy(x):
    return np.array(x.astype(mx.float32)).astype(np.float64)


def random_inputs(shape, dtype=mx.float32):
    logits = (3 * mx.random.normal(shape)).astype(dtype)
    return logits, mx.random.randint(0, shape[-1], shape[:-1])


def reference(logits, targets):
    """The loss, its gradient and the softmax in float64."""
    x = to_numpy(logits)
    x = x - x.max(axis=-1, keepdims=True)
    log_probs = x - np.log(np.exp(x).sum(axis=-1, keepdims=True))
    is_target = np.arange(x.shape[-1]) == np.array(targets)[..., None] % x.shape[-1]
    probs = np.exp(log_probs)
    return -np.where(is_target, log_probs, 0).sum(axis=-1), probs - is_target, probs


def loss_and_grad(logits, targets, cotangent=None):
    if cotangent is None:
        cotangent = mx.broadcast_to(mx.array(1.0), targets.shape)
    (loss,), (grad,) = mx.vjp(
        lambda x: mx.fast.cross_entropy(x, targets), [logits], [cotangent]
    )
    return loss, grad


class TestFastCrossEntropy(mlx_tests.MLXTestCase):
    def setUp(self):
        super().setUp()
        mx.random.seed(0)

    def assertClose(self, actual, expected, rtol=1e-5, atol=1e-5):
        self.assertEqual(actual.shape, np.shape(expected))
        np.testing.assert_allclose(
            to_numpy(actual), expected, rtol=rtol, atol=atol, equal_nan=False
        )

    def assertGradClose(self, actual, expected):
        self.assertClose(actual, expected, rtol=TOLERANCES[actual.dtype], atol=1e-6)

    def check(self, logits, targets, cotangent=None):
        loss, grad = loss_and_grad(logits, targets, cotangent)
        self.assertEqual(loss.dtype, mx.float32)
        self.assertEqual(grad.dtype, logits.dtype)

        expected_loss, expected_grad, _ = reference(logits, targets)
        if cotangent is not None:
            expected_grad *= to_numpy(cotangent)[..., None]
        self.assertClose(loss, expected_loss)
        self.assertGradClose(grad, expected_grad)

    def check_middle_row_is_nan(self, logits, targets):
        loss, grad = loss_and_grad(logits, targets)
        self.assertTrue(mx.isnan(loss[1]))
        self.assertTrue(mx.isnan(grad[1]).all())

        expected_loss, expected_grad, _ = reference(logits[::2], targets[::2])
        self.assertClose(loss[::2], expected_loss)
        self.assertGradClose(grad[::2], expected_grad)

    def test_sizes(self):
        sizes = [1, 2, 33, 1000, 4095, 4096, 4097, 8192, 50257]
        for dtype, n in itertools.product(TOLERANCES, sizes):
            with self.subTest(dtype=dtype, n=n):
                self.check(*random_inputs((9, n), dtype), mx.random.normal((9,)))

    def test_batch_shapes(self):
        for shape in [(5,), (1, 5), (2, 3, 5), (2, 1, 3, 4099)]:
            with self.subTest(shape=shape):
                self.check(*random_inputs(shape))

    def test_no_rows(self):
        loss, grad = loss_and_grad(*random_inputs((0, 5)))
        self.assertEqual(np.array(loss).shape, (0,))
        self.assertEqual(np.array(grad).shape, (0, 5))

    def test_non_contiguous(self):
        for n in SIZES:
            logits, targets = random_inputs((4, 6, n), mx.bfloat16)
            cotangent = mx.random.normal((4, 6))
            cases = {
                "transposed": (logits.swapaxes(0, 1), targets.T, cotangent.T),
                "strided": (logits[:, ::2], targets[:, ::2], cotangent[:, ::2]),
                "reversed": (logits[..., ::-1], targets[::-1], cotangent[::-1]),
                "offset": (logits[1, 1:], targets[1, 1:], cotangent[1, 1:]),
                "broadcast": [
                    mx.broadcast_to(x[0], x.shape) for x in (logits, targets, cotangent)
                ],
            }
            for name, inputs in cases.items():
                with self.subTest(name, n=n):
                    self.check(*inputs)

    def test_equal_logits(self):
        for n, exponent in itertools.product([2, 4099], range(21)):
            with self.subTest(n=n, exponent=exponent):
                logits, targets = mx.full((1, n), 10.0**exponent), mx.array([1])
                loss = mx.fast.cross_entropy(logits, targets)
                self.assertClose(loss, [math.log(n)])
                self.check(logits, targets)

    def test_confident_half_precision(self):
        self.check(mx.array([[24, 21, 18, 10]], mx.bfloat16), mx.array([0]))

    def test_masked_classes(self):
        for n in SIZES:
            logits, _ = random_inputs((2, n))
            logits[0, :-2] = -math.inf
            logits[1, 1:] = -math.inf
            self.check(logits, mx.array([n - 1, 0]))

    @skip_on_cuda
    def test_masked_target(self):
        for n, score in itertools.product(SIZES, [-math.inf, -1e9]):
            with self.subTest(n=n, score=score):
                logits, _ = random_inputs((2, n))
                logits[0, 3] = score
                self.check(logits, mx.array([3, 3]))

    @skip_on_cuda
    def test_rows_without_a_softmax(self):
        cases = [(3, math.inf), (0, math.inf), (3, math.nan), (0, math.nan)]
        cases.append((slice(None), -math.inf))
        for dtype, n, (index, value) in itertools.product(TOLERANCES, SIZES, cases):
            with self.subTest(dtype=dtype, n=n, index=index, value=value):
                logits, _ = random_inputs((3, n), dtype)
                logits[1, index] = value
                self.check_middle_row_is_nan(logits, mx.array([3, 3, 3]))

    @skip_on_cuda
    def test_no_classes(self):
        loss, grad = loss_and_grad(mx.zeros((2, 0)), mx.array([0, -1]))
        self.assertEqual(mx.isnan(loss).tolist(), [True, True])
        self.assertEqual(np.array(grad).shape, (2, 0))

    @skip_on_cuda
    def test_negative_targets(self):
        for n, dtype in itertools.product(SIZES, [mx.int16, mx.int32, mx.int64]):
            logits, _ = random_inputs((3, n))
            self.check(logits, mx.array([-1, -n, -3], dtype))

    def test_target_dtypes(self):
        logits, targets = random_inputs((4, 100))
        for dtype in [mx.int8, mx.uint8, mx.uint16, mx.uint32, mx.int64, mx.uint64]:
            with self.subTest(dtype=dtype):
                self.check(logits, targets.astype(dtype))

    @skip_on_cuda
    def test_targets_out_of_range(self):
        for n in SIZES:
            logits, _ = random_inputs((3, n))
            cases = {
                np.int32: [n, -n - 1, 2**31 - 1, -(2**31)],
                np.uint32: [n, 2**32 - 1],
                np.int64: [n, -n - 1, 2**32 + 1, 2**32 - 1, 1 - 2**32],
                np.uint64: [n, 2**32 + 1, 2**64 - 1],
            }
            for dtype, values in cases.items():
                for value in values:
                    with self.subTest(n=n, dtype=dtype, value=value):
                        targets = mx.array(np.array([0, value, 1], dtype))
                        self.check_middle_row_is_nan(logits, targets)

    def test_jvp(self):
        logits, targets = random_inputs((4, 33))
        tangent = mx.random.normal(logits.shape)
        _, (out,) = mx.jvp(
            lambda x: mx.fast.cross_entropy(x, targets), [logits], [tangent]
        )
        _, grad, _ = reference(logits, targets)
        self.assertClose(out, (grad * to_numpy(tangent)).sum(axis=-1))

    def test_second_order(self):
        logits, targets = random_inputs((4, 33))
        tangent = mx.random.normal(logits.shape)

        # The square makes the cotangent depend on the logits too.
        grad_fn = mx.grad(lambda x: (mx.fast.cross_entropy(x, targets) ** 2).sum() / 2)

        loss, grad, probs = reference(logits, targets)
        v = to_numpy(tangent)
        expected = grad * (grad * v).sum(axis=-1, keepdims=True)
        expected += loss[:, None] * probs * (v - (probs * v).sum(-1, keepdims=True))

        for transform in [mx.vjp, mx.jvp]:
            with self.subTest(transform.__name__):
                _, (out,) = transform(grad_fn, [logits], [tangent])
                self.assertClose(out, expected)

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
                expected_loss, expected_grad, _ = reference(*batched)
                self.assertClose(loss, expected_loss)
                self.assertGradClose(grad, expected_grad)

    def test_vmap_edge_cases(self):
        logits = mx.array([[1e8, 1e8], [0, -math.inf], [0, 0], [0, 0], [0, math.inf]])
        loss, grad = mx.vmap(loss_and_grad)(logits, mx.array([0, 1, -1, 2, 0]))
        self.assertClose(loss[:3], [math.log(2), math.inf, math.log(2)])
        self.assertClose(grad[:3], [[-0.5, 0.5], [1, -1], [0.5, -0.5]])
        self.assertTrue(mx.isnan(loss[3:]).all())
        self.assertTrue(mx.isnan(grad[3:]).all())

    def test_shapeless_compile(self):
        fn = mx.compile(lambda x, y: mx.fast.cross_entropy(x, y), shapeless=True)
        for shape in [(2, 3), (5, 40)]:
            logits, targets = random_inputs(shape)
            self.assertClose(fn(logits, targets), reference(logits, targets)[0])

    def test_export(self):
        inputs = random_inputs((4, 33))
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "fn.mlxfn")
            mx.export_function(path, loss_and_grad, *inputs)
            imported = mx.import_function(path)

        inputs = random_inputs((4, 33))
        loss, grad = imported(*inputs)
        expected_loss, expected_grad, _ = reference(*inputs)
        self.assertClose(loss, expected_loss)
        self.assertGradClose(grad, expected_grad)

    @needs_gpu
    def test_donation(self):
        for n, keep_logits in itertools.product([4096, 8193], [False, True]):
            with self.subTest(n=n, keep_logits=keep_logits), mx.stream(mx.gpu):
                logits, targets = random_inputs((256, n))
                original = to_numpy(logits)
                _, expected, _ = reference(logits, targets)
                loss, grad = loss_and_grad(logits, targets)
                if not keep_logits:
                    del logits

                # The forward pass holds the logits until it has completed.
                mx.eval(loss)
                mx.synchronize()
                before = mx.get_active_memory()
                mx.reset_peak_memory()
                mx.eval(grad)
                allocated = mx.get_peak_memory() - before

                self.assertGradClose(grad, expected)
                if keep_logits:
                    np.testing.assert_array_equal(to_numpy(logits), original)
                else:
                    self.assertLess(allocated, grad.nbytes // 2)

    @needs_gpu
    def test_nn_losses_is_fused_on_the_gpu(self):
        logits, targets = random_inputs((4, 33), mx.bfloat16)
        for device in [mx.cpu, mx.gpu]:
            with mx.stream(device):
                loss = nn.losses.cross_entropy(logits, targets)
            graph = io.StringIO()
            mx.export_to_dot(graph, loss)
            self.assertEqual("CrossEntropy" in graph.getvalue(), device == mx.gpu)
            self.assertEqual(loss.dtype, mx.bfloat16)

    @needs_gpu
    def test_cpu_and_gpu_agree(self):
        for dtype, n in itertools.product(TOLERANCES, SIZES):
            with self.subTest(dtype=dtype, n=n):
                inputs = random_inputs((64, n), dtype)
                with mx.stream(mx.cpu):
                    unfused = to_numpy(nn.losses.cross_entropy(*inputs))
                with mx.stream(mx.gpu):
                    fused = nn.losses.cross_entropy(*inputs)
                if dtype == mx.float32:
                    self.assertClose(fused, unfused)
                    continue

                # Rounded only once, the fused loss is never the further off,
                # but for the float32 error before that rounding.
                exact, _, _ = reference(*inputs)
                np.testing.assert_array_less(
                    np.abs(to_numpy(fused) - exact), np.abs(unfused - exact) + 2e-5
                )


if __name__ == "__main__":
    mlx_tests.MLXTestRunner()
