"""Stands in for the module of that name in MLX's tests, which the wheels lack."""

import unittest

MLXTestCase = unittest.TestCase
MLXTestRunner = unittest.main
