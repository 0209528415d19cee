"""Tests losses as people write them, under `enable()`.

They have to give stock MLX's results, take few matmuls, store no logits and use the fused kernels.
"""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import backends
from mlx_xent.compat.pacing import ballast_bytes

from ..support.enabled import (
    CHUNK,
    CHUNKS,
    INPUTS,
    MASK,
    TARGETS,
    VOCAB,
    Model,
    assert_same,
    both,
    enabled,
)
from ..support.graphs import matmuls, primitives
from ..support.memory import extra_bytes

pytestmark = [pytest.mark.filterwarnings("error:mlx_xent"), pytest.mark.usefixtures("tuned")]


def gather(z, t):
    return mx.take_along_axis(z, t[..., None], axis=-1).squeeze(-1)


@mx.compile
def by_hand(z, t, mask):
    z = mx.where(mask[..., None], z, 0).astype(mx.float32)
    z = z - mx.stop_gradient(z.max(axis=-1, keepdims=True))
    chosen = mx.take_along_axis(z, t[..., None], axis=-1)[..., 0]
    return mx.where(mask, mx.log(mx.exp(z).sum(axis=-1)) - chosen, 0)


def weighted_by_confidence(z, t, _):
    logp = gather(nn.log_softmax(z, axis=-1), t)
    return -mx.stop_gradient(mx.exp(logp)) * logp


def flattened(z, t, _):
    logp = nn.log_softmax(z).reshape(-1, z.shape[-1])
    return -logp[mx.arange(t.size), t.flatten()]


def in_place(z, t, _):
    loss = mx.logsumexp(z, -1)
    loss -= gather(z, t)
    return loss


def with_z_loss(z, t, _):
    lse = mx.logsumexp(z := z.astype(mx.float32), axis=-1)
    return lse - gather(z, t) + 0.01 * lse**2


def top_k_filtered(z, *_):
    least = mx.topk(z, 5).min(-1, keepdims=True)
    return mx.logsumexp(mx.where(z >= least, z, -mx.inf), -1)


# Each loss takes (logits, targets, mask). These have to use the fused kernels, and to pass the
# tests of TWO_MATMULS too.
FUSED = {
    "nn.losses": lambda z, t, m: nn.losses.cross_entropy(z, t) * m,
    "a cast": lambda z, t, m: nn.losses.cross_entropy(z.astype(mx.float32), t, reduction="mean"),
    "options": lambda z, t, m: nn.losses.cross_entropy(z / 2, t, 0.5 + m, -1, 0.1, "sum"),
    "keywords": lambda z, t, m: nn.losses.cross_entropy(logits=z, targets=t),
    "mx.fast": lambda z, t, m: mx.fast.cross_entropy(z, t),
    "log_softmax": lambda z, t, m: gather(nn.log_softmax(z.astype(mx.float32)), t),
    "LogSoftmax": lambda z, t, m: nn.losses.nll_loss(nn.LogSoftmax()(z), t),
    "normalized": lambda z, t, m: gather(z - mx.logsumexp(z, -1, keepdims=True), t),
    "by hand": by_hand,
    "by confidence": weighted_by_confidence,
    "flattened": flattened,
    "in place": in_place,
}
# These have to take two matmuls with a frozen head, to be accurate in half precision, and to pass
# all that EVERY does.
TWO_MATMULS = {
    "z-loss": with_z_loss,
    "entropy": lambda z, t, m: -(mx.softmax(z, axis=-1) * nn.log_softmax(z)).sum(-1),
    "log of softmax": lambda z, t, m: mx.log(gather(nn.softmax(z), t)) - z[..., 0],
    "probabilities": lambda z, t, m: nn.losses.cross_entropy(z, mx.full(z.shape, 1 / z.shape[-1])),
    "loss and z-loss": lambda z, t, m: (
        nn.losses.cross_entropy(z, t) + mx.logsumexp(z, -1) ** 2 / 99
    ),
    "sliced twice": lambda z, t, m: mx.logsumexp(z[:, ::-1], -1) - gather(z[:, ::-1], t),
    "reshaped back": lambda z, t, m: (
        z.max(-1) - gather(z.flatten(0, 1), t.flatten()).reshape(t.shape)
    ),
    "per sequence": lambda z, t, m: (mx.softmax(z, -1) * z).sum(axis=(1, 2)),
    "odd spellings": lambda z, t, m: mx.fast.cross_entropy(
        mx.nan_to_num(mx.contiguous(mx.asarray(z)), posinf=9.0), t, stream=None
    ),
    "a margin": lambda z, t, m: mx.clip(z, a_min=-1, a_max=None).mean(-1) - gather(z, t),
}
# These have to give stock MLX's result, and to store no logits.
EVERY = FUSED | TWO_MATMULS | {"top-k": top_k_filtered}


