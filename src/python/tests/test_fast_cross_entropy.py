import io
import itertools
import math
import unittest

import mlx.core as mx
import mlx.nn as nn
import mlx_tests
import numpy as np

# The relative tolerance of a gradient, which has the dtype of the logits.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 1e-3, mx.bfloat16: 8e-3}

# Rows that share a threadgroup, a block that takes one, and the looped variant.
SIZES = [7, 1027, 16387]

skip_on_cuda = unittest.skipIf(mx.cuda.is_available(), "Not handled by the CUDA kernel")


def to_numpy(x):
    return np.array(x.astype(mx.float32)).astype(np.float64)


def random_inputs(shape, dtype=mx.float32):
    logits = (3 * mx.random.normal(shape)).astype(dtype)
    return logits, mx.random.randint(0, shape[-1], shape[:-1])


def reference(logits, targets):
    """The loss and its gradient in float64."""
    x = to_numpy(logits)
    x = x - x.max(axis=-1, keepdims=True)
    log_probs = x - np.log(np.exp(x).sum(axis=-1, keepdims=True))
    is_target = np.arange(x.shape[-1]) == np.array(targets)[..., None] % x.shape[-1]
    loss = -np.where(is_target, log_probs, 0).sum(axis=-1)
    return loss, np.exp(log_probs) - is_target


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
        if mx.default_device() != mx.gpu:
            self.skipTest("The kernels run on a GPU")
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

        expected_loss, expected_grad = reference(logits, targets)
        if cotangent is not None:
            expected_grad *= to_numpy(cotangent)[..., None]
        self.assertClose(loss, expected_loss)
        self.assertGradClose(grad, expected_grad)

    def check_middle_row_is_nan(self, logits, targets):
        loss, grad = loss_and_grad(logits, targets)
        self.assertTrue(mx.isnan(loss[1]))
        self.assertTrue(mx.isnan(grad[1]).all())

        expected_loss, expected_grad = reference(logits[::2], targets[::2])
        self.assertClose(loss[::2], expected_loss)
        self.assertGradClose(grad[::2], expected_grad)

    def test_sizes(self):
        # The number of threads for a row, and the variant, change at powers of two.
        sizes = [2**k + d for k in range(1, 15) for d in (-1, 0, 1)] + [1000, 50257]
        for dtype, n in itertools.product(TOLERANCES, sizes):
            with self.subTest(dtype=dtype, n=n):
                self.check(*random_inputs((9, n), dtype), mx.random.normal((9,)))

    def test_last_threadgroup_not_full(self):
        for rows, n in itertools.product([1, 127, 128, 129, 1001], [10, 100, 500]):
            with self.subTest(rows=rows, n=n):
                self.check(*random_inputs((rows, n), mx.bfloat16))

    def test_batch_shapes(self):
        for shape in [(5,), (1, 5), (2, 3, 5), (2, 1, 3, 4099)]:
            with self.subTest(shape=shape):
                self.check(*random_inputs(shape))

    @unittest.skipUnless(mx.metal.is_available(), "A limit of Metal's grid")
    def test_more_rows_than_one_dispatch(self):
        self.check(*random_inputs((2**22 + 3, 2)))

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
        for n, exponent in itertools.product([2, 16387], range(21)):
            with self.subTest(n=n, exponent=exponent):
                logits, targets = mx.full((1, n), 10.0**exponent), mx.array([1])
                loss = mx.fast.cross_entropy(logits, targets)
                self.assertClose(loss, [math.log(n)])
                self.check(logits, targets)

    def test_confident_half_precision(self):
        self.check(mx.array([[24, 21, 18, 10]], mx.bfloat16), mx.array([0]))

    @skip_on_cuda
    def test_small_losses(self):
        gaps = np.arange(3.0, 21.0)
        logits = mx.array(np.stack([gaps, 0 * gaps], axis=-1))
        loss = mx.fast.cross_entropy(logits, mx.zeros(len(gaps), mx.int32))
        self.assertClose(loss, np.log1p(np.exp(-gaps)), atol=0)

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
            for target in [n, -n - 1, 2**31 - 1, -(2**31)]:
                with self.subTest(n=n, target=target):
                    self.check_middle_row_is_nan(logits, mx.array([0, target, 1]))

    def test_shapeless_compile(self):
        fn = mx.compile(lambda x, y: mx.fast.cross_entropy(x, y), shapeless=True)
        for shape in [(2, 3), (5, 40)]:
            logits, targets = random_inputs(shape)
            self.assertClose(fn(logits, targets), reference(logits, targets)[0])

    def test_donation(self):
        for n, keep_logits in itertools.product([100, 4096, 8193], [False, True]):
            with self.subTest(n=n, keep_logits=keep_logits):
                logits, targets = random_inputs((2**20 // n + 1, n))
                original = to_numpy(logits)
                _, expected = reference(logits, targets)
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

    def test_nn_losses_is_fused_on_the_gpu(self):
        logits, targets = random_inputs((4, 33), mx.bfloat16)
        for device in [mx.cpu, mx.gpu]:
            with mx.stream(device):
                loss = nn.losses.cross_entropy(logits, targets)
            graph = io.StringIO()
            mx.export_to_dot(graph, loss)
            self.assertEqual("CrossEntropy" in graph.getvalue(), device == mx.gpu)
            self.assertEqual(loss.dtype, mx.bfloat16)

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
                exact, _ = reference(*inputs)
                np.testing.assert_array_less(
                    np.abs(to_numpy(fused) - exact), np.abs(unfused - exact) + 2e-5
                )


if __name__ == "__main__":
    mlx_tests.MLXTestRunner()
