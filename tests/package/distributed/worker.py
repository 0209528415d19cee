"""One rank: solves every scenario, and saves its results in the folder that it is given."""

import io
import pickle
import re
import sys
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_xent
from tests.temporary import own_kernels, use_own_folder

from .scenarios import SCENARIOS, Scenario, part, problem

use_own_folder()
mx.set_default_device(mx.cpu)
group = mx.distributed.init(strict=True, backend="ring")


def solve(scenario):
    arrays, targets, layer = problem(scenario)
    start, stop = scenario.bounds(group.size())[group.rank() :][:2]
    arrays = {name: part(name, array, start, stop) for name, array in arrays.items()}
    if scenario.head in ("layer", "quantized"):
        layer = nn.layers.distributed.shard_linear(layer, "all-to-sharded", group=group)

    def objective(arrays):
        options = scenario.options | {k: v for k, v in arrays.items() if k.endswith("weights")}
        given = arrays.get("probabilities", targets)
        if scenario.head == "logits":
            loss = mlx_xent.cross_entropy(arrays["logits"], given, group=group, **options)
        elif scenario.head == "Logits":
            parts = (arrays[name] for name in ("hidden", "weight", "bias"))
            logits = mlx_xent.Logits(*parts, group=group, max_logit_bytes=300)
            loss = mlx_xent.cross_entropy(logits, given, **options)
        else:
            if scenario.head == "array":
                head, options = arrays["weight"], options | {"bias": arrays["bias"], "group": group}
            else:  # the layer knows its group
                head = layer.update({k: arrays[k] for k in ("weight", "bias") if k in arrays})
            loss = mlx_xent.linear_cross_entropy(
                arrays["hidden"], head, given, max_logit_bytes=300, **options
            )
        return loss.square().sum(), loss

    step = mx.value_and_grad(objective)
    (_, loss), grads = (mx.compile(step) if scenario.compiled else step)(arrays)
    mx.eval(loss, grads)
    return {name: np.array(x) for name, x in (grads | {"loss": loss}).items()}


def traffic(max_logit_bytes):
    """The collectives in the graph of a step, and the elements given to each."""
    sent = []

    def spy(name):
        original = getattr(mx.distributed, name)
        return patch.object(
            mx.distributed, name, lambda x, **kw: (sent.append(x.size), original(x, **kw))[1]
        )

    def loss(hidden, weight):
        options = {"label_smoothing": 0.1, "reduction": "mean", "max_logit_bytes": max_logit_bytes}
        return mlx_xent.linear_cross_entropy(hidden, weight, mx.arange(40), group=group, **options)

    with spy("all_gather"), spy("all_sum"):
        value, grads = mx.value_and_grad(loss, (0, 1))(mx.ones((40, 8)), mx.ones((500, 8)))
    graph = io.StringIO()
    mx.export_to_dot(graph, value, *grads)
    return len(re.findall("AllGather|AllReduce", graph.getvalue())), sent


def disagreements():
    logits = mx.zeros((4, 5))
    other_targets = mx.array([0, 1, 2, group.rank()])
    short_weights = mx.ones(5 * group.size() - 1)
    return [
        mlx_xent.cross_entropy(logits, other_targets, group=group).tolist(),
        mlx_xent.cross_entropy(
            logits, mx.arange(4), class_weights=short_weights, group=group
        ).tolist(),
        mlx_xent.cross_entropy(logits, mx.arange(4), z_loss=group.rank(), group=group).tolist(),
    ]


def refusals():
    shard, messages = mlx_xent.Logits(mx.ones((4, 8)), mx.ones((5, 8)), group=group), []
    whole = shard.replace(group=None)
    for function, *arguments in (
        (mlx_xent.map_logits, lambda z: z.max(-1), shard),
        (mlx_xent.map_logits, lambda z, _: z.max(-1), whole, shard),
        (mlx_xent.token_stats, shard),
        (mlx_xent.take, shard, mx.zeros((4, 1), mx.int32)),
        (mlx_xent.top_k, shard, 1),
        (mlx_xent.kl_div, shard, whole),
        (mlx_xent.js_div, whole, shard),
    ):
        try:
            function(*arguments)
        except ValueError as error:
            messages.append(str(error))
    return messages


