"""Tests that a threshold which is one of the logits gives stock MLX's result, whatever its source.

Two computations of a head differ in their last bits, since a matmul rounds by its shape. So a
threshold and the logits that it is compared with have to come from one computation. The last
tests check that this stores no more logits than it must.
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_xent
from mlx_xent import Logits
from mlx_xent.heads.weight import Weight

from ..support.enabled import assert_same, both, enabled
from ..support.graphs import matmuls

pytestmark = [
    pytest.mark.usefixtures("tuned"),
    pytest.mark.filterwarnings("ignore:mlx_xent is storing"),
]

ROWS, SIZE, CLASSES, K = 384, 64, 200, 5
CHUNK = ROWS // 3 * CLASSES * 4


@pytest.fixture(autouse=True)
def matmuls_round_by_shape(monkeypatch):
    """The BLAS of MLX's Linux wheel is so plain that it rounds every shape alike."""
    times = Weight.matmul
    off_by_an_ulp = lambda self, x, transpose: times(self, x, transpose) * (1 - len(x) * 2**-29)  # noqa: E731
    monkeypatch.setattr(Weight, "matmul", off_by_an_ulp)


def make_head():
    mx.random.seed(0)
    embedding, head = nn.Embedding(CLASSES, SIZE), nn.Linear(SIZE, CLASSES, bias=False)
    embedding(mx.arange(2))  # which tells the hooks how wide a head is
    return head, 4 * mx.random.normal((ROWS, SIZE))


def evaluated(x):
    mx.eval(x)
    return x


def top_k_of_global_size(z):
    return mx.topk(z, K).min(-1, keepdims=True)


def stored_sort(z):
    return mx.sort(mx.roll(z, 1, -1))


def unseen_sort(z, roll=mx.roll):
    """The hooks cannot reach a default argument, so they do not see what stores the logits."""
    return mx.sort(roll(z, 1, -1))


# Each is the K-th largest logit of its row, shaped (ROWS, 1).
THRESHOLDS = {
    "sort": lambda z: mx.sort(z)[:, -K:][:, :1],
    "a stored sort": lambda z: stored_sort(z)[:, -K:][:, :1],
    "an unseen sort": lambda z: unseen_sort(z)[:, -K:][:, :1],
    "partition": lambda z: mx.partition(z, CLASSES - K)[:, -K:][:, :1],
    "an evaluated sort": lambda z: evaluated(mx.sort(z)[:, -K:][:, :1]),
    "a stored sort of a copy": lambda z: stored_sort(z * 1)[:, -K:][:, :1],
    "argsort and a gather": lambda z: mx.take_along_axis(z, mx.argsort(z)[:, -K:][:, :1], -1),
    "topk": top_k_of_global_size,
    "a sorted topk": lambda z: mx.sort(mx.topk(z, K))[:, :1],
    "an evaluated topk": lambda z: evaluated(top_k_of_global_size(z)),
    "topk through NumPy": lambda z: mx.array(np.array(top_k_of_global_size(z))),
    "top_k": lambda z: mlx_xent.top_k(z, K)[0][:, -1:],
    "a compiled topk": lambda z: mx.compile(top_k_of_global_size)(z),
    "a compiled sort": lambda z: mx.compile(lambda z: mx.sort(z)[:, -K:][:, :1])(z),
    "a checkpointed topk": lambda z: mx.checkpoint(top_k_of_global_size)(z),
}


def after_a_sort(z, threshold):
    unrelated = stored_sort(z)
    return (z >= threshold).sum(-1) + 0 * unrelated.argmax(-1)


def sampled_loss(z, threshold):
    kept = mx.where(z < threshold, -mx.inf, z)
    loss = nn.losses.cross_entropy(kept, mx.random.categorical(kept / 100))
    return K * mx.isfinite(loss)


# Each is K in every row.
USES = {
    "a count": lambda z, t: (z >= t).sum(-1),
    "a stored count": lambda z, t: (z >= t).astype(mx.int32).sum(-1),
    "a difference": lambda z, t: (z - t >= 0).sum(-1),
    "a sign": lambda z, t: mx.maximum(mx.sign(z - t), 0).sum(-1) + 1,
    "equality": lambda z, t: K * (z == t).any(-1),
    "an unknown op": lambda z, t: (mx.roll(z, 1, -1) >= t).sum(-1),
    "two small arrays": lambda z, t: (mx.topk(z, 2 * K) >= t).sum(-1),
    "after a sort": after_a_sort,
    "a sampled loss": sampled_loss,
}


