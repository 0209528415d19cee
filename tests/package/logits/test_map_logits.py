"""Tests the results and the gradients of `map_logits`, against PyTorch in float64.

loop/test_user_checks.py tests the row functions that cannot be called a second time.
"""

from collections import namedtuple

import mlx.core as mx
import pytest

from mlx_xent import Logits, map_logits

from ..support.compare import assert_near
from ..support.reference import problem, to_torch
from .small_head import ROWS, SMALL, arrays, capped, compare


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("precompute", ["none", "all"])
def test_map_logits_is_differentiable_in_every_row(tuned, precompute, wrap):
    def row(z, other, factor):
        return (z * z * other).sum(-1) * factor[:, 0], z[:, :2] * factor

    def total(first, second):
        return (first * first).sum() + second.sum()

    def ours(h, w, h2, w2, factor):
        logits = Logits(h, w, scale=0.5, softcap=2, precompute=precompute, **SMALL)
        return total(*map_logits(row, logits, Logits(h2, w2), factor))

    def exact(h, w, h2, w2, factor):
        rows = capped(h @ w.T, 0.5, 2), h2 @ w2.T, factor
        return total(*row(*(x.flatten(0, 1) for x in rows)))

    compare(ours, exact, *arrays(), *arrays(8, seed=5), problem((*ROWS, 2))[0], wrap=wrap)


@pytest.mark.parametrize("precompute", ["none", "hidden"])
@pytest.mark.parametrize("first", ["float", "matrix", "integer"])
def test_map_logits_differentiates_what_the_function_captures(tuned, first, precompute):
    def row(z, temperature):
        value = ((z / temperature) ** 2).sum(-1)
        outputs = {"float": [], "matrix": [z[:, :2]], "integer": [z.argmax(-1)]}
        return [*outputs[first], value]

    def ours(h, w, temperature):
        logits = Logits(h, w, precompute=precompute, **SMALL)
        return map_logits(lambda z: row(z, temperature), logits)[-1].sum()

    compare(
        ours, lambda h, w, t: row((h @ w.T).flatten(0, 1), t)[-1].sum(), *arrays(), mx.array(1.5)
    )


def test_map_logits_keeps_the_values_that_loop_variables_had_at_the_call(tuned):
    def ours(h, w):
        total, factor = 0, mx.array(1.0)
        for power in 2, 3:
            total += map_logits(lambda z: factor * (z**power).sum(-1), Logits(h, w)).sum()  # noqa: B023
            factor *= 5
        return total

    compare(ours, lambda h, w: ((h @ w.T) ** 2 + 5 * (h @ w.T) ** 3).sum(), *arrays())


def test_map_logits_returns_what_the_function_does(tuned):
    hidden, weight = arrays()
    stored, Best = hidden @ weight.T, namedtuple("Best", "index value")
    for logits in stored, Logits(hidden, weight, **SMALL):
        best = map_logits(lambda z: Best(z.argmax(-1), z.max(-1)), logits)
        assert mx.array_equal(best.index, stored.argmax(-1))
        assert_near(best.value, to_torch(stored).amax(-1), 1e-6)
        assert map_logits(lambda z: z[:, :4], logits).shape == (*ROWS, 4)


def test_map_logits_rejects_what_is_not_a_row_per_row():
    logits = Logits(*arrays())
    with pytest.raises(ValueError, match=r"fn's result has shape \(\).*\(21, \.\.\.\)"):
        map_logits(lambda z: z.sum(), logits)
    with pytest.raises(ValueError, match="fn's result is a dict"):
        map_logits(lambda z: {"max": z.max(-1)}, logits)
    with pytest.raises(ValueError, match=r"rows\[0\] has shape \(21,\).*\(3, 7\)"):
        map_logits(lambda z, _: z, logits, mx.zeros(21))
    with pytest.raises(ValueError, match=r"rows\[0\] has shape \(3, 6, 53\)"):
        map_logits(lambda z, _: z, logits, logits[:, 1:])
