"""Peak memory. The chunks' bound leans on MLX's scheduler, so this fails if that changes."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, cross_entropy, linear_cross_entropy, map_logits, nll_loss
from mlx_xent.compat.pacing import Pacer, Wait
from mlx_xent.rows import soft_target_gradients

from ..support.memory import CHUNK, CLASSES, SIZE, extra_bytes
from ..support.reference import every_option, probabilities, problem

BYTES_PER_ROW = 256


@pytest.mark.parametrize("layout", ["rows", "channels", "view", "probabilities", "nll"])
def test_a_loss_needs_only_the_gradient(tuned, layout):
    shape, axis = ((4, 4096, 16, 8), 1) if layout == "channels" else ((4, 128, 4096), 2)
    logits, targets = problem(shape, mx.bfloat16, axis)
    if layout == "view":
        logits, targets = logits[:, :-1], targets[:, 1:]
    options = every_option(targets.shape, 4096)
    if layout == "probabilities":
        targets = probabilities(shape)

    def loss(x, targets, options):
        if layout == "nll":
            return nll_loss(x, targets, reduction="mean", class_weights=options["class_weights"])
        return cross_entropy(x, targets, axis=axis, reduction="mean", **options)

    # A GPU keeps five floats for each part of a long strided row.
    parts = 5 * 4 * 65536 * 3 if (tuned, layout) == ("gpu", "channels") else 0
    extra = extra_bytes(mx.value_and_grad(loss), logits, targets, options, ballasts=0)
    assert logits.nbytes <= extra < logits.nbytes + 512 * BYTES_PER_ROW + parts


def linear_peak(
    n_chunks, reduction="mean", argnums=(0, 1), wrap=lambda f: f, inside=lambda f: f, ballasts=1
):
    """The peak in chunks, beyond what grows with the rows or the head."""
    rows = n_chunks * CHUNK // (4 * CLASSES)
    hidden, head = mx.random.normal((rows, SIZE)), mx.random.normal((CLASSES, SIZE))

    def loss(hidden, head, targets):
        options = {"reduction": reduction, "max_logit_bytes": CHUNK}
        precompute = "none" if argnums is None or reduction == "none" else "all"
        return linear_cross_entropy(hidden, head, targets, **options, precompute=precompute).sum()

    step = wrap(loss if argnums is None else mx.value_and_grad(inside(loss), argnums))
    extra = extra_bytes(step, hidden, head, mx.zeros(rows, mx.int32), ballasts=ballasts)
    return (extra - rows * BYTES_PER_ROW - 2 * head.nbytes) / CHUNK


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("reduction", "argnums"), [("mean", None), ("mean", (0, 1)), ("none", 0)])
def test_at_most_three_chunks_are_alive(tuned, reduction, argnums, wrap):
    passes = 2 if reduction == "none" else 1
    assert linear_peak(10, reduction, argnums, wrap, ballasts=passes) < 3


@pytest.mark.parametrize(("kind", "bound"), [("bias", 5), ("LoRA", 5), ("DoRA", 8)])
def test_the_chunks_of_heads_that_add_terms(tuned, kind, bound):
    head = nn.Linear(SIZE, CLASSES)
    if kind != "bias":
        module = pytest.importorskip(f"mlx_lm.tuner.{kind.lower()}")
        head = getattr(module, f"{kind}Linear").from_base(head, r=2)

    def loss(head, hidden):
        options = {"reduction": "mean", "max_logit_bytes": CHUNK}
        return linear_cross_entropy(hidden, head, mx.zeros(len(hidden), mx.int32), **options)

    hidden = mx.random.normal((10 * CHUNK // (4 * CLASSES), SIZE))
    step, ballasts = nn.value_and_grad(head, loss), 1 + (kind == "DoRA")  # one for its norms
    assert extra_bytes(step, head, hidden, ballasts=ballasts) < bound * CHUNK


def test_the_bound_is_the_pacings_doing(tuned, monkeypatch):
    after = Pacer.after
    monkeypatch.setattr(
        Pacer, "after", lambda self, tree, work, *_: after(self, tree, work, Wait.NONE)
    )
    assert linear_peak(10) > 4


def test_evaluating_the_loss_first_keeps_no_logits(tuned):
    hidden, head = mx.random.normal((1280, SIZE)), mx.random.normal((CLASSES, SIZE))

    def step(hidden):
        options = {"reduction": "mean", "max_logit_bytes": CHUNK}
        loss, grad = mx.value_and_grad(linear_cross_entropy)(
            hidden, head, mx.zeros(1280, mx.int32), **options
        )
        mx.eval(loss)
        return grad

    assert extra_bytes(step, hidden) < 3 * CHUNK


@pytest.mark.parametrize("kind", ["array", "frozen", "quantized", "dora"])
def test_a_frozen_head_gets_no_buffer_of_its_size(tuned, kind):
    """It is large beside cuBLAS's workspaces, of 2 MiB for each matmul under way."""
    model = nn.Sequential(nn.Linear(256, 768), nn.Linear(768, 8192, bias=False))
    dense_bytes = model.layers[1].weight.nbytes
    model.layers[1].freeze()
    if kind in ("quantized", "dora"):
        model.layers[1] = model.layers[1].to_quantized()
    if kind == "dora":
        dora = pytest.importorskip("mlx_lm.tuner.dora")
        model.layers[1] = dora.DoRALinear.from_base(model.layers[1], r=2)

    head = mx.array(model.layers[1].weight) if kind == "array" else model.layers[1]

    def loss(model, x):
        options = {"reduction": "mean", "max_logit_bytes": 8 * 8192 * 4}
        return linear_cross_entropy(model.layers[0](x), head, mx.arange(24), **options)

    step, ballasts = nn.value_and_grad(model, loss), 1 + (kind in ("array", "dora"))  # one a pass
    assert extra_bytes(step, model, mx.ones((24, 256)), ballasts=ballasts) < dense_bytes / 2


