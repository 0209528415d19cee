"""Running somebody's loss on stock MLX and under `enable()`."""

import contextlib
import importlib.util
import types
import warnings
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.lora import LoRAEmbedding, LoRALinear

import mlx_xent
from benchmarks.support import tiny_models
from benchmarks.support.tiny_models import VOCAB
from tests.package.support.graphs import matmuls
from tests.package.support.memory import settled_memory

BATCH, LENGTH, PROMPT = 2, 97, 9
ROWS = BATCH * (LENGTH - 1)
PADDING = 5
UNPADDED_ROWS = ROWS - PADDING
ANSWER_ROWS = UNPADDED_ROWS - BATCH * (PROMPT - 1)
CHUNK_ROWS = 8


def tokens(seed=0, batch=BATCH):
    return mx.random.randint(200, VOCAB, (batch, LENGTH), key=mx.random.key(seed))


def lengths():
    """The last sequence is padded."""
    return mx.array([LENGTH] * (BATCH - 1) + [LENGTH - PADDING])


def answers():
    """Which tokens are neither prompt nor padding."""
    return (mx.arange(LENGTH) >= PROMPT) & (mx.arange(LENGTH) < lengths()[:, None])


def partly_greedy(ids, logits_of):
    """A random model's accuracy would be 0, whatever its argmax."""
    for position in 20, 40:
        ids[:, position] = logits_of(ids[:, :position])[:, -1].argmax(-1)
    mx.eval(ids)
    return ids


def adapted(model, head=False, lora=LoRALinear):
    """The model with LoRA on its last layer and perhaps its head, as a trainer leaves it."""
    text = getattr(model.freeze(), "language_model", model)
    mlp = text.model.layers[-1].mlp
    mlp.down_proj = lora.from_base(mlp.down_proj, r=2)
    if head and "lm_head" in text:
        text.lm_head = lora.from_base(text.lm_head, r=2)
    elif head:
        text.model.embed_tokens = LoRAEmbedding.from_base(text.model.embed_tokens, r=2)
    # An adapter begins with zeros, which would hide it.
    noisy = tree_map(lambda x: x + 0.02 * mx.random.normal(x.shape), model.trainable_parameters())
    return model.update(noisy).train()


def policy(head=False, **changes):
    return adapted(tiny_models.language_model(**changes), head)


def reference():
    return tiny_models.language_model().freeze().eval()


def inner(outer, name, **variables):
    """A function that `outer` defines, with these values for the variables that it closes over."""
    (code,) = (c for c in outer.__code__.co_consts if getattr(c, "co_name", "") == name)
    cells = tuple(types.CellType(variables[free]) for free in code.co_freevars)
    return types.FunctionType(code, outer.__globals__, closure=cells)


def imported_again(module):
    copy = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(copy)
    return copy


@contextlib.contextmanager
def enabled(chunk_rows=CHUNK_ROWS):
    mlx_xent.enable(max_logit_bytes=chunk_rows * VOCAB * 4)
    try:
        yield
    finally:
        mlx_xent.disable()


class Measured(NamedTuple):
    result: Any
    copies: float  # the peak, in copies of the logits
    warnings: list[str]  # ours


def measure(function, rows=ROWS):
    before = settled_memory()
    mx.reset_peak_memory()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mx.eval(result := function())
    mx.synchronize()
    copies = (mx.get_peak_memory() - before) / (rows * VOCAB * 4)
    messages = (str(warning.message) for warning in caught)
    return Measured(result, copies, [text for text in messages if text.startswith("mlx_xent")])


def check(model, loss, *others, stores=False, differentiate=True, rows=ROWS):
    """`loss()` and its gradients are stock MLX's. Unless it `stores`, its peak holds no logits.

    `others` are the models and large arrays that it reads, which are not part of its peak.
    """
    mx.eval(model, others)

    def run():
        return nn.value_and_grad(model, loss)() if differentiate else (loss(), {})

    want = measure(run, rows)
    with enabled():
        got = measure(run, rows)
    assert_same(got.result, want.result)
    assert want.copies > 0.9
    if stores:
        assert got.copies > 0.9
    else:
        assert_logit_free(got)
    return got.result[0]


def assert_logit_free(measured):
    assert measured.copies < 0.5
    assert not measured.warnings


def assert_same(got, want):
    """Values one by one, and gradients in the norm of their tree."""
    (got, got_grads), (want, want_grads) = (map(_leaves, pair) for pair in (got, want))
    assert got.keys() == want.keys() and got_grads.keys() == want_grads.keys()
    for name, value in want.items():
        assert got[name].dtype == value.dtype and np.isfinite(value).all(), name
        np.testing.assert_allclose(got[name], value, rtol=1e-4, atol=1e-4, err_msg=name)
    if want_grads:
        a, b = (np.concatenate([g[k].ravel() for k in want_grads]) for g in (got_grads, want_grads))
        assert np.linalg.norm(a - b) < 2e-4 * np.linalg.norm(b)


def _leaves(tree):
    return {name: np.array(x) for name, x in tree_flatten([tree])}


def check_head_work(model, loss, n_matmuls, rows=ANSWER_ROWS, arguments=()):
    """Stock MLX takes `n_matmuls` for its heads. Ours takes as many, of just `rows` rows each."""
    mx.eval(model, arguments)

    def count():
        return matmuls(nn.value_and_grad(model, loss)(*arguments))

    elsewhere = count() - n_matmuls
    with enabled(chunk_rows=1):
        assert count() - elsewhere == n_matmuls * rows
