"""Tests that a draw from MLX's random state is noticed, and that looking harms no thread."""

import mlx.core as mx
import pytest

from mlx_xent.compat.random_state import random_key

from ..support.process import run_python


def test_a_draw_replaces_the_random_key():
    key = random_key()
    mx.random.normal(key=mx.random.key(1))
    assert random_key() is key
    mx.random.normal()
    assert random_key() is not key


# A thread that leaves MLX a key to free aborts the process, if Python is ending by then.
WORKER = """
import threading, mlx.core as mx, mlx.nn as nn, mlx_xent
events, state, clear = [], mx.random.state, mx.clear_streams
class Spy:
    def __getitem__(self, i):
        events.append("looked at the key")
        return state[i]
mx.random.state = Spy()
def clear_streams():
    events.append("cleared by " + ("the worker" if threading.get_ident() == ident else "another"))
    clear()
mx.clear_streams = clear_streams

def job():
    global ident
    ident = threading.get_ident()
    loss = lambda h: (%s)(mlx_xent.Logits(h, mx.ones((9, 4)))).sum()
    mx.eval(mx.grad(loss)(mx.ones((2, 4))))
worker = threading.Thread(target=job)
worker.start()
worker.join()
print(sorted(set(events)))
"""


@pytest.mark.parametrize(
    ("read", "events"),
    [
        ("lambda z: mlx_xent.cross_entropy(z, mx.arange(2))", []),
        (
            "lambda z: mlx_xent.map_logits(mx.sin, z)",
            ["cleared by the worker", "looked at the key"],
        ),
    ],
)
def test_a_worker_thread_is_left_no_random_key(tuned, read, events):
    done = run_python(WORKER % read)
    assert (done.returncode, done.stdout) == (0, f"{events}\n"), done.stderr
