"""examples/sharded_steps.py keeps the compute stream from waiting for a late rank."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

from ..support.compare import assert_loss, assert_near
from ..support.reference import to_torch, torch_loss
from .launch import results_of
from .scenarios import two_layers


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of("late_worker", 2, tmp_path_factory.mktemp("ranks"))


def test_the_compute_stream_waits_for_a_late_rank_in_neither_pass(ranks):
    assert ranks[1]["steps"]["stuck"] == [False, False, False]


@pytest.mark.parametrize("name, evaluation", [("lazy gather", 0), ("lazy sum", 1), ("group", 0)])
def test_the_compute_stream_waits_for_a_late_rank_if_a_collective_is_left_lazy(
    ranks, name, evaluation
):
    assert ranks[1][name]["stuck"][evaluation]


def test_the_sharded_steps_match_float64_when_a_rank_is_late(ranks):
    model, tokens, targets = two_layers()
    exact = {name: to_torch(x, grad=True) for name, x in tree_flatten(model.parameters())}
    hidden = torch.tanh(exact["body.layers.0.weight"][to_torch(tokens)])
    logits = hidden @ exact["head.weight"].T + exact["head.bias"]
    want = torch_loss(logits, to_torch(targets), reduction="mean")
    want.backward()
    results = [rank["steps"] for rank in ranks]
    for result in results:
        assert_loss(mx.array(result["loss"]), want)
    for name, x in exact.items():
        parts = [result[name] for result in results]
        for got in [np.concatenate(parts)] if name.startswith("head") else parts:
            assert_near(mx.array(got), x.grad, 1e-5)
