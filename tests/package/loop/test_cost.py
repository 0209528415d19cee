"""Tests how many matmuls a head takes, and that no graph is built for an unwanted gradient."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, backends, cross_entropy, linear_cross_entropy, map_logits

from ..support.graphs import matmuls

ROWS, SIZE, CLASSES, CHUNKS = 24, 64, 96, 3
SMALL = {"max_logit_bytes": ROWS // CHUNKS * CLASSES * 4}
TARGETS = mx.arange(ROWS)


@pytest.fixture(params=["eager", "compiled", "compilation off"])
def wrap(request):
    if request.param == "compilation off":
        mx.disable_compile()
    yield mx.compile if request.param != "eager" else lambda f: f
    mx.enable_compile()


def per_chunk(head, loss, wrap, differentiate=True):
    """Matmuls for `loss(hidden)`, and the gradients of `hidden` and what is trainable."""
    hidden, parameters = mx.ones((ROWS, SIZE)), head.trainable_parameters()
    mx.eval(hidden, head.parameters())

    def function(hidden, parameters):
        head.update(parameters)
        return loss(mx.tanh(hidden))

    step = mx.value_and_grad(function, (0, 1)) if differentiate else function
    return matmuls(wrap(step)(hidden, parameters)) / CHUNKS


def make(kind):
    head = nn.Linear(SIZE, CLASSES, bias=False)
    if kind == "quantized":
        return head.to_quantized()
    return {"eval": head.eval, "frozen": head.freeze, "trained": lambda: head}[kind]()


@pytest.mark.parametrize(
    ("kind", "reduction", "count"),
    [
        ("eval", "mean", 1),
        ("frozen", "mean", 2),
        ("frozen", "none", 2),
        ("quantized", "none", 2),
        ("trained", "mean", 3),
        ("trained", "none", 4),
    ],
)
def test_a_module_as_head_takes_the_fewest_matmuls_without_an_option(
    tuned, wrap, kind, reduction, count
):
    head = make(kind)
    dtype = mx.bfloat16 if kind == "quantized" else mx.float32  # or CUDA dequantizes it by blocks
    head.set_dtype(dtype)

    def loss(hidden):
        size = {"max_logit_bytes": ROWS // CHUNKS * CLASSES * dtype.size, "reduction": reduction}
        losses = linear_cross_entropy(hidden.astype(dtype), head, TARGETS, **size)
        return mx.square(losses).sum()

    assert per_chunk(head, loss, wrap, differentiate=kind != "eval") == count


@pytest.mark.parametrize(
    ("kind", "precompute", "count"),
    [
        ("eval", None, 1),
        ("frozen", None, 3),
        ("frozen", "hidden", 2),
        ("trained", None, 4),
        ("trained", "all", 3),
    ],
)
def test_precompute_saves_an_array_head_a_matmul(tuned, wrap, kind, precompute, count):
    head = make(kind)

    def loss(hidden):
        logits = Logits(hidden, head.weight, precompute=precompute, **SMALL)
        return cross_entropy(logits, TARGETS, reduction="sum")

    assert per_chunk(head, loss, wrap, differentiate=kind != "eval") == count


@pytest.mark.parametrize(("kind", "most"), [("frozen", 4), ("trained", 6)])
def test_a_checkpoint_at_most_doubles_a_heads_matmuls(tuned, wrap, kind, most):
    head = make(kind)

    def loss(hidden):
        return linear_cross_entropy(hidden, head, TARGETS, reduction="mean", **SMALL)

    assert 2 <= per_chunk(head, nn.utils.checkpoint(head, loss), wrap) <= most


@pytest.mark.parametrize(("used", "count"), [(1, 2), (2, 4)])
def test_an_output_that_gets_no_gradient_costs_no_second_pass(tuned, wrap, used, count):
    head = make("frozen")

    def loss(hidden):
        outputs = map_logits(lambda z: (z.max(-1), z.min(-1)), Logits(hidden, head, **SMALL))
        return sum(outputs[:used]).sum(), outputs[1]

    assert per_chunk(head, loss, wrap) == count


@pytest.mark.parametrize("argnums", [0, (0, 1)])
def test_no_graph_is_built_for_an_options_gradient_unless_it_is_wanted(tuned, monkeypatch, argnums):
    """MLX drops an unwanted gradient, so only a call of the composed back end shows its cost."""
    calls, statistics = [], backends.reference.statistics
    monkeypatch.setattr(
        backends.reference, "statistics", lambda r: calls.append(r) or statistics(r)
    )

    def loss(logits, class_weights):
        options = {"class_weights": class_weights, "label_smoothing": 0.1, "reduction": "mean"}
        return cross_entropy(logits, TARGETS, mx.ones(ROWS), **options)

    mx.grad(loss, argnums)(mx.ones((ROWS, CLASSES)), mx.ones(CLASSES))
    assert bool(calls) == (argnums != 0)
