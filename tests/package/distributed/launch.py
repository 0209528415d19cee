"""Running real ranks on loopback."""

import json
import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.wheels import ROOT

ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    "PYTHONUNBUFFERED": "1",  # mlx.launch 0.32.2 can drop what a rank writes as it exits
}


def free_ports(count):
    """Consecutive ones, as mlx.launch wants them, from below the range that clients use."""
    # A block for each worker, since the ports are free again until the ranks bind them.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    block = 20000 + worker % 12 * 1000
    for first in range(block + os.getpid() % 80 * 10, block + 1000 - count, count):
        with ExitStack() as stack:
            try:
                for port in range(first, first + count):
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            except OSError:
                continue
            return range(first, first + count)
    raise RuntimeError("no free ports")


def mlx_launch(ranks, *arguments):
    """Returns what the ranks printed. mlx.launch exits 0 if one fails, so check their results."""
    launcher = Path(sys.executable).with_name("mlx.launch")
    command = [launcher, "--backend", "ring", "-n", ranks, "-p", free_ports(ranks)[0]]
    command += ["--", sys.executable, *arguments]
    result = subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=ENVIRONMENT,
        stdin=subprocess.PIPE,
        capture_output=True,
        text=True,
        timeout=240,
    )
    return result.stdout + result.stderr


def results_of(worker, ranks, folder):
    """What each rank of a worker of this package has saved."""
    output = mlx_launch(ranks, "-m", f"{__package__}.{worker}", folder)
    files = [folder / f"{rank}.pickle" for rank in range(ranks)]
    assert all(file.exists() for file in files), output
    results = [pickle.loads(file.read_bytes()) for file in files]
    assert {result["backend"] for result in results} == {"cpu"}
    return results


def unsupervised(ranks, folder, *arguments):
    """Each rank's output, with no launcher to stop the others when one fails."""
    hosts = folder / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(ranks)]))
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=ENVIRONMENT | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(ranks)
    ]
    # After a peer is lost, MLX's ring can leave the others waiting in their next collective.
    for left, seconds in (ranks - 1, 120), (0, 4):
        deadline = time.monotonic() + seconds
        while sum(p.poll() is None for p in processes) > left and time.monotonic() < deadline:
            time.sleep(0.05)
    for process in processes:
        process.kill()
    return [process.communicate()[0] for process in processes]
