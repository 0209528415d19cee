"""Tests that logits under `enable()` can be saved, evaluated and written to like any array."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.nn.losses import cross_entropy

import mlx_xent
from mlx_xent import Logits
from mlx_xent.accounting import observer

from ..support.enabled import (
    INPUTS,
    TARGETS,
    Model,
    assert_same,
    both,
    enabled,
)
from ..support.graphs import matmuls

pytestmark = [pytest.mark.filterwarnings("error:mlx_xent"), pytest.mark.usefixtures("tuned")]


def test_logits_are_saved_as_plain_arrays_and_evaluated_as_asked(tmp_path):
    want = Model()(INPUTS)
    with enabled():
        z = lambda: Model()(INPUTS)  # noqa: E731
        mx.savez(tmp_path / "a", z=z())
        mx.save_safetensors(tmp_path / "b", {"z": z()})
        saved = [mx.load(tmp_path / name)["z"] for name in ("a.npz", "b.safetensors")]
        saved += [pickle.loads(pickle.dumps(z())), copy.deepcopy(z())]
        assert all(type(x) is mx.array and mx.array_equal(x, want) for x in saved)
        assert type(pickle.loads(pickle.dumps(z().max(-1)))) is mx.array
        mx.eval(stored := z()), mx.synchronize()
        assert mx.array_equal(stored, want) and not matmuls(cross_entropy(stored, TARGETS))


def edited(z):
    z[..., 1] = -9
    return z


NEXT_OPS = {
    "itself": lambda z: z,
    "copy": copy.copy,
    "rows": lambda z: mx.stack([row - row.max(-1, keepdims=True) for row in z]),
    "edit": edited,
    "replace": lambda z: z.replace(precompute="none") if isinstance(z, Logits) else z,
    "array": lambda z: z.array() if isinstance(z, Logits) else z,
    "checkpoint": lambda z: mx.checkpoint(lambda z: z + 1)(z),
    "helper": lambda z: mx.compile(lambda z: z + 1)(z),
}


@pytest.mark.parametrize("op", NEXT_OPS)
@pytest.mark.parametrize("read", [mlx_xent.cross_entropy, lambda z, _: z.max(-1)])
def test_a_write_through_a_numpy_view_is_kept_inside_a_derivative(read, op):
    def loss(model):
        np.asarray(logits := model(INPUTS))[..., 0] = 50
        return read(NEXT_OPS[op](logits), TARGETS).mean()

    observer._warned.clear()
    with pytest.warns(RuntimeWarning, match="is storing"):
        got, want = both(lambda: nn.value_and_grad(model := Model(), loss)(model))
    assert_same(got, want)


def test_a_write_through_a_numpy_view_of_a_row_maximum_is_kept():
    def loss(model):
        np.asarray(largest := (logits := model(INPUTS)).max(-1))[:] = 50
        return (largest - logits.logsumexp(-1)).mean()

    got, want = both(lambda: nn.value_and_grad(model := Model(), loss)(model)[0])
    assert want > 30
    assert_same(got, want)
