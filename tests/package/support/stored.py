"""Runs an example twice: as it is, and with plain MLX on stored logits in place of ours."""

from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from .compare import assert_near, to_numpy
from .graphs import matmuls


@pytest.fixture
def uncompiled():
    """On the CPU, each compiled function inside a model costs seconds."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def token_stats(logits, targets):
    log_p, counts = nn.log_softmax(logits), targets != -100
    logprob = mx.take_along_axis(log_p, (targets * counts)[..., None], -1)[..., 0]
    entropy = -(mx.exp(log_p) * log_p).sum(-1)
    return SimpleNamespace(logprob=logprob * counts, entropy=entropy, argmax=logits.argmax(-1))


def kl_div(student, teacher, *, mask, reduction):
    assert reduction == "mean"
    rows = nn.losses.kl_div_loss(nn.log_softmax(student), nn.log_softmax(teacher))
    return (rows * mask).sum() / mask.sum()


lm = SimpleNamespace(
    logits=lambda model, *args, **kwargs: model(*args, **kwargs),
    token_losses=lambda model, inputs, targets: -token_stats(model(inputs), targets).logprob,
)


def both_ways(example, run):
    """What `run` returns and the matmuls of each evaluation: first ours, then on stored logits."""
    plain = {"lm": lm, "token_stats": token_stats, "kl_div": kl_div}
    plain = {name: x for name, x in plain.items() if name in vars(example)}
    ours = _counted(run)
    with patch.multiple(example, **plain):
        return ours, _counted(run)


def _counted(run):
    counts, evaluate = [], mx.eval

    def count(*arrays):
        counts.append(matmuls(*arrays))
        evaluate(*arrays)

    mx.random.seed(0)
    with patch.object(mx, "eval", count):
        return SimpleNamespace(result=run(), matmuls=counts)


def assert_same_tree(got, want, tolerance):
    """In the norm of the whole tree, since some gradients are 0 but for rounding."""
    got, want = dict(tree_flatten(got)), dict(tree_flatten(want))
    assert {k: x.shape for k, x in got.items()} == {k: x.shape for k, x in want.items()}
    got, want = (mx.concatenate([tree[k].flatten() for k in want]) for tree in (got, want))
    assert want.any()
    assert_near(got, to_numpy(want), tolerance)