def step(model, loss, inputs=INPUTS, targets=TARGETS, mask=MASK):
    def total(inputs):
        values = loss(model(inputs), targets, mask)
        return values.astype(mx.float32).mean(), values

    return nn.value_and_grad(model, total)(inputs)


def skip_compiled(name, request):
    if name in ("by hand", "LogSoftmax", "log of softmax"):
        request.getfixturevalue("hooked_compiled_calls")


@pytest.mark.parametrize("name", EVERY)
def test_a_loss_under_enable_gives_stock_mlxs_result(name, request):
    skip_compiled(name, request)
    assert_same(*both(lambda: step(Model(), EVERY[name])))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("name", FUSED | TWO_MATMULS)
def test_a_half_precision_loss_has_stocks_dtype_and_is_as_accurate(name, dtype, request):
    skip_compiled(name, request)
    model, exact = Model(dtype=dtype), Model(dtype=dtype)
    exact.set_dtype(mx.float32)
    got, stock = both(lambda: step(model, EVERY[name]), CHUNK // 2)
    assert (got[0][1].dtype, got[0][1].shape) == (stock[0][1].dtype, stock[0][1].shape)
    want = step(exact, EVERY[name])

    def errors(result):
        pairs = (result[0][1], want[0][1]), (x[1]["embed"]["weight"] for x in (result, want))
        return [mx.linalg.norm(x - y).item() / mx.linalg.norm(y).item() for x, y in pairs]

    for ours, theirs in zip(errors(got), errors(stock), strict=True):
        assert ours <= max(1.5 * theirs, mx.finfo(dtype).eps)


@pytest.mark.parametrize("name", FUSED | TWO_MATMULS)
def test_a_frozen_head_takes_two_matmuls_and_one_without_a_gradient(name, request):
    skip_compiled(name, request)
    model = Model().eval()  # as mlx_lm.load leaves it
    with enabled():
        assert matmuls(step(model, EVERY[name])) == 2 * CHUNKS
        assert matmuls(EVERY[name](model.train()(INPUTS), TARGETS, MASK)) == CHUNKS


def test_a_mask_does_not_cost_float16_a_matmul(hooked_compiled_calls):
    with enabled(CHUNK // 2):
        assert matmuls(step(Model(dtype=mx.float16), by_hand)) == 2 * CHUNKS


def masked(mask, z, fill, t):
    return gather(nn.log_softmax(mx.where(mask, z, fill)), t)


def in_codebooks(z):
    return z.reshape(3, 8, 2, 48)


PAIRS, PAIR_MASK = mx.stack([TARGETS % 48, INPUTS % 48], -1), mx.stack([MASK, MASK[::-1]], -1)
# Each takes (logits, targets, a mask shaped (3, 8, 1)).
ROW_MASKS = {
    "0": lambda z, t, m: masked(m, z, 0, t),
    "0.0": lambda z, t, m: masked(m, z, 0.0, t),
    "of floats": lambda z, t, m: masked(m * -0.5, z, 0, t),
    "of positions": lambda z, t, m: masked(m[0], z, 0, t),
    "then sliced": lambda z, t, m: gather(nn.log_softmax(mx.where(m, z, 0)[:, ::-2]), t[:, ::2]),
    "of no row": lambda z, t, m: masked(mx.zeros_like(m), z, 0, t),
}
OTHER_MASKS = {
    "of codebooks": lambda z, t, m: masked(PAIR_MASK[..., None], in_codebooks(z), 0, PAIRS),
    "with a temperature": lambda z, t, m: masked(m, z / 0.7, 0, t),
    "of classes": lambda z, t, m: masked(mx.arange(VOCAB) % 3 > 0, z, 0, t),
    "of logits": lambda z, t, m: masked(z.max(-1, keepdims=True) > 5, z, 0, t),
    "the other way": lambda z, t, m: masked(m, 0, z, t),
    "with classes left": lambda z, t, m: masked(m, z, mx.arange(VOCAB) / VOCAB, t),
    "on bools": lambda z, t, m: masked(m, z > 0, 0.0, t) * z.max(-1),
    "then split": lambda z, t, m: gather(nn.log_softmax(in_codebooks(mx.where(m, z, 0))), PAIRS),
}


@pytest.mark.parametrize("name", ROW_MASKS | OTHER_MASKS)
def test_masked_logits_give_stock_mlxs_result(name):
    loss = (ROW_MASKS | OTHER_MASKS)[name]
    assert_same(*both(lambda: step(Model().unfreeze(), loss, mask=MASK[..., None])))


@pytest.mark.parametrize("name", ROW_MASKS)
def test_a_mask_of_whole_rows_costs_no_op_for_each_chunk(name):
    def selects(chunk):
        with enabled(chunk):
            loss = ROW_MASKS[name](Model()(INPUTS), TARGETS, MASK[..., None])
            return primitives(loss).count("Select")

    assert selects(CHUNK) == selects(CHUNK // 4)


def test_nan_in_a_masked_row_does_not_reach_the_loss_or_gradient():
    class NanInMaskedRows(Model):
        def hidden(self, tokens):
            return super().hidden(tokens) + mx.where(MASK[..., None], 0, mx.nan)

    got, want = both(lambda: step(NanInMaskedRows(), ROW_MASKS["0"], mask=MASK[..., None]))
    assert mx.isfinite(want[0][0]) and matmuls(got) == 2 * CHUNKS
    assert_same(got, want)


@pytest.mark.parametrize("name", FUSED)
def test_each_spelling_of_cross_entropy_reaches_the_fused_kernels(name, monkeypatch, request):
    skip_compiled(name, request)
    backend, shapes = backends.current(), []

    def recording(method):
        def call(self, rows, *args):
            shapes.append(rows.logits.shape)
            return method(self, rows, *args)

        return call

    for method in "gradient", "statistics_and_gradient":
        monkeypatch.setattr(type(backend), method, recording(getattr(type(backend), method)))
    with enabled():
        ops = primitives(step(Model(), FUSED[name]))
    assert shapes and all(n <= INPUTS.size // CHUNKS and v == VOCAB for n, v in shapes)
    assert not {"LogSumExp", "Softmax", "ScatterAxis"} & set(ops)


@pytest.mark.parametrize("name", EVERY)
def test_a_loss_under_enable_stores_no_logits(name, request):
    skip_compiled(name, request)
    if name == "probabilities":
        pytest.skip("its targets are as large")
    length = 4096 if ballast_bytes() else 128  # so that each pass's ballast is small beside them
    model, ids = Model(vocab=8192, size=4), mx.random.randint(0, 8192, (4, length))
    stored = ids.size * 8192 * 4
    with enabled(stored // 64):
        run = lambda ids: step(model, EVERY[name], inputs=ids, targets=ids, mask=ids > 9)  # noqa: E731
        assert extra_bytes(run, ids, needs_warm_up=False) < stored / 3


@pytest.mark.parametrize("head", ["layer", "matmul"])
def test_a_reference_model_takes_one_matmul(head):
    class Tied(Model):
        def __call__(self, tokens):
            return self.hidden(tokens) @ self.head.weight.T

    policy, reference = ({"layer": Model, "matmul": Tied}[head](seed) for seed in (0, 1))

    def loss(z, t, _):
        anchor = mx.stop_gradient(nn.losses.cross_entropy(reference(INPUTS), t).sum(-1))
        return nn.log_sigmoid(anchor - nn.losses.cross_entropy(z, t).sum(-1))

    got, want = both(lambda: step(policy, loss))
    assert (matmuls(got), matmuls(want)) == (3 * CHUNKS, 3)
    assert_same(got, want)


@pytest.mark.parametrize("as_targets", [False, True])
def test_distillation_takes_stocks_matmuls(as_targets):
    student, teacher = Model(0), Model(1)

    def loss(z, *_):
        p = mx.stop_gradient(teacher(INPUTS))
        if as_targets:
            return nn.losses.cross_entropy(z, mx.softmax(p, -1))
        p, q = (x - mx.logsumexp(x, axis=-1, keepdims=True) for x in (p, z))
        return nn.losses.kl_div_loss(q, p, axis=-1)

    got, want = both(lambda: step(student, loss))
    assert (matmuls(got), matmuls(want)) == (3 * CHUNKS, 3)
    assert_same(got, want)


@pytest.mark.parametrize(
    "metric",
    [
        lambda z: mx.argmax(z, axis=-1) == TARGETS,
        lambda z: z.sum(),
        lambda z: z.astype(mx.float32).mean(-1),
        lambda z: nn.losses.cross_entropy(mx.stop_gradient(z), INPUTS),
        lambda z: (z > 1).sum(),
    ],
)
def test_a_metric_beside_the_loss_takes_no_more_matmuls(metric):
    model = Model()

    def loss():
        z = model(INPUTS)
        return nn.losses.cross_entropy(z, TARGETS).mean(), metric(z)

    got, want = both(lambda: nn.value_and_grad(model, loss)())
    assert matmuls(got) == 2 * CHUNKS
    assert_same(got, want)


@pytest.mark.parametrize("name", ["nn.losses", "a cast"])
def test_a_trained_head_takes_stocks_matmuls(name):
    got, want = both(lambda: step(Model().unfreeze(), FUSED[name]))
    assert (matmuls(got), matmuls(want)) == (3 * CHUNKS, 3)
    assert_same(got, want)


@pytest.mark.parametrize("name", ["nn.losses", "mx.fast", "log_softmax"])
def test_a_negative_target_wraps_around_under_enable(name):
    """Stock MLX wraps it on the CPU, while its CUDA kernel takes a logit of another row."""
    want = step(Model(), FUSED[name], targets=mx.where(MASK, TARGETS, VOCAB - 7), mask=1)
    targets = mx.where(MASK, TARGETS, -7).astype(mx.int8)
    with enabled():
        assert_same(step(Model(), FUSED[name], targets=targets, mask=1), want)


def test_a_masked_target_outside_the_classes_does_no_harm():
    """Stock MLX takes some other number for that target's logit."""
    want = step(Model(), FUSED["nn.losses"])
    with enabled():
        got = step(Model(), FUSED["nn.losses"], targets=mx.where(MASK, TARGETS, -100))
    assert_same(got, want)


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda z, t, m: gather(z, t) - mx.logsumexp(2 * z, -1),
        lambda z, t, m: gather(z, t) - mx.logsumexp(mx.stop_gradient(z), -1),
        lambda z, t, m: gather(z, t) - mx.stop_gradient(mx.logsumexp(z, -1)),
        lambda z, t, m: gather(y := z - z.max(-1, keepdims=True), t) - mx.logsumexp(2 * y, -1),
        lambda z, t, m: gather(z - z.max(-1, keepdims=True), t) - mx.logsumexp(z, -1),
        lambda z, t, m: gather(nn.log_softmax(z)[..., :48], t % 48),
        lambda z, t, m: gather(nn.log_softmax(z).reshape(3, 8, 2, 48), mx.stack([t % 48] * 2, -1)),
        lambda z, t, m: gather(nn.log_softmax(z.reshape(3, 8, 2, 48)).reshape(z.shape), t),
    ],
)
def test_what_only_looks_like_a_log_probability_is_not_taken_for_one(lookalike):
    assert_same(*both(lambda: step(Model(), lookalike)))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, t, m: nn.log_softmax(z)[1, mx.arange(8), t[1]],
        lambda z, t, m: nn.log_softmax(z)[mx.arange(3), -1, t[:, -1]],
        lambda z, t, m: nn.losses.cross_entropy(mx.take(z, mx.array([1, 1]), axis=1), t[:, :2]),
        lambda z, t, m: nn.losses.cross_entropy(z, t, label_smoothing=False),
        lambda z, t, m: gather(nn.log_softmax(mx.stop_gradient(z) > 0), t) * z.max(-1),
    ],
)
def test_a_loss_with_unusual_indices_or_arguments_gives_stock_mlxs_result(loss):
    assert_same(*both(lambda: step(Model(), loss)))


def test_a_sum_that_overflows_on_stock_mlx_overflows_under_enable():
    def loss():
        z = 40 * Model()(INPUTS)
        return mx.log(mx.exp(z).sum(-1)) - gather(z, TARGETS)

    got, want = both(loss)
    assert mx.isinf(want).any() and mx.array_equal(mx.isinf(got), mx.isinf(want))