def test_a_users_row_function_has_the_same_bound(tuned):
    """Its own temporaries are those of one chunk."""
    head = nn.Linear(SIZE, CLASSES, bias=False).freeze()

    def peak(n_chunks):
        def loss(hidden):
            logits = Logits(hidden, head, max_logit_bytes=CHUNK)
            return map_logits(lambda z: mx.logsumexp(z, -1), logits).sum()

        hidden = mx.random.normal((n_chunks * CHUNK // (4 * CLASSES), SIZE))
        return extra_bytes(mx.value_and_grad(loss), hidden) / CHUNK

    assert peak(10) < 5


@pytest.mark.parametrize("how", ["checkpoint", "compilation off"])
def test_the_bound_holds_under(tuned, how):
    if how == "checkpoint":
        # The second pass starts while the first one's last chunk and ballast are alive.
        assert linear_peak(10, inside=mx.checkpoint, ballasts=2) < 4
        return
    mx.disable_compile()
    try:
        assert linear_peak(10, wrap=mx.compile) < 3
    finally:
        mx.enable_compile()


@pytest.mark.parametrize("n_chunks", [4, 8])
def test_a_bfloat16_weights_gradient_takes_twice_the_weight(tuned, n_chunks):
    """Also when it is summed in float32. The weight is 4 chunks, as on a Mac."""
    rows, classes = 16, 8192
    head = nn.Linear(4 * rows, classes, bias=False)
    head.set_dtype(mx.bfloat16)
    hidden, chunk = mx.ones((n_chunks * rows, 4 * rows), mx.bfloat16), rows * classes * 2

    def loss(head, hidden):
        options = {"reduction": "mean", "max_logit_bytes": chunk}
        return linear_cross_entropy(hidden, head, mx.zeros(len(hidden), mx.int32), **options)

    extra = extra_bytes(nn.value_and_grad(head, loss), head, hidden)
    assert extra < 2 * head.weight.nbytes + 5 * chunk


@pytest.mark.parametrize("axis", [1, 2])
def test_the_gradients_of_probabilities_and_class_weights(tuned, monkeypatch, axis):
    """With the logits' own gradient, they take three times the logits."""
    monkeypatch.setattr(soft_target_gradients, "_MIN_CHUNK_BYTES", 1 << 10)
    shape = (2, 512, 512)
    free = [problem(shape, mx.bfloat16)[0], probabilities(shape, axis, mx.bfloat16), mx.ones(512)]

    def loss(free):
        options = {"class_weights": free[2], "label_smoothing": 0.1, "softcap": 9.0}
        return cross_entropy(*free[:2], axis=axis, reduction="mean", **options)

    assert extra_bytes(mx.grad(loss), free) < 3 * free[0].nbytes
