"""The losses of arrays behave as MLX's own ops do: they are lazy, and take every transform."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_xent import cross_entropy, nll_loss
from mlx_xent.rows import soft_target_gradients

from ..conftest import slow_in_the_simulator
from ..support.compare import assert_gradient, assert_loss, assert_near, to_numpy
from ..support.graphs import primitives
from ..support.memory import settled_memory
from ..support.reference import (
    every_option,
    probabilities,
    problem,
    to_torch,
    torch_loss,
    torch_options,
)

SHAPE = (6, 11)
OPTIONS = {"plain": {}, "every option": every_option(*SHAPE)}


@pytest.fixture(params=OPTIONS)
def pair(request):
    """The mean loss as a function of the logits, in MLX and in PyTorch."""
    options = OPTIONS[request.param] | {"reduction": "mean"}
    targets = problem(SHAPE)[1]
    assert -100 in targets.tolist()
    return (
        lambda x: cross_entropy(x, targets, **options),
        lambda x: torch_loss(x, to_torch(targets), **torch_options(options)),
    )


@pytest.fixture
def vmap_backend(lazy_backend):
    if lazy_backend == "gpu" and mx.__version__.startswith("0.32.2"):
        pytest.skip("this MLX cannot vmap around a custom kernel")


def logits(seed=0, batch=()):
    return problem((*batch, *SHAPE), seed=seed)[0]


WRAPPERS = {
    "compile": lambda f: mx.compile(mx.value_and_grad(f)),
    "grad of compile": lambda f: mx.value_and_grad(mx.compile(f)),
    "checkpoint": lambda f: mx.value_and_grad(mx.checkpoint(f)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_cross_entropy_matches_float64_under_compile_and_checkpoint(lazy_backend, pair, wrapper):
    step = WRAPPERS[wrapper](pair[0])
    for x in logits(0), logits(1):
        loss, grad = step(x)
        want_grad, want = torch.func.grad_and_value(pair[1])(to_torch(x))
        assert_loss(loss, want)
        assert_gradient(grad, want_grad)


def test_compile_does_not_merge_losses_whose_options_differ(lazy_backend):
    x, targets = problem(SHAPE)
    variants = [{}, {"logit_scale": 2.0}, {"softcap": 2.0}, {"softcap": 3.0}]
    losses = mx.compile(lambda x, t: [cross_entropy(x, t, **v) for v in variants])(x, targets)
    for loss, options in zip(losses, variants, strict=True):
        assert_loss(loss, torch_loss(to_torch(x), to_torch(targets), **options))


def test_the_jvp_of_cross_entropy_matches_float64(backend, pair):
    x, tangent = logits(), logits(1)
    want = torch.autograd.functional.jvp(pair[1], to_torch(x), to_torch(tangent))[1]
    assert_loss(mx.jvp(pair[0], [x], [tangent])[1][0], want)


def test_second_derivatives_of_cross_entropy_match_float64(backend, pair):
    x, v = logits(), logits(1)
    want = torch.autograd.functional.hvp(pair[1], to_torch(x), to_torch(v))[1]
    assert_near(mx.grad(lambda x: (mx.grad(pair[0])(x) * v).sum())(x), want, 1e-5)
    assert_near(mx.jvp(mx.grad(pair[0]), [x], [v])[1][0], want, 1e-5)
    assert_near(mx.grad(lambda x: mx.jvp(pair[0], [x], [v])[1][0])(x), want, 1e-5)


def test_second_derivatives_flow_through_the_cotangent_of_cross_entropy(backend, pair):
    x, v = logits(), logits(1)
    want = torch.autograd.functional.hvp(lambda x: pair[1](x) ** 2, to_torch(x), to_torch(v))[1]
    first = mx.grad(lambda x: pair[0](x) ** 2)
    assert_near(mx.grad(lambda x: (first(x) * v).sum())(x), want, 1e-5)


def test_cross_entropy_and_its_gradient_can_be_vmapped_over_logits(vmap_backend, pair):
    batch = logits(batch=(3,))
    want = [torch.func.grad_and_value(pair[1])(x) for x in to_torch(batch)]
    want_grad, want_loss = (torch.stack(part) for part in zip(*want, strict=True))
    assert_loss(mx.vmap(pair[0], in_axes=2)(mx.moveaxis(batch, 0, 2)), want_loss)
    assert_gradient(mx.vmap(mx.grad(pair[0]))(batch), want_grad)
    assert_gradient(mx.grad(lambda x: mx.vmap(pair[0])(x).sum())(batch), want_grad)


def test_cross_entropy_can_be_vmapped_over_targets_and_class_weights(vmap_backend):
    x, targets = logits(), problem((2, *SHAPE))[1]
    weights = mx.arange(1.0, 23).reshape(2, 11)
    got = mx.vmap(lambda t, w: cross_entropy(x, t, label_smoothing=0.2, class_weights=w))(
        targets, weights
    )
    for i in range(2):
        options = {"label_smoothing": 0.2, "class_weights": to_torch(weights[i])}
        assert_loss(got[i], torch_loss(to_torch(x), to_torch(targets[i]), **options))


def test_composed_transforms_skip_ignored_and_masked_logits(vmap_backend):
    x = mx.array([[np.nan, np.inf, 0], [1, -np.inf, -np.inf], [0, 0, -np.inf]])
    targets = mx.array([-100, 0, 1])

    def loss(x):
        return cross_entropy(x, targets, reduction="sum")

    v = mx.arange(9.0).reshape(3, 3)
    assert_loss(mx.jvp(loss, [x], [v])[1][0], -0.5)
    want = [[0, 0, 0], [0, 0, 0], [0.5, -0.5, 0]]
    assert_gradient(mx.grad(lambda x: mx.vmap(loss)(x).sum())(x[None])[0], want)
    want = [[0, 0, 0], [0, 0, 0], [-0.25, 0.25, 0]]
    assert_gradient(mx.grad(lambda x: (mx.grad(loss)(x) * v).sum())(x), want)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("soft", [False, True])
@slow_in_the_simulator
def test_gradients_of_weights_and_probabilities_match_float64(backend, soft, reduction):
    x, targets = problem(SHAPE)
    options = every_option(*SHAPE) | {"reduction": reduction}
    free = {name: options.pop(name) for name in ("weights", "class_weights")}
    if soft:
        free["targets"] = probabilities(SHAPE) * (mx.arange(11) != 4)
    else:
        options["targets"] = targets
    grads = mx.grad(lambda free: 100 * cross_entropy(x, **free, **options))(free)
    exact = {name: to_torch(value, grad=True) for name, value in free.items()}
    (100 * torch_loss(to_torch(x), **exact, **torch_options(options))).backward()
    for name in free:
        assert_near(grads[name], exact[name].grad, 1e-5)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_soft_target_gradients_in_chunks_match_float64_to_second_order(
    lazy_backend, monkeypatch, axis
):
    monkeypatch.setattr(soft_target_gradients, "_MIN_CHUNK_BYTES", 100)
    shape = (3, 7, 5)
    free = [problem(shape)[0], probabilities(shape, axis), 1 + mx.arange(shape[axis]) / 4]
    exact = [to_torch(x, grad=True) for x in free]
    options = {"axis": axis, "label_smoothing": 0.1, "reduction": "sum"}

    def first(free):
        return mx.grad(lambda p, w: cross_entropy(free[0], p, class_weights=w, **options), (0, 1))(
            *free[1:]
        )

    loss = torch_loss(*exact[:2], class_weights=exact[2], **options)
    want = torch.autograd.grad(loss, exact[1:], create_graph=True)
    for got, wanted in zip(first(free), want, strict=True):
        assert_near(got, wanted, 1e-5)
    sum(g.square().sum() for g in want).backward()
    second = mx.grad(lambda free: sum(g.square().sum() for g in first(free)))(free)
    for got, x in zip(second, exact, strict=True):
        assert_near(got, x.grad, 1e-5)


def test_nll_loss_supports_compile_vmap_jvp_and_second_derivatives(lazy_backend):
    x, targets = problem(SHAPE)
    v = logits(1)

    def loss(x):
        return nll_loss(x, targets, reduction="mean") ** 2

    def exact(x):
        return torch.nn.functional.nll_loss(x, to_torch(targets)) ** 2

    want = torch.func.grad(exact)(to_torch(x))
    assert_gradient(mx.compile(mx.grad(loss))(x), want)
    assert_gradient(mx.vmap(mx.grad(loss))(mx.stack([v, x]))[1], want)
    assert_loss(mx.jvp(loss, [x], [v])[1][0], (want * to_torch(v)).sum())
    want = torch.autograd.functional.hvp(exact, to_torch(x), to_torch(v))[1]
    assert_near(mx.grad(lambda x: (mx.grad(loss)(x) * v).sum())(x), want, 1e-5)


def test_cross_entropy_and_its_gradient_stay_lazy_until_they_are_evaluated(lazy_backend):
    before = settled_memory()
    x = mx.ones((1024, 1024)) + 1
    step = mx.value_and_grad(lambda x: cross_entropy(x, mx.zeros(1024, mx.int32)).sum())
    loss, grad = step(x)
    mx.synchronize()
    assert mx.get_active_memory() - before < x.nbytes / 8
    mx.eval(loss, grad)
    assert mx.get_active_memory() - before >= x.nbytes


def test_the_gradient_does_not_overwrite_logits_of_which_a_view_is_held(tuned):
    x, targets = problem((8, 5000))
    before = to_numpy(x)
    view = x[2:]
    loss, grad = mx.value_and_grad(lambda x: cross_entropy(x, targets).sum())(x)
    del x
    mx.eval(loss, view)
    mx.synchronize()
    mx.eval(grad)
    np.testing.assert_array_equal(to_numpy(view), before[2:])


def test_first_derivatives_run_on_the_tuned_back_end(tuned, pair):
    loss, grad = mx.value_and_grad(pair[0])(mx.array(to_numpy(logits()), mx.float32))
    steps = set(primitives(loss)), set(primitives(grad))
    if tuned == "gpu":
        assert all("CustomKernel" in step for step in steps)
    else:
        assert "CrossEntropyStatistics" in steps[0] and "CrossEntropyGradient" in steps[1]
    assert not {"Exp", "Max", "Tanh"} & set.union(*steps)