def test_chunked_and_stored_logits_differ_if_matmuls_round_by_shape():
    head, hidden = make_head()
    by_chunks = Logits(hidden, head, max_logit_bytes=CHUNK).max(-1)
    assert (by_chunks != head(hidden).max(-1)).mean() > 0.2


@pytest.mark.parametrize("scale", [None, 0.7])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_a_top_k_mask_keeps_k_classes(threshold, use, scale):
    with enabled(CHUNK):
        head, hidden = make_head()
        z = head(hidden) / scale if scale else head(hidden)
        assert z.head is head
        assert USES[use](z, THRESHOLDS[threshold](z)).tolist() == [K] * ROWS


@pytest.mark.parametrize("sort", [lambda z: mx.sort(z), stored_sort, unseen_sort])
@pytest.mark.parametrize("order", ["gather first", "sort first"])
@pytest.mark.parametrize("transform", [lambda z: z, nn.log_softmax])
def test_top_k_accuracy_counts_the_kth_class(transform, order, sort):
    head, hidden = make_head()
    targets = mx.argsort(head(hidden))[:, -K:][:, :1]
    with enabled(CHUNK):
        head, hidden = make_head()
        z = transform(head(hidden))
        steps = [lambda: mx.take_along_axis(z, targets, -1), lambda: sort(z)[:, -K:][:, :1]]
        first, second = (step() for step in (steps if order == "gather first" else steps[::-1]))
        assert (first == second).all()


def test_the_likeliest_class_has_rank_0():
    with enabled(CHUNK):
        head, hidden = make_head()
        z = head(hidden)
        best = z[mx.arange(ROWS), z.argmax(-1)][:, None]
        assert not (z > best).astype(mx.int32).any()


def test_a_fused_log_probability_equals_the_largest_of_its_row():
    with enabled(CHUNK):
        head, hidden = make_head()
        log_p = nn.log_softmax(head(hidden))
        chosen = mx.take_along_axis(log_p, log_p.argmax(-1, keepdims=True), -1)
        assert (chosen == log_p.max(-1, keepdims=True)).all()
        assert not (log_p > chosen).astype(mx.int32).any()


@pytest.mark.parametrize("threshold", ["sort", "a stored sort", "topk", "an evaluated topk"])
def test_a_threshold_from_another_call_of_the_head_keeps_k_classes(threshold):
    with enabled(CHUNK):
        head, hidden = make_head()
        kth = THRESHOLDS[threshold](head(hidden))
        assert (head(hidden) >= kth).sum(-1).tolist() == [K] * ROWS


@pytest.mark.parametrize("threshold", ["sort", "a stored sort", "topk", "a sorted topk"])
@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
def test_a_top_k_loss_has_stock_mlxs_gradient(wrap, threshold):
    def run():
        head, hidden = make_head()
        targets = evaluated(mx.argsort(head(hidden))[:, -K])

        def loss(hidden):
            z = head(hidden)
            kept = mx.where(z < THRESHOLDS[threshold](z), -mx.inf, z)
            return nn.losses.cross_entropy(kept, targets).mean()

        return wrap(mx.value_and_grad(loss))(hidden)

    assert_same(*both(run, CHUNK))


def test_an_evaluated_threshold_keeps_k_classes_with_two_leading_axes():
    with enabled(CHUNK):
        head, hidden = make_head()
        z = head(hidden.reshape(2, -1, SIZE))
        kth = evaluated(mx.sort(z / 0.7)[..., -K:][..., :1])
        z.argmax(-1)
        assert ((z / 0.7 >= kth).sum(-1) == K).all()


@pytest.mark.parametrize("use", ["a count", "a difference", "a sign", "equality"])
@pytest.mark.parametrize("threshold", ["sort", "an evaluated sort", "topk", "an evaluated topk"])
@pytest.mark.parametrize("rows", [slice(1, None), slice(100, 107)], ids=str)
def test_a_threshold_keeps_k_classes_in_some_of_its_rows(rows, threshold, use):
    with enabled(CHUNK):
        head, hidden = make_head()
        z = head(hidden)[:-1] / 0.7
        kth = THRESHOLDS[threshold](z)
        assert (USES[use](z[rows], kth[rows]) == K).all()