def ways_to_lose_the_group():
    """The loss of a sharded Logits after each, or the error. Its whole value comes first."""
    mx.random.seed(0)
    hidden, weight = mx.random.normal((8, 16)), mx.random.normal((20 * group.size(), 16))
    targets, mine = mx.arange(8), weight[20 * group.rank() :][:20]

    def loss(z, **options):
        return mlx_xent.cross_entropy(z, targets, reduction="mean", **options)

    def evaluated(z):
        mx.eval(z)
        return z

    def edited(z):
        z[0] = z.array()[0]
        z **= 1
        return z

    def enabled(way):
        def run(z):
            mlx_xent.enable()
            try:
                return way(z)
            finally:
                mlx_xent.disable()

        return run

    ways = {
        "kept: methods": lambda z: loss((z.astype(mx.float32) + 0)[::1]),
        "kept: evaluated": lambda z: loss(evaluated(z) + 0),
        "kept: edited in place": lambda z: loss(edited(z)),
        "kept: the shard and its group": lambda z: loss(z.array(), group=group),
        "kept: a hooked function": enabled(lambda z: loss(mx.add(z, 0))),
        "kept: two shards": lambda z: loss(z + 0 * z[:1]),
        "kept: assigned a shard": lambda z: (z.__setitem__(0, z[0]), loss(z))[1],
        "kept: given its group again": lambda z: loss(mlx_xent.Logits(z, None, group=group)),
        "compile": lambda z: mx.compile(loss)(z),
        "kept: checkpoint": lambda z: mx.checkpoint(loss)(z),
        "grad": lambda z: mx.grad(loss)(z).sum(),
        "an unknown op": lambda z: loss(mx.add(z, 0)),
        "an op that drops NaN": lambda z: loss(mx.nan_to_num(z)),
        "a mask of what is finite": lambda z: loss(mx.where(mx.isfinite(z), z, 0)),
        "argmax": lambda z: mx.argmax(z, -1).sum(),
        "an unknown method": lambda z: loss(z.T.T),
        "an array on the left": lambda z: loss(mx.zeros(20) + z),
        "NumPy": lambda z: loss(mx.array(np.array(z))),
        "the group again": lambda z: loss(mx.add(z, 0), group=group),
        "a shift by the maximum": lambda z: loss(z - z.max(-1, keepdims=True)),
        "a column": lambda z: (z.logsumexp(-1) - z[mx.arange(8), targets]).mean(),
        "nll_loss": lambda z: mlx_xent.nll_loss(z, targets, reduction="mean"),
        "MLX's loss": lambda z: nn.losses.cross_entropy(z, targets).mean(),
        "MLX's loss, hooked": enabled(lambda z: nn.losses.cross_entropy(z, targets).mean()),
        "a softmax, hooked": enabled(lambda z: loss(nn.log_softmax(z))),
        "a gather, hooked": enabled(lambda z: mx.take_along_axis(z, targets[:, None], -1).sum()),
    }
    found = {"whole": loss(hidden @ weight.T).item()}
    for name, way in ways.items():
        for kind, parts in ("head", (hidden, mine)), ("stored", (hidden @ mine.T, None)):
            try:
                found[f"{name}, {kind}"] = way(mlx_xent.Logits(*parts, group=group)).item()
            except (TypeError, ValueError) as error:
                found[f"{name}, {kind}"] = str(error)
    return found


def a_shard_after_an_unknown_op():
    head = nn.layers.distributed.shard_linear(nn.Linear(8, 24), "all-to-sharded", group=group)
    try:
        mlx_xent.lm.logits(nn.Sequential(head, lambda z: (mx.roll(z, 1, 0), 1)), mx.ones((4, 8)))
    except ValueError as error:
        return str(error)


results = {name: solve(scenario) for name, scenario in SCENARIOS.items()}
results |= {
    "backend": mlx_xent.backend(),
    "own kernels": own_kernels(),
    "traffic": [traffic(None), traffic(2000)],
    "disagreements": disagreements(),
    "too many rows": solve(Scenario("Logits", {"max_rows": 7}))["loss"],
    "refusals": refusals(),
    "ways to lose the group": ways_to_lose_the_group(),
    "a model's shard": a_shard_after_an_unknown_op(),
}
Path(sys.argv[1], f"{group.rank()}.pickle").write_bytes(pickle.dumps(results))
