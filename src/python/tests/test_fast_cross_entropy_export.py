"""Exporting CrossEntropy and CrossEntropyVJP, which a GPU's graph holds."""

import math
import os
import tempfile

import mlx.core as mx
import mlx_tests
import numpy as np


class TestFastCrossEntropyExport(mlx_tests.MLXTestCase):
    def test_export(self):
        fn = mx.value_and_grad(lambda x, y: mx.fast.cross_entropy(x, y).sum())
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "fn.mlxfn")
            mx.export_function(path, fn, mx.zeros((1, 2)), mx.array([1]))
            imported = mx.import_function(path)

        loss, grad = imported(mx.log(mx.array([[1.0, 3.0]])), mx.array([0]))
        np.testing.assert_allclose(loss, math.log(4), rtol=1e-5)
        np.testing.assert_allclose(grad, [[-0.75, 0.75]], rtol=1e-5)


if __name__ == "__main__":
    mlx_tests.MLXTestRunner()
