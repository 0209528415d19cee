"""Tests what the package relies on in MLX's autodiff. These tests fail if MLX changes it."""

import mlx.core as mx
import pytest

from mlx_xent import linear_cross_entropy
from mlx_xent.compat.autodiff import named_vjp, with_vjp
from mlx_xent.compat.custom_op import _Taps, custom_op


@pytest.mark.parametrize(("argnums", "wanted"), [(0, {"a"}), (1, {"b"}), ((0, 1), {"a", "b"})])
def test_a_rule_learns_which_gradients_are_wanted(argnums, wanted):
    seen = []

    def forward(inputs):
        return {"sum": inputs["a"] + inputs["b"], "product": inputs["a"] * inputs["b"]}

    def rule(inputs, saved, cotangents, wanted):
        seen.append((wanted, set(cotangents)))
        return dict.fromkeys(wanted, cotangents["sum"])

    def total(a, b):
        inputs = {"a": a, "b": b}
        return custom_op(lambda x: (forward(x), ()), forward, inputs, rule, inputs)["sum"]

    mx.grad(total, argnums)(mx.array(1.0), mx.array(2.0))
    assert seen == [(wanted, {"sum"})]


@pytest.mark.parametrize(("is_inner", "gradient"), [(True, 3), (False, 0)])
def test_an_inner_vjp_leaves_the_outer_derivative_whole(is_inner, gradient):
    """Without `is_inner`, the evaluation cuts `scale` out of the outer derivative."""

    def outer(x):
        scale = 3 * x
        inputs = {"y": mx.array(1.0), "scale": scale}
        product = lambda a: {"z": a["y"] * a["scale"]}  # noqa: E731
        named_vjp(product, inputs, ["y"], {"z": mx.array(1.0)}, is_inner=is_inner)
        mx.eval(scale)
        return scale + 0

    assert mx.grad(outer)(mx.array(1.0)).item() == gradient


def test_a_tap_that_runs_after_the_rule_raises(monkeypatch):
    """MLX goes backwards through an op's inputs. Swapping them imitates another order."""

    def on_output(taps, name, y, side_paths):
        def tap(_, cotangent, __):
            taps.used.add(name)
            return [*map(mx.zeros_like, side_paths), cotangent]

        return with_vjp(lambda *xs: xs[-1], tap)(*side_paths, y)

    monkeypatch.setattr(_Taps, "on_output", on_output)
    with pytest.raises(RuntimeError, match="order of vjps"):
        mx.grad(lambda h: linear_cross_entropy(h, mx.ones((9, 4)), mx.array(0)))(mx.ones(4))
