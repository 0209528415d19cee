"""`cross_entropy` and `nll_loss` match PyTorch in float64, in any layout, dtype or edge case."""

import math

import mlx.core as mx
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mlx_xent
from mlx_xent import cross_entropy, nll_loss

from .conftest import slow_in_the_simulator
from .support.compare import assert_gradient, assert_loss, to_numpy
from .support.reference import (
    check,
    every_option,
    loss_and_gradient,
    probabilities,
    problem,
    to_torch,
    torch_loss,
    torch_options,
)

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("classes", [7, 1003, 4099])
@slow_in_the_simulator
def test_cross_entropy_matches_float64_with_every_option_at_once(backend, classes, soft):
    logits, targets = problem((5, classes), mx.bfloat16)
    targets = probabilities(logits.shape) if soft else targets
    check(logits, targets, reduction="mean", **every_option(5, classes))


def test_the_float64_reference_equals_pytorchs_cross_entropy():
    logits, targets = map(to_torch, problem((9, 6)))
    weights = torch.arange(1.0, 7, dtype=torch.float64)
    for given in targets, to_torch(probabilities((9, 6))):
        want = F.cross_entropy(logits, given, weights, label_smoothing=0.2)
        got = torch_loss(logits, given, None, -1, 0.2, "mean", class_weights=weights)
        assert got.item() == pytest.approx(want.item(), rel=1e-14)


