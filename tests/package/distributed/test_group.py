"""With `group=`, real processes get the loss that one process gets in float64.

A mistake or a faulty rank gives an error or NaN. worker.py computes what most of the tests check.
"""

import math
import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_xent

from ..support.compare import assert_loss, assert_near
from ..support.graphs import primitives
from ..support.reference import to_torch, torch_loss
from .launch import mlx_launch, results_of, unsupervised
from .scenarios import SCENARIOS, SHARDED, problem


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def ranks(request, tmp_path_factory):
    return results_of("worker", request.param, tmp_path_factory.mktemp("ranks"))


def reference(scenario):
    arrays, targets, layer = problem(scenario)
    exact = {name: to_torch(array, grad=True) for name, array in arrays.items()}
    if scenario.head == "logits":
        logits = exact["logits"]
    elif scenario.head == "quantized":
        weight = mx.dequantize(layer.weight, layer.scales, layer.biases)
        logits = exact["hidden"] @ to_torch(weight).T + to_torch(layer.bias)
    else:
        logits = exact["hidden"] @ exact["weight"].T + exact["bias"]
    weights = {name: x for name, x in exact.items() if name.endswith("weights")}
    given = exact.get("probabilities", to_torch(targets))
    if scenario.masked:  # PyTorch makes NaN of 0 * -inf
        logits = logits[:, :24]
    loss = torch_loss(logits, given, **weights, **scenario.options)
    loss.square().sum().backward()
    return loss, {name: x.grad for name, x in exact.items()}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_ranks_agree_on_a_loss_and_gradients_that_match_float64(ranks, name):
    want, want_grads = reference(SCENARIOS[name])
    results = [rank[name] for rank in ranks]
    assert len({result["loss"].tobytes() for result in results}) == 1
    assert_loss(mx.array(results[0]["loss"]), want)
    for key, want_grad in want_grads.items():
        parts = [result[key] for result in results]
        for got in [np.concatenate(parts, SHARDED[key])] if key in SHARDED else parts:
            assert_near(mx.array(got), want_grad, 1e-5)


def test_max_rows_changes_no_result_of_a_group(ranks):
    for rank in ranks:
        for key, want in rank["array, every option"].items():
            assert_near(mx.array(rank["array, max_rows"][key]), want, 1e-6)


def test_more_rows_than_max_rows_give_nan_on_every_rank(ranks):
    assert np.isnan([rank["too many rows"] for rank in ranks]).all()


def test_map_logits_and_the_other_functions_refuse_a_shard(ranks):
    for rank in ranks:
        names = [message.split(" is split over a group")[0] for message in rank["refusals"]]
        assert names == ["logits", "rows[0]", "logits", "logits", "logits", "student", "teacher"]


def test_a_shard_never_passes_for_all_the_classes(ranks):
    for rank in ranks:
        found = dict(rank["ways to lose the group"])
        whole = found.pop("whole")
        for way, loss in found.items():
            if way.startswith("kept"):
                assert loss == pytest.approx(whole, rel=1e-5), way
            else:
                assert re.search("split over a group|ShardedLogits|only arrays", str(loss)), way


def test_a_model_that_returns_a_shard_without_its_group_is_refused(ranks):
    assert all("one rank's shard" in rank["a model's shard"] for rank in ranks)


def test_each_rank_compiles_into_its_own_folder(ranks):
    assert all(rank["own kernels"] for rank in ranks)


def test_traffic_is_a_few_floats_a_row_however_many_chunks(ranks):
    rows, size = 40, 8
    for rank in ranks:
        assert rank["traffic"] == [(3, [4, 6 * rows, rows * size])] * 2


def test_targets_or_options_that_differ_between_ranks_or_too_few_class_weights_give_nan(ranks):
    assert np.isnan([rank["disagreements"] for rank in ranks]).all()


@pytest.mark.parametrize("fault", ["dies", "more rows", "fewer rows"])
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_faulty_rank_gives_nobody_a_plausible_loss(size, fault, tmp_path):
    outputs = unsupervised(size, tmp_path, "-m", f"{__package__}.faulty_worker", fault)
    endings = []
    for output in outputs:
        before, *after = re.findall(r"^(loss .*|error)", output, re.MULTILINE)
        assert float(before.split()[1]) == pytest.approx(math.log(5 * size))
        endings += after
    assert set(endings) <= {"error", "loss nan"}
    assert endings or fault == "dies", outputs  # whose peers may all be left waiting


def test_a_group_of_one_rank_adds_no_ops(tuned):
    group = mx.distributed.init()
    assert group.size() == 1
    x, targets = mx.ones((4, 8)), mx.arange(4)
    for function, arguments in (
        (mlx_xent.cross_entropy, (x, targets)),
        (mlx_xent.linear_cross_entropy, (x, x, targets)),
    ):
        assert primitives(function(*arguments, group=group)) == primitives(function(*arguments))


@pytest.mark.parametrize(
    "example", ["sharded_head", pytest.param("sharded_steps", marks=pytest.mark.slow)]
)
def test_the_sharded_examples_learn_on_two_ranks(example):
    output = mlx_launch(2, f"examples/{example}.py")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) > 1 and losses[-1] < losses[0] / 4, output
