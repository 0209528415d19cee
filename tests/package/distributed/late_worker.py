"""One of two ranks, of which rank 1 is late for every evaluation. Saves its results in a folder.

As on a Mac, the collectives have a stream of their own. Rank 0 starts an evaluation, waits until
its compute stream is idle, and only then lets rank 1 start. So if an op on that stream needs a
collective, neither can go on until rank 1 runs out of patience.
"""

import functools
import itertools
import pickle
import sys
import time
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

import mlx_xent
from examples.sharded_steps import loss_and_grads
from tests.temporary import use_own_folder

from .scenarios import two_layers

use_own_folder()
mx.set_default_device(mx.cpu)
group = mx.distributed.init(strict=True, backend="ring")
folder, evaluate = Path(sys.argv[1]), mx.eval
compute, network = mx.default_stream(mx.cpu), mx.new_stream(mx.cpu)
for name in "all_gather", "all_sum":
    setattr(mx.distributed, name, functools.partial(getattr(mx.distributed, name), stream=network))

model, tokens, targets = two_layers()
model.head = nn.layers.distributed.shard_linear(model.head, "all-to-sharded", group=group)
mx.eval(model.parameters(), tokens)


def in_steps():
    return loss_and_grads(model.body, model.head, tokens, targets, group)


def with_group():
    def loss():
        logits = mlx_xent.Logits(model.body(tokens), model.head)
        return mlx_xent.cross_entropy(logits, targets, reduction="mean")

    return nn.value_and_grad(model, loss)()


def run(name, step, patience, left_out=None):
    """The step's results, and for each evaluation whether rank 0's compute stream was stuck."""
    calls, stuck = itertools.count(), []

    def late_eval(*arrays):
        if (call := next(calls)) == left_out:
            return
        is_idle = folder / f"{name} {call}"
        if group.rank() == 0:
            mx.async_eval(*arrays)
            mx.synchronize(compute)
            is_idle.touch()
        else:
            deadline = time.monotonic() + patience
            while not is_idle.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            stuck.append(not is_idle.exists())
        evaluate(*arrays)

    evaluate(mx.distributed.all_sum(mx.array(0), group=group))  # start together
    with patch.object(mx, "eval", late_eval):
        mx.eval(results := step())
    loss, grads = results
    return {"stuck": stuck} | {k: np.array(x) for k, x in tree_flatten(grads | {"loss": loss})}


mx.eval(in_steps(), with_group())  # loads the back end
results = {
    "steps": run("steps", in_steps, patience=60),
    "lazy gather": run("lazy gather", in_steps, patience=0.5, left_out=0),
    "lazy sum": run("lazy sum", in_steps, patience=0.5, left_out=1),
    "group": run("group", with_group, patience=0.5),
    "backend": mlx_xent.backend(),
}
Path(folder, f"{group.rank()}.pickle").write_bytes(pickle.dumps(results))