VIEWS = {
    "offset": lambda x: x[:, 3:],
    "every other row": lambda x: x[::2],
    "every other class": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "transposed": lambda x: x.T,
    "broadcast": lambda x: mx.broadcast_to(x[1], x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_cross_entropy_takes_strided_views_and_leaves_them_unchanged(backend, view):
    base = problem((90, 150), mx.float16)[0]
    before = to_numpy(base)
    logits = VIEWS[view](base)
    rows, classes = logits.shape
    options = every_option(rows, classes)
    options["class_weights"] = options["class_weights"][::-1]
    check(logits, problem(logits.shape)[1][::-1], **options)
    check(logits, VIEWS[view](probabilities(base.shape)), **options)
    np.testing.assert_array_equal(to_numpy(base), before)


@pytest.mark.parametrize(("shape", "axis"), [((6,), 0), ((2, 5, 3, 4), 1), ((2, 5, 3, 4), -1)])
def test_cross_entropy_takes_the_classes_on_any_axis(backend, shape, axis):
    check(*problem(shape, axis=axis), axis=axis, label_smoothing=0.2)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
)
@slow_in_the_simulator
def test_cross_entropy_takes_targets_of_any_integer_dtype(backend, dtype):
    limits = np.iinfo(dtype)
    # 156 is -100 as a byte.
    targets = np.array([3, 127, min(156, limits.max), limits.max, limits.min], dtype)
    logits = problem((5, 200))[0]
    valid = [0 <= int(t) < 200 for t in targets]
    safe = torch.tensor(np.where(valid, targets, 0).astype(np.int64))
    want = np.where(valid, torch_loss(to_torch(logits), safe), NAN)
    assert_loss(cross_entropy(logits, mx.array(targets)), want)
    got = cross_entropy(logits, mx.array(targets), ignore_index=int(limits.max))
    assert_loss(got, np.where(targets == limits.max, 0, want))


EDGES = {
    # Each has logits, their loss and their gradient. The target is class 0.
    "+inf at the target": ([INF, 0, 1], NAN, [NAN] * 3),
    "+inf elsewhere": ([0, INF, 1], NAN, [NAN] * 3),
    "all -inf": ([-INF] * 3, NAN, [NAN] * 3),
    "-inf at the target": ([-INF, 2, 2], INF, [-1, 0.5, 0.5]),
    "-inf elsewhere": ([5, -INF, -INF], 0, [0, 0, 0]),
    "lowest finite": ([np.finfo("f").min.item()] * 3, math.log(3), [-2 / 3, 1 / 3, 1 / 3]),
    "far apart": ([-1e30, 1e30, 0], 2e30, [-1, 1, 0]),
}


def test_cross_entropy_of_infinite_and_extreme_logits_has_the_defined_values(backend):
    logits, want_loss, want_grad = zip(*EDGES.values(), strict=True)
    targets = mx.zeros(len(logits), mx.int32)
    loss, grad = loss_and_gradient(lambda x: cross_entropy(x, targets), mx.array(logits))
    assert_loss(loss, want_loss)
    assert_gradient(grad, want_grad)


def test_a_scale_keeps_equal_huge_logits_equal(backend):
    logits = mx.full((2, 3), 1e20 / 3)
    check(logits, mx.array([0, 2]), logit_scale=0.1)


def test_zero_weights_skip_infinite_terms(backend):
    logits, targets = mx.array([[-INF, 0, 0], [0, -INF, 0]]), mx.array([0, 0])
    assert_loss(cross_entropy(logits, targets, mx.array([0, 2])), [0, 2 * math.log(2)])
    loss = cross_entropy(logits, targets, label_smoothing=0.3, class_weights=mx.array([0, 0, 1]))
    assert_loss(loss, [0.1 * math.log(2)] * 2)


def test_an_ignored_rows_weight_is_not_used(backend):
    loss = cross_entropy(mx.zeros((2, 2)), mx.array([-100, 0]), mx.array([NAN, 1]))
    assert_loss(loss, [0, math.log(2)])


@pytest.mark.parametrize("class_weights", [None, [0.0, 1.0]])
def test_an_invalid_target_makes_the_mean_nan_though_no_other_row_counts(backend, class_weights):
    options = {"reduction": "mean", "class_weights": class_weights and mx.array(class_weights)}
    targets = mx.array([-100, 7])
    loss, grad = loss_and_gradient(lambda x: cross_entropy(x, targets, **options), mx.ones((2, 2)))
    assert_loss(loss, NAN)
    assert_gradient(grad, [[0, 0], [NAN, NAN]])


@pytest.mark.parametrize("function", [cross_entropy, nll_loss])
def test_the_losses_take_arrays_with_no_classes_or_no_rows(backend, function):
    loss, grad = loss_and_gradient(lambda x: function(x, mx.array([0, -100])), mx.zeros((2, 0)))
    assert_loss(loss, [NAN, 0])
    assert grad.shape == (2, 0)
    targets = mx.zeros((3, 0), mx.int32)
    loss, grad = loss_and_gradient(
        lambda x: function(x, targets, reduction="mean"), mx.zeros((3, 0, 5))
    )
    assert (loss.item(), to_numpy(grad).shape) == (0, (3, 0, 5))


def test_integer_one_hot_rows_are_probabilities(lazy_backend):
    logits = problem((3, 3))[0]
    want = torch_loss(to_torch(logits), torch.arange(3))
    assert_loss(cross_entropy(logits, mx.eye(3, dtype=mx.int32)), want)


def test_cross_entropy_of_float64_logits_has_float64_precision(lazy_backend):
    if lazy_backend == "gpu":
        pytest.skip("MLX has float64 on the CPU only")
    logits, targets = problem((6, 300), mx.float64)
    options = every_option(6, 300) | {"reduction": "mean"}
    loss, grad = loss_and_gradient(lambda x: cross_entropy(x, targets, **options), logits)
    exact = to_torch(logits, grad=True)
    want = torch_loss(exact, to_torch(targets), **torch_options(options))
    want.backward()
    assert loss.dtype == mx.float64
    assert_loss(loss, want, rtol=1e-13, atol=0)
    np.testing.assert_allclose(to_numpy(grad), exact.grad, rtol=1e-10, atol=1e-16)


def test_a_mean_over_millions_of_rows_keeps_its_digits(tuned):
    rows = 5_000_000
    logits = mx.broadcast_to(mx.zeros(3), (rows, 3))
    options = {"class_weights": mx.array([0.1, 1, 1]), "reduction": "mean"}
    assert_loss(cross_entropy(logits, mx.zeros(rows, mx.uint8), **options), math.log(3))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_nll_loss_matches_pytorch_with_class_weights(lazy_backend, dtype, reduction):
    inputs, targets = problem((3, 7, 4, 2), dtype, axis=1)
    weights = every_option(1, 7)["class_weights"]
    loss, grad = loss_and_gradient(
        lambda x: nll_loss(x, targets, 1, reduction, class_weights=weights), inputs
    )
    exact = to_torch(inputs, grad=True)
    want = F.nll_loss(exact, to_torch(targets), to_torch(weights), reduction=reduction)
    want.sum().backward()
    assert loss.dtype == mx.float32
    assert_loss(loss, want)
    assert_gradient(grad, exact.grad, 1)


def test_nll_loss_is_nan_for_an_invalid_row_and_zero_for_an_ignored_one(lazy_backend):
    inputs, targets = mx.array([[-1, -2], [NAN, INF], [-3, -4.0]]), mx.array([2, -100, 1])
    loss, grad = loss_and_gradient(lambda x: nll_loss(x, targets), inputs)
    assert_loss(loss, [NAN, 0, 4])
    assert_gradient(grad, [[NAN, NAN], [0, 0], [0, -1]])
    assert_loss(nll_loss(inputs, targets, on_invalid="ignore", reduction="mean"), 4)


BAD = [
    ("logits", [[0.0, 1.0]], "a list"),
    ("logits", mx.zeros((2, 3), mx.int32), "int32"),
    ("logits", mx.array(1.0), r"shape \(\)"),
    ("targets", mx.array([0, 1, 2]), r"\(3,\).*\(2,\).*\(2, 3\)"),
    ("targets", mx.array([0.0, 1.0]), "float32.*integer"),
    ("targets", mx.array([True, False]), "bool.*integer"),
    ("weights", mx.ones(3), r"\(3,\).*\(2,\)"),
    ("class_weights", mx.ones(2), r"\(2,\).*\(3,\)"),
    ("class_weights", [1, 1, 1], "a list"),
    ("axis", 2, r"2.*\[-2, 1\]"),
    ("label_smoothing", 1.0, r"1.0.*\[0, 1\)"),
    ("label_smoothing", -0.1, "-0.1"),
    ("reduction", "avg", "'avg'.*'mean'"),
    ("ignore_index", 0.5, "0.5.*integer"),
    ("logit_scale", NAN, "nan.*finite"),
    ("logit_scale", mx.array(2.0), "Python number"),
    ("softcap", 0, "0.*positive"),
    ("z_loss", -1, r"-1.*\[0, "),
    ("softcap", 1e39, r"1e\+39.*in \["),
    ("on_invalid", "raise", "'raise'.*'nan'"),
    ("group", 2, "int.*Group"),
]


@pytest.mark.parametrize(("name", "value", "message"), BAD)
def test_cross_entropy_names_a_bad_argument(name, value, message):
    arguments = {"logits": mx.zeros((2, 3)), "targets": mx.array([0, 1]), name: value}
    with pytest.raises(ValueError, match=f"^{name} .*{message}"):
        mlx_xent.cross_entropy(**arguments)
