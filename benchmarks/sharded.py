"""Bytes sent and peak memory per rank in one step, beside gathering the logits.

    mlx.launch --backend ring -n 2 -- python -m benchmarks.sharded

Bytes are read from Linux's counters for the process's TCP sockets.
"""

import os
import socket
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.distributed import sum_gradients

import mlx_xent
from mlx_xent.commands.measure import peak_bytes

from .support import harness

BYTES_SENT_OFFSET = 200  # of tcpi_bytes_sent in struct tcp_info


def bytes_sent() -> int:
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        if link.is_socket():
            with socket.socket(fileno=os.dup(int(link.name))) as connection:
                if connection.family == socket.AF_INET:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    total += struct.unpack_from("Q", info, BYTES_SENT_OFFSET)[0]
    return total


def measure(step: Callable[[], Any]) -> harness.Figures:
    before = bytes_sent()
    peak = peak_bytes(step)
    mx.eval(mx.distributed.all_sum(mx.zeros(1)))  # until the peers have it all
    return {"sent_mib": (bytes_sent() - before) / 2**20, "peak_mib": peak / 2**20}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shape", type=harness.parse_shape, default=(2048, 64, 49152))
    parser.add_argument("--chunk-mib", type=int, default=16)
    args = parser.parse_args()
    group = mx.distributed.init(strict=True, backend="ring")
    rows, size, classes = args.shape

    mx.random.seed(0)
    hidden, targets = mx.random.normal((rows, size)), mx.random.randint(0, classes, (rows,))
    weight = mx.random.normal((classes // group.size(), size), key=mx.random.key(group.rank()))
    mx.eval(hidden, weight, targets)

    def gathered(hidden: mx.array, weight: mx.array) -> mx.array:
        logits = mx.distributed.all_gather(weight @ sum_gradients(group)(hidden).T, group=group)
        return mlx_xent.cross_entropy(logits, targets, axis=0, reduction="mean")

    def sharded(hidden: mx.array, weight: mx.array) -> mx.array:
        return mlx_xent.linear_cross_entropy(
            hidden,
            weight,
            targets,
            reduction="mean",
            group=group,
            max_logit_bytes=args.chunk_mib << 20,
        )

    if group.rank() > 0:
        args.out = None
    results = harness.Results(args, launcher=f"mlx.launch --backend ring -n {group.size()} --")
    for method, loss in ("gather the logits", gathered), ("mlx_xent", sharded):
        step = partial(mx.value_and_grad(loss, (0, 1)), hidden, weight)
        results.add(measure, step, method, shape=args.shape, ranks=group.size())


if __name__ == "__main__":
    main()
