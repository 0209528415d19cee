"""One rank of a job in which rank 1 goes wrong. Prints each step's loss, or the error."""

import os
import sys
import time

import mlx.core as mx

import mlx_xent

mx.set_default_device(mx.cpu)
group = mx.distributed.init(strict=True, backend="ring")


def step(rows):
    logits, targets = mx.zeros((rows, 5)), mx.zeros(rows, mx.int32)
    try:
        loss = mlx_xent.cross_entropy(logits, targets, reduction="mean", group=group).item()
    except RuntimeError as error:
        print("error", repr(str(error)), flush=True)
        os._exit(1)
    print("loss", loss, flush=True)
    if loss != loss:
        os._exit(1)


step(8)
if sys.argv[1] == "dies" and group.rank() == 1:
    time.sleep(0.5)  # until the others have their first loss
    os._exit(1)
step({"more rows": 12, "fewer rows": 4}.get(sys.argv[1], 8) if group.rank() == 1 else 8)
