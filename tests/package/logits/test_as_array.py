"""Tests that a `Logits` acts as an ordinary array for code that knows nothing about it."""

import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import Logits

from ..support.compare import assert_near, to_numpy

SIZE = 4


def test_evaluated_logits_are_what_their_memory_holds(tuned):
    z = Logits(mx.ones((3, SIZE)), mx.ones((5, SIZE)), softcap=2)
    np.array(z, copy=False)[:, 0] = 100
    assert z.head is None and z.max(-1).tolist() == [100] * 3
    with pytest.raises(ValueError, match="forgets its hidden once it is evaluated"):
        _ = z.hidden
    with pytest.raises(ValueError, match="forgets its softcap"):
        (z[1:] / 2).replace(softcap=None)
    assert z.replace(precompute="none").precompute == "none"


def test_the_array_of_a_few_classes_has_a_jvp():
    hidden, weight = mx.random.normal((6, SIZE)), mx.random.normal((20, SIZE))
    _, (got,) = mx.jvp(lambda h: Logits(h, weight)[:, :5].array(), [hidden], [hidden])
    assert_near(got, to_numpy(hidden) @ to_numpy(weight)[:5].T, 1e-6)


@pytest.mark.parametrize(
    "transform",
    [
        mx.checkpoint,
        mx.compile,
        mx.custom_function,
        mx.vmap,
        lambda f: nn.utils.checkpoint(nn.Module(), f),
    ],
)
def test_logits_keep_their_gradient_through_a_transform(tuned, transform):
    def inner(z):
        return z.logsumexp(-1)

    hidden, weight = mx.random.normal((6, SIZE)), mx.random.normal((20, SIZE))
    got = mx.grad(lambda h: transform(inner)(Logits(h, weight) / 2).sum())(hidden)
    z = to_numpy(hidden) @ to_numpy(weight).T / 2
    assert_near(got, np.exp(z) / np.exp(z).sum(-1, keepdims=True) @ to_numpy(weight) / 2, 1e-5)


def test_saving_pickling_and_numpy_take_logits_for_an_array(tmp_path):
    hidden, weight = mx.random.normal((6, SIZE)), mx.random.normal((20, SIZE))
    logits, want = Logits(hidden, weight), to_numpy(hidden) @ to_numpy(weight).T
    assert isinstance(logits, mx.array)
    mx.save(tmp_path / "logits.npy", logits)
    for saved in mx.load(tmp_path / "logits.npy"), pickle.loads(pickle.dumps(logits)):
        assert type(saved) is mx.array
        assert_near(saved, want, 1e-6)
    assert np.allclose(np.array(logits), want, atol=1e-5)
