"""Stands in for the module of that name in MLX's tests, which the wheels lack."""

import os
import unittest

MLXTestRunner = unittest.main


class MLXTestCase(unittest.TestCase):
    def skipTest(self, reason):
        """With $AS_KERNELS the kernels' tests run too, on the fallbacks, which should agree."""
        if "AS_KERNELS" not in os.environ:
            super().skipTest(reason)
