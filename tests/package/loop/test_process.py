"""What must not outlive a step or end the process: errors, worker threads and long graphs."""

import subprocess
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, cross_entropy, map_logits

from ..distributed.launch import ENVIRONMENT
from ..support.enabled import enabled
from ..support.graphs import scalars
from ..support.memory import settled_memory

pytestmark = pytest.mark.usefixtures("tuned")


def run_python(program):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=240)


@mx.custom_function
def interrupted(x):
    return x


@interrupted.vjp
def _(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mx.checkpoint(f)], ids=["", "checkpoint"])
@pytest.mark.parametrize("place", range(3))
def test_an_exception_in_the_backward_pass_frees_the_model(place, wrap):
    def step():
        model = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 4096))
        ids = mx.zeros((4, 64), mx.int32)
        mx.eval(model.parameters())

        def loss():
            z = model(ids)
            reads = [z.logsumexp(-1), wrap(lambda z: z.max(-1))(z), cross_entropy(z, ids)]
            reads[place] = interrupted(reads[place])
            return sum(reads).mean()

        with pytest.raises(KeyboardInterrupt):
            nn.value_and_grad(model, loss)()

    with enabled(1 << 20):
        step()
        before = settled_memory()
        step()
        assert settled_memory() - before < 1 << 16  # The model takes 2 MiB.


# A thread that leaves MLX a key to free aborts the process, if Python is ending by then.
WORKER = """
import threading, mlx.core as mx, mlx.nn as nn, mlx_xent
events, state, clear = [], mx.random.state, mx.clear_streams
class Spy:
    def __getitem__(self, i):
        events.append("read the key")
        return state[i]
mx.random.state = Spy()
mx.clear_streams = lambda: (events.append(f"cleared on {threading.get_ident() == ident}"), clear())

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
        ("lambda z: mlx_xent.map_logits(mx.sin, z)", ["cleared on True", "read the key"]),
    ],
)
def test_a_worker_thread_is_left_no_random_key(read, events):
    done = run_python(WORKER % read)
    assert (done.returncode, done.stdout) == (0, f"{events}\n"), done.stderr


def test_a_row_function_that_draws_is_refused_on_a_worker_thread():
    def job():
        noisy = lambda z: (z + mx.random.normal(z.shape)).max(-1)  # noqa: E731
        try:
            mx.grad(lambda h: map_logits(noisy, Logits(h, mx.ones((9, 4)))).sum())(mx.ones((2, 4)))
        except ValueError as error:
            errors.append(str(error))

    errors, worker = [], threading.Thread(target=job)
    worker.start()
    worker.join()
    assert len(errors) == 1 and "draws random numbers" in errors[0]


# The stack holds the chain of under 100 chunks.
MANY_CHUNKS = """
import threading, mlx.core as mx, mlx.nn as nn, mlx_xent
def job():
    for dtype, reduction in (mx.float32, "none"), (mx.float32, "mean"), (mx.bfloat16, "mean"):
        head = nn.Linear(8, 16)
        head.set_dtype(dtype)
        hidden, targets = mx.ones((300, 8), dtype), mx.zeros(300, mx.int32)
        def loss(hidden):
            options = dict(reduction=reduction, max_logit_bytes=1)
            return mlx_xent.linear_cross_entropy(hidden, head, targets, **options).sum()
        mx.compile(lambda x: nn.value_and_grad(head, loss)(x)[1], inputs=head.state)(hidden)
    print("compiled")
    mx.clear_streams()
threading.stack_size(1 << 20)
threading.Thread(target=job).start()
"""


def test_compiling_many_chunks_takes_no_deep_stack():
    done = run_python(MANY_CHUNKS)
    assert (done.returncode, done.stdout) == (0, "compiled\n"), done.stderr


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_dequantizing_by_blocks_gives_mx_compile_no_numbers_to_merge(mode):
    """It merges equal numbers, in time that is quadratic in their uses."""
    dense = nn.Linear(256, 2048, bias=False).freeze()
    hidden, targets = mx.ones((48, 256)), mx.zeros(48, mx.int32)
    counts = []
    for head in dense, dense.to_quantized(mode=mode):
        mx.eval(head.parameters(), hidden, targets)
        logits = Logits(hidden, head, max_logit_bytes=16 * 2048 * 4)
        counts.append(scalars(cross_entropy(logits, targets)))
    assert counts[1] == counts[0]
