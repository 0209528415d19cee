import mlx.core as mx
import pytest

import mlx_xent

pytest.register_assert_rewrite("tests.trainers.harness")


@pytest.fixture(autouse=True)
def stock_and_uncompiled():
    """On the CPU, each compiled kernel costs a run of the C++ compiler."""
    mx.random.seed(0)
    mx.disable_compile()
    yield
    mx.enable_compile()
    mlx_xent.disable()
