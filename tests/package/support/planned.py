"""A tiny training set-up whose chunks have one row, so that a matmul is one row's work."""

import functools

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .enabled import VOCAB, Model, both
from .graphs import matmuls

SHAPE = (2, 8)
ROWS = 16
ONE_ROW = VOCAB * 2  # in half precision, and a chunk never has less than a row


def make_model(trained=False, seed=0, dtype=mx.float32):
    model = Model(seed, dtype=dtype)
    if trained:
        model.head.unfreeze()
    return model


def make_batch(count, seed=0, shape=SHAPE):
    """Return inputs, targets, and a mask with `count` rows that count."""
    generator = np.random.default_rng(seed)
    inputs, targets = generator.integers(0, VOCAB, (2, *shape))
    mask = generator.permutation(inputs.size).reshape(shape) < count
    return mx.array(inputs), mx.array(targets), mx.array(mask)


def token_losses(model, inputs, targets):
    return nn.losses.cross_entropy(model(inputs), targets)


def masked_loss(model, inputs, targets, mask):
    return (token_losses(model, inputs, targets) * mask).sum() / mx.maximum(mask.sum(), 1)


def with_work(result):
    """Return a lazy result, and how many matmuls it took to evaluate."""
    work = matmuls(result)
    mx.eval(result)
    return result, work


def make_step(model, loss, compiled=False):
    """Return a function from a batch to the value of `loss(model, *batch)` and its gradients."""
    step = nn.value_and_grad(model, functools.partial(loss, model))
    state = [model.state, mx.random.state]
    return mx.compile(step, inputs=state, outputs=state) if compiled else step


def on_both(run, max_logit_bytes=ONE_ROW):
    """`run` returns a list of `with_work`. Return our results, stock's, our work and stock's."""
    got, want = both(run, max_logit_bytes)
    (results, work), (stock_results, stock_work) = zip(*got, strict=True), zip(*want, strict=True)
    return list(results), list(stock_results), list(work), list(stock_work)