def test_a_threshold_of_two_heads_whose_chunks_differ_keeps_k_classes():
    head, hidden = make_head()
    narrow, wide = (
        Logits(hidden, x, max_logit_bytes=CHUNK) for x in (head, nn.Linear(SIZE, 300, bias=False))
    )
    with enabled(CHUNK):
        narrow.argmax(-1)
        z = narrow + wide[:, :CLASSES]
        assert ((z >= THRESHOLDS["a sorted topk"](z)).sum(-1) == K).all()


@pytest.mark.parametrize("threshold", ["sort", "a stored sort", "topk"])
def test_a_threshold_that_the_model_returns_beside_its_logits_keeps_k_classes(threshold):
    head, hidden = make_head()
    model = nn.Sequential(head, lambda z: (z, THRESHOLDS[threshold](z)))
    z, kth = mlx_xent.lm.logits(model, hidden)
    z.argmax(-1)
    assert ((z >= kth).sum(-1) == K).all()


@pytest.mark.parametrize("scaled", [lambda z, t: mx.softmax(z / t, -1), lambda z, t: z.exp() / t])
def test_a_temperature_for_each_row_is_no_threshold(scaled):
    with enabled(CHUNK):
        head, hidden = make_head()
        p = scaled(head(hidden), mx.linspace(0.5, 2, ROWS)[:, None])
        assert mx.where(p > 0, p * mx.log(p), 0).head is head


@pytest.mark.parametrize("beside", ["a divergence", "a masked loss", "other sequences"])
def test_a_threshold_that_is_evaluated_beside_other_reads_keeps_k_classes(beside):
    with enabled(CHUNK):
        head, hidden = make_head()
        z, is_counted = head(hidden), mx.arange(ROWS) % 5 > 0
        kth = mx.where(is_counted[:, None], top_k_of_global_size(z), mx.inf)
        if beside == "a divergence":  # Its chunks are smaller.
            other = mlx_xent.kl_div(z, Logits(hidden, head, max_logit_bytes=CHUNK // 2))
        elif beside == "a masked loss":
            other = (nn.losses.cross_entropy(z, mx.zeros(ROWS, mx.int32)) * is_counted).sum()
        else:
            few = head(hidden[:200])
            other = [top_k_of_global_size(few), few.argmax(-1), z.argmax(-1)]
        mx.eval(other, kth)
        assert ((z >= kth).sum(-1) == K * is_counted).all()


def test_a_cast_of_stored_logits_does_not_pretend_to_know_their_scale():
    head, hidden = make_head()
    z = Logits(hidden, head, scale=0.25)
    sample = mx.random.categorical(z)
    with pytest.raises(ValueError, match="forgets its scale"):
        z.astype(mx.float16).replace(scale=1.0)
    assert sample.shape == (ROWS,)


def test_a_threshold_in_the_same_pass_stores_nothing():
    with enabled(CHUNK):
        head, hidden = make_head()
        z = head(hidden) / mx.linspace(0.5, 2, ROWS)[:, None]
        kept = mx.where(z < top_k_of_global_size(z), -mx.inf, z)
        assert kept.head is head
        loss = nn.losses.cross_entropy(kept, mx.zeros(ROWS, mx.int32))
    assert matmuls(loss) == 3


def test_later_reads_use_logits_that_are_stored_anyway():
    with enabled(CHUNK):
        head, hidden = make_head()
        z = head(hidden)
        largest = stored_sort(z.astype(mx.float32) / 2)[:, -1]
        loss = nn.losses.cross_entropy(z[1:], mx.zeros(ROWS - 1, mx.int32))
        assert z.head is head  # which it knows until it is evaluated
    assert matmuls(largest, loss) == 1


def test_under_the_hooks_an_unknown_op_that_is_dropped_before_any_read_stores_nothing():
    with enabled(CHUNK):
        head, hidden = make_head()
        z = head(hidden)
        stored_sort(z)
        assert matmuls(nn.losses.cross_entropy(z, mx.zeros(ROWS, mx.int32))) == 3


def test_an_unknown_op_whose_result_is_dropped_stores_nothing():
    head, hidden = make_head()
    z = Logits(hidden, head.eval(), max_logit_bytes=CHUNK)  # It takes one matmul for each chunk.
    stored_sort(z)
    assert matmuls(mlx_xent.cross_entropy(z, mx.zeros(ROWS, mx.int32))) == 3
