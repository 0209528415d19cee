"""Tests that many chunks, or a deep model, overflow no stack and do not slow `mx.compile` down."""

import io
import re
from collections import Counter

import mlx.core as mx
import mlx.nn as nn

from mlx_xent import linear_cross_entropy

from ..support.compare import assert_near
from ..support.process import run_python
from ..support.reference import to_torch, torch_loss


def test_no_array_is_sliced_for_every_chunk():
    """mx.compile compares all the ops on one array with each other, so those must be few."""
    hidden, targets, head = mx.ones((1024, 4)), mx.zeros(1024, mx.int32), nn.Linear(4, 8, False)
    loss = lambda x: linear_cross_entropy(x, head.freeze(), targets, max_logit_bytes=1).sum()  # noqa: E731
    mx.export_to_dot(text := io.StringIO(), *mx.value_and_grad(loss)(hidden))
    names = dict(re.findall(r'(\d+) \[label ="(\w+)', text.getvalue()))
    edges = re.findall(r'"(\w+)" -> (\d+)', text.getvalue())
    users = Counter((x, names[op]) for x, op in edges if names[op] in ("Slice", "Transpose"))
    # The 1024 chunks are sliced in two stages, from 32 groups of 32.
    assert 32 <= max(users.values()) <= 64


# This thread's stack is too small for a recursion through 100 chunks, and there are 300.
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


def test_compiling_many_chunks_takes_no_deep_stack(tuned):
    done = run_python(MANY_CHUNKS)
    assert (done.returncode, done.stdout) == (0, "compiled\n"), done.stderr


def test_a_loss_behind_a_very_deep_model_is_right(tuned):
    """A walk of this graph by recursion, such as `mx.export_to_dot`, would overflow the stack."""
    start, head, targets = mx.random.normal((6, 4)), nn.Linear(4, 8, bias=False), mx.arange(6)
    hidden = start
    for _ in range(100_000):  # An even number of negations changes no value.
        hidden = -hidden
    loss = linear_cross_entropy(hidden, head, targets, reduction="mean", max_logit_bytes=2 * 8 * 4)
    logits = to_torch(start) @ to_torch(head.weight).T
    assert_near(loss, torch_loss(logits, to_torch(targets), reduction="mean"), 1e-5)
