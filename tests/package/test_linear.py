"""`linear_cross_entropy` of a head that is an array matches PyTorch in float64."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch

from mlx_xent import linear_cross_entropy

from .conftest import slow_in_the_simulator
from .support.array_heads import CLASSES, ROWS, SIZE, arrays, compare, targets
from .support.compare import assert_loss, assert_near
from .support.reference import every_option, probabilities, to_torch, torch_loss


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("soft", [False, True])
@slow_in_the_simulator
def test_linear_cross_entropy_matches_float64_with_every_option_and_gradient(
    backend, soft, reduction
):
    options = every_option(ROWS, CLASSES) | {"reduction": reduction}
    free = arrays() | {name: options.pop(name) for name in ("weights", "class_weights")}
    if soft:
        compare(free | {"targets": probabilities((*ROWS, CLASSES))}, **options)
    else:
        compare(free, targets=targets(), **options)


@pytest.mark.parametrize("max_logit_bytes", [1, 2000, None])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_compiled_linear_cross_entropy_matches_float64_at_any_chunk_size(
    tuned, reduction, max_logit_bytes
):
    compare(arrays(), 1e-5, max_logit_bytes, mx.compile, targets=targets(), reduction=reduction)


@pytest.mark.parametrize("name", ["hidden", "head", "bias"])
def test_hidden_states_head_and_bias_can_each_be_differentiated_alone(tuned, name):
    fixed = arrays()
    compare({name: fixed.pop(name)}, **fixed, targets=targets(), reduction="mean")


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("precompute", ["hidden", "all"])
def test_precompute_changes_no_result(backend, precompute, reduction):
    options = every_option(ROWS, CLASSES) | {"reduction": reduction, "precompute": precompute}
    compare(arrays(), targets=targets(), **options)
    free = arrays() | {name: options.pop(name) for name in ("weights", "class_weights")}
    compare(free | {"targets": probabilities((*ROWS, CLASSES))}, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.bfloat16, 2**-6), (mx.float16, 2**-9)])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_linear_cross_entropy_in_half_precision_matches_float64_to_its_rounding(
    tuned, dtype, tolerance, reduction
):
    rows = (700,)
    compare(arrays(dtype, rows), tolerance, 40000, targets=targets(rows), reduction=reduction)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_float16_heads_gradient_neither_underflows_nor_overflows(tuned, reduction):
    """softmax / rows is below the smallest float16, and the sum over rows above the largest."""
    rows, classes = 20000, 2000
    hidden, head = mx.full((rows, 1), 8, mx.float16), mx.zeros((classes, 1), mx.float16)

    def mean(head):
        zeros = mx.zeros(rows, mx.int32)
        loss = linear_cross_entropy(hidden, head, zeros, reduction=reduction, max_logit_bytes=2**24)
        return loss.mean()

    want = torch.full((classes, 1), 8 / classes, dtype=torch.float64)
    want[0] -= 8
    assert_loss(mx.grad(mean)(head), want, rtol=2**-8, atol=0)


def test_float16_keeps_the_gradient_of_rare_classes(tuned):
    free = arrays(mx.float16, rows=(8,), size=4, classes=50000)
    hidden, head, zeros = free["hidden"], free["head"] / 8, mx.zeros(8, mx.int32)
    grad = mx.grad(lambda w: linear_cross_entropy(hidden, w, zeros, reduction="sum"))(head)
    exact = to_torch(head, grad=True)
    torch_loss(to_torch(hidden) @ exact.T, to_torch(zeros), reduction="sum").backward()
    assert_near(grad[1:], exact.grad[1:], 2**-8)


def test_a_float16_bias_gradient_does_not_overflow(tuned):
    hidden, head = mx.zeros((200000, 1), mx.float16), mx.zeros((10, 1), mx.float16)

    def loss(bias):
        return linear_cross_entropy(
            hidden, head, mx.arange(200000) % 2, bias=bias, reduction="mean"
        )

    assert_loss(mx.grad(loss)(mx.zeros(10, mx.float16)), [-0.4] * 2 + [0.1] * 8, rtol=2**-8)


def test_a_float32_bias_of_a_bfloat16_head_is_not_rounded(tuned):
    free = arrays(mx.bfloat16)
    free["bias"] = 300 + free["bias"].astype(mx.float32)
    compare(free, 2**-6, targets=targets(), reduction="mean")


@pytest.mark.parametrize("name", ["weights", "class_weights"])
def test_mixed_second_derivatives_of_linear_cross_entropy_raise(tuned, name):
    free = arrays()
    hidden, factors = free.pop("hidden"), every_option(ROWS, CLASSES)[name]

    def loss(x, w):
        return linear_cross_entropy(x, **free, targets=targets(), reduction="mean", **{name: w})

    for inner, outer in (0, 1), (1, 0):
        with pytest.raises(ValueError, match="first derivatives only"):
            mx.grad(lambda x, w, i=inner: mx.grad(loss, i)(x, w).sum(), outer)(hidden, factors)


def test_a_bfloat16_head_takes_float32_hidden_states(tuned):
    free = arrays()
    free["head"] = free["head"].astype(mx.bfloat16)
    compare(free, 2**-8, targets=targets(), reduction="sum")


def test_evaluating_linear_cross_entropy_inside_grad_keeps_its_gradients(tuned):
    def printing(function):
        def inner(free):
            loss = function(free | {"weights": 1 * free["weights"]})
            mx.eval(loss)
            return loss

        return inner

    free = arrays() | {"weights": every_option(ROWS, CLASSES)["weights"]}
    compare(free, inside=printing, targets=targets(), reduction="mean")


def test_linear_cross_entropy_keeps_its_gradients_under_checkpoint(tuned):
    free = arrays()

    def loss(hidden, head):
        return linear_cross_entropy(hidden, head, targets(), reduction="mean", max_logit_bytes=999)

    grads = mx.grad(mx.checkpoint(loss), (0, 1))(free["hidden"], free["head"])
    exact = [to_torch(free[name], grad=True) for name in ("hidden", "head")]
    torch_loss(exact[0] @ exact[1].T, to_torch(targets()), reduction="mean").backward()
    for grad, x in zip(grads, exact, strict=True):
        assert_near(grad, x.grad, 1e-5)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0)])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_linear_cross_entropy_of_one_ignored_row_or_no_rows_is_zero(tuned, rows, dtype):
    free = arrays(dtype, rows)
    ignored = mx.full(rows, -100)
    loss, grads = mx.value_and_grad(
        lambda free: linear_cross_entropy(**free, targets=ignored, reduction="mean")
    )(free)
    assert loss.item() == 0
    assert all(grads[k].shape == x.shape and not grads[k].any() for k, x in free.items())


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_second_derivatives_jvp_and_vmap_of_linear_cross_entropy_raise(tuned, reduction):
    free = arrays()
    hidden = free.pop("hidden")

    def loss(hidden):
        return linear_cross_entropy(hidden, **free, targets=targets(), reduction=reduction).sum()

    with pytest.raises(ValueError, match="first derivatives only"):
        mx.grad(lambda x: mx.grad(loss)(x).sum())(hidden)
    with pytest.raises(ValueError, match="first derivatives only"):
        mx.jvp(loss, [hidden], [hidden])
    with pytest.raises(ValueError, match="linear_cross_entropy .* vmap"):
        mx.vmap(loss)(hidden[None])
    with pytest.raises(ValueError, match="linear_cross_entropy .* vmap"):
        mx.vmap(lambda t: linear_cross_entropy(hidden, **free, targets=t))(targets()[None])


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


BAD = [
    ({"hidden": mx.zeros((*ROWS, 5))}, r"hidden .*\(3, 7, 5\).*32"),
    ({"head": mx.zeros(SIZE)}, r"head .*\(32,\)"),
    ({"head": Doubled(SIZE, CLASSES), "bias": None}, "head is a Doubled whose __call__ was overr"),
    ({"head": nn.Linear(SIZE, CLASSES)}, "bias is given"),
    ({"bias": mx.zeros(3)}, r"bias .*\(3,\).*\(101,\)"),
    ({"targets": mx.zeros(21, mx.int32)}, r"targets .*\(21,\).*\(3, 7\)"),
    ({"max_logit_bytes": 0}, "max_logit_bytes is 0"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_linear_cross_entropy_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**arrays() | {"targets": targets()} | change)
