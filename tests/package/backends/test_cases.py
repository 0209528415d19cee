"""Every back end gives the losses and gradients that a file of cases lists.

The file is tests/data/loss_cases.json, or the one that `--cases` names. Its values come from
PyTorch in float64.
"""

import json

import mlx.core as mx
import numpy as np
import pytest

import mlx_xent

from ..support.compare import assert_gradient, assert_loss
from ..support.reference import loss_and_gradient


def pytest_generate_tests(metafunc):
    cases = json.loads(metafunc.config.getoption("cases").read_text(encoding="utf-8-sig"))
    metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


def values(spec, dtype=np.float64):
    """Nested lists, or {"shape", "fill"}. "inf", "-inf" and "nan" are strings."""
    if isinstance(spec, dict):
        return np.broadcast_to(values(spec["fill"], dtype), spec["shape"]).copy()
    return np.array(spec, dtype=object).astype(dtype)


def array(spec, dtype):
    if "float" not in dtype:
        return mx.array(values(spec, dtype))
    wide = mx.float64 if dtype == "float64" else mx.float32
    return mx.array(values(spec), wide).astype(getattr(mx, dtype))


def test_every_back_end_gives_the_loss_and_gradient_of_the_listed_cases(case, backend):
    if case["dtype"] == "float64" and backend in ("gpu", "simulator"):
        pytest.skip("MLX has float64 on the CPU only")
    logits = array(case["logits"], case["dtype"])
    targets = array(case["targets"], case["target_dtype"])
    options = {
        name: array(value, "float32") if name.endswith("weights") else value
        for name, value in case["options"].items()
    }
    function = getattr(mlx_xent, case["op"])
    loss, grad = loss_and_gradient(lambda x: function(x, targets, **options), logits)

    assert loss.dtype == (mx.float64 if logits.dtype == mx.float64 else mx.float32)
    assert_loss(loss, values(case["loss"]), case["rtol"], case["atol"])
    mx.eval(grad)
    if case["grad"] is not None:
        assert_gradient(grad, values(case["grad"]), options.get("axis", -1))
