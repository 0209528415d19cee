"""Runs the same code on stock MLX and under `enable()`. This module needs no PyTorch."""

import contextlib

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

import mlx_xent

from .compare import assert_near, to_numpy

VOCAB, SIZE, CHUNKS = 96, 16, 3
TOKENS = mx.random.randint(0, VOCAB, (3, 9), key=mx.random.key(0))
INPUTS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:]
MASK = mx.arange(8) >= mx.array([[2], [0], [5]])
CHUNK = INPUTS.size // CHUNKS * VOCAB * 4
mx.eval(INPUTS, TARGETS, MASK)  # for other threads


class Model(nn.Module):
    """Its body has no matmul, so that every one in a graph is its head's."""

    def __init__(self, seed=0, vocab=VOCAB, size=SIZE, dtype=mx.float32):
        super().__init__()
        mx.random.seed(seed)
        self.embed, self.norm = nn.Embedding(vocab, size), nn.RMSNorm(size)
        self.head = nn.Linear(size, vocab, bias=False).freeze()
        self.set_dtype(dtype)
        mx.eval(self.parameters())

    def hidden(self, tokens):
        return 4 * self.norm(self.embed(tokens))

    def __call__(self, tokens):
        return self.head(self.hidden(tokens))


@contextlib.contextmanager
def enabled(max_logit_bytes=CHUNK):
    mlx_xent.enable(max_logit_bytes=max_logit_bytes)
    try:
        yield
    finally:
        mlx_xent.disable()


def both(run, max_logit_bytes=CHUNK):
    """What `run` gives under `enable()` and on stock MLX, which leave the same random state."""
    mx.random.seed(1)
    want, after = run(), mx.random.uniform()
    mx.random.seed(1)
    with enabled(max_logit_bytes):
        got = run()
    assert mx.random.uniform() == after
    return got, want


def assert_same(got, want, tolerance=1e-5):
    got, want = tree_flatten(got), tree_flatten(want)
    assert [(k, x.shape, x.dtype) for k, x in got] == [(k, x.shape, x.dtype) for k, x in want]
    for (_, x), (_, y) in zip(got, want, strict=True):
        assert_near(x, to_numpy(y), tolerance)


def loss_and_gradients(model):
    """Takes one training step's loss and gradients, with MLX's own cross-entropy."""

    def loss():
        return nn.losses.cross_entropy(model(INPUTS), TARGETS).mean()

    return nn.value_and_grad(model, loss)()
