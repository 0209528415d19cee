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
from mlx_xent.compat.graph_walk import Graph
from mlx_xent.compat.pacing import platform
from mlx_xent.heads.weight import DENSE_ROWS, Weight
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


def against_own_scores(z, scores):
    """Only the targets' logits are at the kink, and only they count."""
    is_target = TARGETS[: len(z), None] == mx.arange(CLASSES)  # (rows, CLASSES)
    return ((z - scores[: len(z)]).abs() * is_target).sum(-1).sum()


def in_a_joint_pass(z, scores):
    """The reads have different rows, so the joint pass has other chunks than either."""
    some = against_own_scores(z[:42].astype(mx.float32), scores)
    return some + 0 * token_stats(z[1:]).logsumexp.sum()


def in_a_users_function(z, scores):
    def distance(chunk, scores, targets):
        return abs(mx.take_along_axis(chunk, targets[:, None], -1) - scores)[:, 0]

    return map_logits(distance, z, scores, TARGETS).sum()


def in_a_joined_users_function(z, scores):
    return in_a_users_function(z.astype(mx.float32), scores) + 0 * token_stats(z).logsumexp.sum()


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("has_hooks", [False, True])
@pytest.mark.parametrize(
    "compare",
    [against_own_scores, in_a_joint_pass, in_a_users_function, in_a_joined_users_function],
)
@pytest.mark.parametrize("source", ["the hidden states", "a copy of the weight"])
def test_the_gradients_cancel_if_no_path_leads_from_an_operand_to_the_weight(
    source, compare, has_hooks, dtype
):
    hidden, weight = make_inputs(dtype)
    copy = mx.array(weight.tolist(), dtype)

    def of_hidden_states(weight):
        hidden = weight[TARGETS]  # (ROWS, SIZE), so that each target's logit is its squared norm
        return compare(Logits(hidden, linear(weight)), hidden.square().sum(-1, keepdims=True))

    def of_a_copy(hidden):
        scores = (hidden * copy[TARGETS]).sum(-1, keepdims=True)  # (ROWS, 1)
        return compare(Logits(hidden, linear(weight)), scores)

    loss, x = (of_hidden_states, weight) if source == "the hidden states" else (of_a_copy, hidden)
    with enabled(None) if has_hooks else nullcontext():
        value, grad = mx.value_and_grad(loss)(x)

    assert value != 0
    assert abs(grad).max().item() < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_the_gradients_of_a_trained_and_a_frozen_head_cancel_at_a_kink(dtype):
    """Only a trained head's chunks grow, so the two would take different sides."""
    hidden, weight = make_inputs(dtype)
    frozen = mx.array(weight.tolist(), dtype)

    def loss(hidden, weight):
        with_bias = nn.Linear(SIZE, CLASSES).update({"weight": frozen, "bias": 0 * frozen[:, 0]})
        return (Logits(hidden, linear(weight)) - Logits(hidden, with_bias)).abs().sum(-1).sum()

    value, (of_hidden, _) = mx.value_and_grad(loss, (0, 1))(hidden, weight)
    assert value != 0
    assert abs(of_hidden).max().item() < TOLERANCE[dtype]


def test_a_quantized_heads_passes_all_use_the_same_form_of_its_weight(monkeypatch):
    """The quantized matmul and a dense one round differently."""
    forms = set()
    matmul = Weight.matmul

    def noting_the_form(self, x, transpose):
        if transpose:
            forms.add((len(x), self.quantization is None, self.block_classes))
        return matmul(self, x, transpose)

    hidden, weight = make_inputs(mx.bfloat16)
    head = linear(weight).to_quantized(group_size=SIZE)

    def loss(hidden):
        value = in_a_joint_pass(Logits(hidden, head), hidden.sum(-1, keepdims=True))
        monkeypatch.setattr(Weight, "matmul", noting_the_form)  # The backward pass comes next.
        return value

    monkeypatch.setitem(DENSE_ROWS, platform(), ROWS // 2)
    mx.grad(loss)(hidden)
    assert forms == {(CHUNK_ROWS // 4, True, None)}


@pytest.mark.parametrize(("argnums", "extra"), [((0, 1), 0), ((2,), 0), ((0, 1, 2), 3)])
def test_a_kink_costs_matmuls_only_if_both_a_head_and_an_operand_are_learned(argnums, extra):
    def count(last_step):
        def loss(hidden, weight, bias):
            z = Logits(hidden, linear(weight), max_logit_bytes=1 << 20) + bias  # one chunk
            return nn.losses.cross_entropy(last_step(z), TARGETS).mean()

        inputs = (*make_inputs(mx.float32), mx.ones(CLASSES))
        with enabled(None):
            return matmuls(mx.value_and_grad(loss, argnums)(*inputs))

    assert count(lambda z: z.abs()) == count(lambda z: z.square()) + extra


def test_a_maximum_behind_stop_gradient_costs_no_matmul():
    def count(reduce):
        def loss(hidden, weight, scale):
            z = Logits(hidden, linear(weight)) * scale
            return (z - mx.stop_gradient(reduce(z, -1, keepdims=True))).logsumexp(-1).sum()

        with enabled(None):
            return matmuls(mx.value_and_grad(loss, (0, 1, 2))(*make_inputs(mx.float32), mx.ones(1)))

    assert count(Logits.max) == count(Logits.mean)


def test_a_read_that_cannot_be_joined_is_not_padded():
    def loss(hidden, weight, bias):
        last = Logits(hidden, weight, max_logit_bytes=1 << 20)[-1:]
        return (last + bias).max(-1).sum()

    inputs = (*make_inputs(mx.float32), mx.ones(CLASSES))
    assert "Pad" not in Graph(mx.grad(loss, (0, 2))(*inputs)[0]).op_names()


def test_a_learned_row_of_a_users_function_costs_one_matmul():
    def loss(hidden, weight, scales):
        z = Logits(hidden, weight, max_logit_bytes=1 << 20, precompute="hidden")  # one chunk
        return map_logits(lambda chunk, scale: (chunk * scale).max(-1), z, scales).sum()

    inputs = (*make_inputs(mx.float32), mx.ones((ROWS, 1)))
    assert matmuls(mx.value_and_grad(loss, 0)(*inputs)) == 2
    assert matmuls(mx.value_and_grad(loss, (0, 2))(*inputs)) == 3


def test_a_metric_with_a_kink_costs_the_loss_no_matmul():
    def count(metric):
        def loss(hidden, weight):
            z = Logits(hidden, linear(weight))
            centered = z[1:] - z.mean(-1, keepdims=True)[1:]
            return nn.losses.cross_entropy(centered, TARGETS[1:]).mean(), metric(centered).mean()

        with enabled(None):
            return matmuls(mx.value_and_grad(loss, (0, 1))(*make_inputs(mx.float32)))

    assert count(lambda z: z.max(-1)) == count(lambda z: z.sum(-1))
