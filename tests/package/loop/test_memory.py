"""Tests the peak memory of a loss, and that a step which fails frees its memory.

The bound on the chunks relies on MLX's scheduler, so these tests fail if that changes.
"""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import Logits, cross_entropy, linear_cross_entropy, map_logits, nll_loss
from mlx_xent.compat.pacing import Pacer, Wait
from mlx_xent.rows import soft_target_gradients

from ..support.enabled import enabled
from ..support.memory import CHUNK, CLASSES, SIZE, extra_bytes, settled_memory
from ..support.reference import every_option, probabilities, problem

BYTES_PER_ROW = 256


@pytest.mark.parametrize("layout", ["rows", "channels", "view", "probabilities", "nll"])
def test_a_loss_on_stored_logits_allocates_only_their_gradient(tuned, layout):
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
def test_a_head_with_a_bias_or_an_adapter_keeps_few_chunks_alive(tuned, kind, bound):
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


def test_the_memory_bound_fails_without_pacing(tuned, monkeypatch):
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


def test_a_users_row_function_keeps_few_chunks_alive(tuned):
    """Its own temporaries are those of one chunk."""
    head = nn.Linear(SIZE, CLASSES, bias=False).freeze()

    def peak(n_chunks):
        def loss(hidden):
            logits = Logits(hidden, head, max_logit_bytes=CHUNK)
            return map_logits(lambda z: mx.logsumexp(z, -1), logits).sum()

        hidden = mx.random.normal((n_chunks * CHUNK // (4 * CLASSES), SIZE))
        return extra_bytes(mx.value_and_grad(loss), hidden) / CHUNK

    assert peak(10) < 5


def test_at_most_four_chunks_are_alive_under_a_checkpoint(tuned):
    """The second pass starts while the first one's last chunk and ballast are alive."""
    assert linear_peak(10, inside=mx.checkpoint, ballasts=2) < 4


def test_at_most_three_chunks_are_alive_with_compilation_off(tuned):
    mx.disable_compile()
    try:
        assert linear_peak(10, wrap=mx.compile) < 3
    finally:
        mx.enable_compile()


@pytest.mark.parametrize("n_chunks", [4, 8])
def test_a_bfloat16_weights_gradient_takes_twice_the_weight(tuned, n_chunks):
    """That holds also when it is summed in float32. The weight is 4 chunks, as on a Mac."""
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
def test_the_gradients_of_probabilities_and_class_weights_take_bounded_memory(
    tuned, monkeypatch, axis
):
    """With the logits' own gradient, they take three times the logits."""
    monkeypatch.setattr(soft_target_gradients, "_MIN_CHUNK_BYTES", 1 << 10)
    shape = (2, 512, 512)
    free = [problem(shape, mx.bfloat16)[0], probabilities(shape, axis, mx.bfloat16), mx.ones(512)]

    def loss(free):
        options = {"class_weights": free[2], "label_smoothing": 0.1, "softcap": 9.0}
        return cross_entropy(*free[:2], axis=axis, reduction="mean", **options)

    assert extra_bytes(mx.grad(loss), free) < 3 * free[0].nbytes


@mx.custom_function
def interrupted(x):
    return x


@interrupted.vjp
def _(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: mx.checkpoint(f)], ids=["", "checkpoint"])
@pytest.mark.parametrize("place", range(3))
def test_an_exception_in_the_backward_pass_frees_the_model(tuned, place, wrap):
    def step():
        model = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 4096))
        ids = mx.zeros((4, 64), mx.int32)
        mx.eval(model.parameters())

        def loss():
            z = model(ids)
            reads = [z.logsumexp(-1), wrap(lambda z: z.max(-1))(z), cross_entropy(z, ids)]
            reads[place] = interrupted(reads[place])
            return sum(reads).mean()

        with pytest.raises(KeyboardInterrupt):
            nn.value_and_grad(model, loss)()

    with enabled(1 << 20):
        step()
        before = settled_memory()
        step()
        assert settled_memory() - before < 1 << 16  # The model takes 2 MiB.
