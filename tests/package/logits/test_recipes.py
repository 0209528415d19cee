"""Tests which expressions of a `Logits` store nothing, and which reach the fused kernels.

test_expressions.py tests that their values are right.
"""

import gc

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import Logits, backends, cross_entropy, kl_div, map_logits, nll_loss, token_stats

from ..support.graphs import matmuls
from ..support.memory import extra_bytes, settled_memory

ROWS, SIZE, CLASSES, CHUNKS = (4, 256), 4, 4096, 64
STORED = 4 * 256 * CLASSES * 4
BY_CLASS, BY_SEQUENCE = mx.linspace(1, 2, CLASSES), mx.arange(1.0, 5).reshape(4, 1, 1)


def loss(z):
    return cross_entropy(z, mx.ones(z.shape[:-1], mx.int32))


def in_place(z):
    z /= 2
    z += BY_CLASS
    z[..., 7] = -1e4
    return loss(z)


FREE = {
    "casts": lambda z: loss(z.astype(mx.bfloat16).astype(mx.float32)),
    "numbers": lambda z: loss(1 - (2 * z + 3) ** 2 / -4),
    "by class": lambda z: loss(BY_CLASS * z - BY_CLASS),
    "by sequence": lambda z: loss(z / BY_SEQUENCE),
    "by sequence and class": lambda z: loss(z + BY_SEQUENCE * BY_CLASS),
    "by row": lambda z: loss(z - z.max(-1, keepdims=True)),
    "a scalar array": lambda z: loss(z / mx.array(0.7)),
    "with itself": lambda z: loss(z * z),
    "in place": in_place,
    "indexed": lambda z: loss(z[mx.array([3, 0, 0, 1]), :-1][None]),
    "reshaped": lambda z: loss(z.reshape(2, -1, 8, CLASSES).flatten(0, 2)),
    "iterated": lambda z: sum(map(loss, z)),
    "a cut vocabulary": lambda z: kl_div(z[..., :-96], z[..., 96:] / 2),
    "a few classes": lambda z: mx.softmax(z[..., 5:9], -1)[..., 0],
    "a column": lambda z: mx.tanh(z[..., 7]),
    "a column by an array": lambda z: mx.tanh(z[..., mx.array(7)]),
    "two classes of the last position": lambda z: z[:, -1, [3, 5]],
    "codebooks": lambda z: loss(z.reshape(*ROWS, 4, -1)),
    "by codebook": lambda z: loss(
        z.reshape(*ROWS, 4, -1) * BY_CLASS.reshape(4, -1) / BY_CLASS[:4, None]
    ),
    "flat codebooks": lambda z: loss(z.reshape(-1, CLASSES // 4)),
    "split": lambda z: sum(map(loss, z.split(4, axis=-1))),
    "max": lambda z: z.max(-1),
    "sum": lambda z: z.sum(axis=np.int64(2)),
    "mean": lambda z: z.mean(-1, keepdims=True),
    "logsumexp": lambda z: z.logsumexp(-1),
    "argmax": lambda z: z.argmax(-1) + z[..., 0],
    "sum of all": lambda z: z.sum(),
    "mean of all": lambda z: z.mean(),
    "nll_loss": lambda z: nll_loss(z - z.logsumexp(-1, keepdims=True), mx.ones(ROWS, mx.int32)),
    "a row function's column": lambda z: map_logits(lambda x: x[:, 7], z),
    "a row function's topk": lambda z: map_logits(lambda x: mx.topk(x, 2), z),
    "the last position": lambda z: mx.sort(z[:, -1] / 2),
}


def peak(expression, ballasts=4):  # Each read has a ballast.
    """Returns the peak memory of the value and the gradient, as a share of the stored logits."""
    head = nn.Linear(SIZE, CLASSES, bias=False).freeze()
    step = mx.value_and_grad(
        lambda h: expression(Logits(h, head, max_logit_bytes=STORED // CHUNKS)).sum()
    )
    hidden = mx.random.normal((*ROWS, SIZE))
    return extra_bytes(step, hidden, ballasts=ballasts, needs_warm_up=False) / STORED


@pytest.mark.parametrize("name", FREE)
def test_an_expression_of_known_ops_stores_no_logits(tuned, name):
    assert peak(FREE[name]) < 0.25


def test_an_unknown_op_stores_the_logits(tuned):
    assert peak(lambda z: mx.cummax(z, -1)[..., 0], ballasts=0) > 1


def test_the_last_position_projects_one_row_per_sequence(tuned):
    def last(hidden):
        return mx.sort((Logits(hidden, head, softcap=3) * BY_SEQUENCE)[:, -1])

    head, hidden = nn.Linear(SIZE, CLASSES), mx.random.normal((*ROWS, SIZE))
    assert extra_bytes(last, hidden, ballasts=0) < STORED / 16


FUSED = {
    "a cast": (lambda z: z.astype(mx.float32), 1, None),
    "a scale": (lambda z: 3 * z / 0.5, 6, None),
    "a cap": (lambda z: z.replace(softcap=30), 1, 30),
    "all, of some rows": (lambda z: (z.replace(softcap=30).astype(mx.float32) / 2)[:, 1:], 0.5, 15),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(("function", "count"), [("loss", 2), ("logprob", 2), ("kl", 3)])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_casts_scales_and_caps_are_left_to_the_fused_kernels(
    tuned, monkeypatch, dtype, function, count, name
):
    """The kernel gets the head's own output, once, with the scale and the cap as arguments."""
    head, teacher = nn.Linear(SIZE, 96, bias=False).freeze(), mx.ones((96, SIZE), dtype)
    head.set_dtype(dtype)
    kernel = "divergence_and_gradient" if function == "kl" else "statistics_and_gradient"
    backend, calls = type(backends.current()), []
    original = getattr(backend, kernel)

    def spy(self, rows, *rest):
        calls.append(getattr(rows, "student", rows))
        return original(self, rows, *rest)

    def total(hidden):
        z = FUSED[name][0](Logits(hidden, head))
        if function == "kl":
            return kl_div(z, FUSED[name][0](Logits(mx.stop_gradient(hidden), teacher))).sum()
        targets = mx.ones(z.shape[:-1], mx.int32)
        return (loss(z) if function == "loss" else token_stats(z, targets).logprob).sum()

    monkeypatch.setattr(backend, kernel, spy)
    assert matmuls(mx.value_and_grad(total)(mx.ones((2, 2, 3, SIZE), dtype))) == count
    (rows,), (scale, softcap) = calls, FUSED[name][1:]
    assert (rows.logits.dtype, rows.scale, rows.softcap) == (dtype, scale, softcap)


RESULTS = {
    "a loss": loss,
    "a reduction": lambda z: z.logsumexp(-1),
    "a column": lambda z: z[..., 7],
    "a few classes": lambda z: z[..., :2],
    "the last position": lambda z: z[:, -1] / 2,
    "all of it": lambda z: z,
    "statistics": lambda z: token_stats(z),
    "a row function's": lambda z: map_logits(lambda x: x[:, :2], z),
}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("differentiated", [False, True])
def test_an_evaluated_result_keeps_nothing_alive(tuned, name, differentiated):
    def total(hidden):
        result = RESULTS[name](Logits(hidden, nn.Linear(1024, 64), max_logit_bytes=1 << 15))
        return (result[1] if isinstance(result, tuple) else result).sum(), result

    before = settled_memory()
    gc.disable()
    try:
        hidden = mx.random.normal((2, 256, 1024))
        kept = mx.value_and_grad(total)(hidden) if differentiated else [total(hidden)]
        mx.eval(kept), mx.synchronize()
        kept = kept[0]
        del hidden
        own = 2 * 256 * 64 * 4 if name == "all of it" else 0
        assert mx.get_active_memory() - before - own < 1024 * 64 * 4 / 4
    finally:
        gc.enable()
