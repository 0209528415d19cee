"""Tests that the gradients of a head and of an operand take the same side of a kink.

Each loss compares the logits with themselves, so all of its gradients cancel. Its value is only
rounding error, which depends on the shape of the matmul.
"""

from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_xent import Logits, map_logits, token_stats, top_k
from mlx_xent.heads.weight import Weight
from mlx_xent.logits import recipe

from ..support.enabled import enabled
from ..support.graphs import matmuls

pytestmark = pytest.mark.usefixtures("tuned")

ROWS, SIZE, CLASSES, CHUNK_ROWS = 48, 32, 40, 16
TARGETS = mx.arange(ROWS) % CLASSES
# The gradients that cancel reach about 50, where bfloat16 has steps of 0.25.
TOLERANCE = {mx.float32: 1e-4, mx.bfloat16: 0.5}


@pytest.fixture(autouse=True)
def matmuls_round_by_shape(monkeypatch):
    """The BLAS of MLX's Linux wheel is so plain that it rounds every shape alike."""
    matmul = Weight.matmul

    def off_by_a_few_ulps(self, x, transpose):
        y = matmul(self, x, transpose)
        if not transpose:
            return y
        ulps = mx.random.randint(-2, 3, y.shape[1:], key=mx.random.key(len(x)))
        return y * (1 + ulps * mx.finfo(y.dtype).eps).astype(y.dtype)

    monkeypatch.setattr(Weight, "matmul", off_by_a_few_ulps)


@pytest.fixture(autouse=True)
def small_default_chunks(monkeypatch):
    """Only a default chunk grows for the weight's gradient, which is one more shape."""
    monkeypatch.setattr(recipe, "default_chunk_bytes", lambda row_bytes, _: CHUNK_ROWS * row_bytes)


def make_inputs(dtype):
    mx.random.seed(0)
    return mx.random.normal((ROWS, SIZE), dtype), mx.random.normal((CLASSES, SIZE), dtype)


def linear(weight):
    return nn.Linear(SIZE, CLASSES, bias=False).update({"weight": weight})


def beside_another_read(z, same):
    """In half precision, two reads would otherwise share a joint pass."""
    some = (z[:42].astype(mx.float32) - same[:42]).abs().sum(-1)
    return some.sum() + 0 * token_stats(z).logsumexp.sum()


def of_each_token(z, same):
    """Under the hooks the planner moves this kink into the pass."""
    return (z - same).sum(-1).abs().sum()


LOSSES = {
    "max": lambda z, same: (z - same).max(-1).sum(),
    "abs": lambda z, same: (z - same).abs().sum(-1).sum(),
    "a total of abs": lambda z, same: (z - same).abs().sum(),
    "top_k": lambda z, same: top_k(z - same, 3)[0].sum(),
    "a function of the difference": lambda z, same: map_logits(abs, z - same).sum(),
    "a function of both": lambda z, same: map_logits(lambda a, b: (a - b).max(-1), z, same).sum(),
    "beside another read": beside_another_read,
    "of each token": of_each_token,
    "a broadcast": lambda z, _: ((y := z.reshape(1, ROWS, -1)[[0, 0]]) - y[:1]).abs().sum(),
}


