"""The GPU kernels match PyTorch in float64, in each way that they deal rows to threads.

Where there is no GPU, the Metal source runs in the simulator.
"""

import math

import mlx.core as mx
import pytest

from mlx_xent import backends, cross_entropy
from mlx_xent.backends.gpu import plan as planning
from mlx_xent.backends.interface import IGNORED, Rows, Terms
from mlx_xent.rows.terms import terms_from_statistics

from ..conftest import HAS_GPU
from ..support.reference import (
    assert_gradient,
    assert_loss,
    check,
    every_option,
    loss_and_gradient,
    problem,
    to_torch,
    torch_loss,
)

# Each has a shape, its class axis, the lanes that share a row, and whether rows are split.
VARIANTS = [
    ((300, 10), 1, 1, False),
    ((3, 64), 1, 1, False),
    ((9, 65), 1, 32, False),
    ((9, 2040), 1, 32, False),
    ((9, 4097), 1, 256, False),
    ((3, 50257), 1, 256, True),
    ((50, 37), 0, 1, False),
    ((5001, 3), 0, 1, True),
]


@pytest.mark.parametrize(
    "dtype", [mx.float32, pytest.param(mx.float16, marks=pytest.mark.slow), mx.bfloat16]
)
@pytest.mark.parametrize(("shape", "axis", "lanes", "split"), VARIANTS)
def test_each_way_of_dealing_rows_to_threads_matches_float64(
    kernels, shape, axis, lanes, split, dtype
):
    rows, classes = shape[1 - axis], shape[axis]
    plan = planning.plan(rows, classes, axis == 0)
    assert (plan.lanes, plan.parts > 1) == (lanes, split)
    options = every_option(rows, classes) if dtype == mx.bfloat16 else {}
    check(*problem(shape, dtype, axis), axis=axis, **options)


@pytest.mark.parametrize("classes", [10, 1001, 4099, 50257])
def test_statistics_and_gradient_from_one_call_match_float64(kernels, classes):
    logits, targets = problem((7, classes), mx.bfloat16)
    rows = Rows(logits, mx.where(targets == -100, IGNORED, targets), axis=1)
    coefficients = Terms(mx.ones(7), None, None)
    statistics, grad = backends.current().statistics_and_gradient(rows, coefficients)
    exact = to_torch(logits, grad=True)
    want = torch_loss(exact, to_torch(targets))
    want.sum().backward()
    assert_loss(terms_from_statistics(statistics, ["nll"])["nll"], want)
    assert_gradient(grad, exact.grad)


def test_a_grid_that_wraps_into_several_lines_reaches_every_row(kernels, monkeypatch):
    monkeypatch.setattr(planning, "MAX_GRID_WIDTH", 4)
    planning.plan.cache_clear()
    try:
        assert planning.plan(11, 4500, False).grid == (4 * planning.THREADS, 3, 1)
        check(*problem((11, 4500)))
    finally:
        planning.plan.cache_clear()


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("axis", [1, 0])
def test_offsets_do_not_wrap_in_logits_of_more_than_2_to_the_31_elements(kernels, axis):
    rows, classes = 16400, 131072
    if mx.device_info().get("memory_size", math.inf) < 20 << 30:
        pytest.skip("needs 20 GiB")
    # The rows differ from one another, so that a wrapped offset loads other values.
    level = (mx.arange(rows) % 97).astype(mx.bfloat16) / 16
    ramp = (mx.arange(classes) % 5).astype(mx.bfloat16)
    logits = level[:, None] * ramp if axis == 1 else ramp[:, None] * level
    targets = classes - 1 - mx.arange(rows)
    assert logits.size > 2**31
    loss, grad = loss_and_gradient(lambda x: cross_entropy(x, targets, axis=axis), logits)

    ends = mx.array([1, 8191, rows - 2, rows - 1])
    exact = to_torch(level[ends][:, None] * ramp, grad=True)
    want = torch_loss(exact, to_torch(targets[ends]))
    want.sum().backward()
    assert_loss(loss[ends], want)
    lines = mx.moveaxis(grad, axis, 1)
    assert_gradient(mx.stack([lines[i] for i in ends.tolist()]), exact.grad)


@pytest.mark.parametrize("every", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_long_rows_that_are_not_split_match_float64(kernels, every):
    assert planning.plan(257, 16411, False).parts == 1
    logits, targets = problem((257, 16411 * every), mx.bfloat16)
    check(
        logits[:, ::every], targets // every, ignore_index=-100 // every, **every_option(257, 16411)
    )


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_loss_reduced_by_several_threadgroups_matches_float64(kernels, reduction, monkeypatch):
    monkeypatch.setattr("mlx_xent.backends.gpu.backend._MAX_LOSS_GROUPS", 3)
    check(*problem((1100, 9), mx.bfloat16), reduction=reduction, **every_option(1100, 9))