@pytest.mark.filterwarnings("ignore:mlx_xent is storing")
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("has_hooks", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradients_of_equal_logits_cancel_at_a_kink(name, has_hooks, dtype):
    def loss(hidden, weight):
        same = mx.einsum("nh,vh->nv", hidden, weight)  # The hooks do not take this for a head.
        return LOSSES[name](Logits(hidden, linear(weight)), same)

    with enabled(None) if has_hooks else nullcontext():
        value, grads = mx.value_and_grad(loss, (0, 1))(*make_inputs(dtype))

    assert value != 0
    assert max(abs(grad).max().item() for grad in grads) < TOLERANCE[dtype]


HEADS = {
    "Logits": lambda hidden, embedding: Logits(hidden, embedding),
    "as_linear": lambda hidden, embedding: embedding.as_linear(hidden),
    "a derived weight": lambda hidden, embedding: Logits(2 * hidden, embedding.weight / 2),
}
# Each takes the embedding and its rows for the targets, and gives a part of the hidden states.
INPUT_EMBEDDINGS = {
    "not tied": lambda embedding, rows: 0,
    "another look-up": lambda embedding, rows: embedding(TARGETS[::-1]),
    "the same look-up": lambda embedding, rows: rows[::-1],
}


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("transform", [None, "compile", "checkpoint"])
@pytest.mark.parametrize("inputs", INPUT_EMBEDDINGS)
@pytest.mark.parametrize("head", HEADS)
def test_the_gradients_cancel_if_an_operand_has_rows_of_the_weight(
    head, inputs, transform, dtype, request
):
    """A ranking loss may score its target so, by the same op as a tied embedding uses."""
    if (head, transform) == ("as_linear", "checkpoint"):
        request.getfixturevalue("hooked_compiled_calls")
    is_target = TARGETS[:, None] == mx.arange(CLASSES)  # (ROWS, CLASSES)
    embedding = nn.Embedding(CLASSES, SIZE)

    def loss(hidden, weight):
        embedding.weight = weight
        rows = embedding(TARGETS)  # (ROWS, SIZE)
        hidden = hidden + INPUT_EMBEDDINGS[inputs](embedding, rows)
        z = HEADS[head](hidden, embedding)
        assert isinstance(z, Logits)
        of_target = (hidden * rows).sum(-1, keepdims=True)  # (ROWS, 1)
        return ((z - of_target).abs() * is_target).sum(-1).sum()

    chunk_bytes = CHUNK_ROWS * CLASSES * dtype.size
    with enabled(chunk_bytes) if head == "as_linear" else nullcontext():
        step = getattr(mx, transform)(loss) if transform else loss
        value, grads = mx.value_and_grad(step, (0, 1))(*make_inputs(dtype))

    assert value != 0
    assert max(abs(grad).max().item() for grad in grads) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("argnums", [(0, 1), (2,)], ids=["a trained head", "a learned scale"])
def test_a_users_function_is_not_taken_to_have_changed_because_of_rounding(argnums, dtype):
    """A student that starts as a copy of its teacher has a loss that is all rounding error."""
    hidden, weight = make_inputs(dtype)
    teacher = hidden @ weight.T

    def loss(hidden, weight, scale):
        student = Logits(hidden, weight) * scale
        return map_logits(lambda z, t: (z - t).square().sum(-1), student, teacher).sum()

    value, grads = mx.value_and_grad(loss, argnums)(hidden, weight, mx.ones((), dtype))
    assert value > 0
    assert all(mx.isfinite(grad).all() for _, grad in tree_flatten(grads))


def with_added_tokens(z, hidden, x):
    return mx.concatenate([z, hidden @ x[:SIZE].reshape(SIZE, 1)], -1)


@pytest.mark.parametrize(
    "with_operand",
    [lambda z, _, x: z + x, lambda z, hidden, x: z * hidden[:, :1], with_added_tokens],
    ids=["a bias", "a scale for each row", "added tokens"],
)
def test_a_kink_costs_no_matmul_if_no_operand_comes_from_the_logits(with_operand):
    _, weight = make_inputs(mx.float32)

    def count(last_step):
        def loss(weight, x):
            hidden = weight[TARGETS]  # a tied embedding
            z = with_operand(Logits(hidden, linear(weight)), hidden, x)
            return nn.losses.cross_entropy(last_step(z), TARGETS).mean()

        with enabled(None):
            return matmuls(mx.value_and_grad(loss, (0, 1))(weight, mx.ones(CLASSES)))

    assert count(lambda z: z.abs()) == count(lambda z: z.square())


def test_a_metric_with_a_kink_costs_the_loss_no_matmul():
    def count(metric):
        def loss(hidden, weight):
            z = Logits(hidden, linear(weight))
            centered = z[1:] - z.mean(-1, keepdims=True)[1:]
            return nn.losses.cross_entropy(centered, TARGETS[1:]).mean(), metric(centered).mean()

        with enabled(None):
            return matmuls(mx.value_and_grad(loss, (0, 1))(*make_inputs(mx.float32)))

    assert count(lambda z: z.max(-1)) == count(lambda z: z.sum(-1))
