"""Tests that a quantized head is dequantized first where that pays, accurately and cheaply."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import Logits, cross_entropy, kl_div, map_logits
from mlx_xent.compat.pacing import platform
from mlx_xent.heads import weight

from ..support.compare import ROUNDING, assert_near, to_numpy
from ..support.graphs import primitives, scalars
from ..support.memory import extra_bytes
from ..support.reference import to_torch, torch_loss

pytestmark = pytest.mark.usefixtures("tuned")


@pytest.fixture
def least():
    """Gives the fewest rows for which a head is dequantized."""
    if platform() == "metal":
        pytest.skip("Metal keeps the quantized matmul")
    return weight.DENSE_ROWS[platform()]


def make(size, classes, dtype, mode="affine"):
    head = nn.Linear(size, classes, bias=False)
    head.set_dtype(dtype)
    head = head.to_quantized(mode=mode)
    mx.eval(head.parameters())
    return head


def step(head, hidden, chunk_rows, **options):
    classes = len(head.weight)

    def loss(x):
        logits = Logits(x, head, max_logit_bytes=chunk_rows * classes * x.itemsize, **options)
        return cross_entropy(logits, mx.arange(len(x)) % classes, reduction="mean")

    return mx.value_and_grad(loss)(hidden)


@pytest.mark.parametrize("precompute", ["hidden", "none"])
@pytest.mark.parametrize("chunks_in_head", [2, 4])  # kept whole, and by blocks
@pytest.mark.parametrize(
    ("mode", "dtype", "tolerance"),
    [
        ("affine", mx.float32, 1e-5),
        ("affine", mx.bfloat16, 2**-7),
        ("affine", mx.float16, 2**-9),
        ("mxfp4", mx.float32, 1e-5),
        ("nvfp4", mx.bfloat16, 2**-7),
    ],
)
def test_a_dequantized_head_matches_float64(
    least, mode, dtype, tolerance, chunks_in_head, precompute
):
    rows = max(least, 32)
    head = make(chunks_in_head * rows, 328, dtype, mode)
    hidden = mx.random.normal((3 * rows, chunks_in_head * rows)).astype(dtype)
    loss, grad = step(head, hidden, rows, precompute=precompute)
    assert "QuantizedMatmul" not in primitives(loss, grad)

    factors = [head[k].astype(mx.float32) for k in ("scales", "biases")] if "biases" in head else []
    dense = mx.dequantize(head.weight, *(factors or [head.scales]), mode=mode, dtype=mx.float32)
    x, targets = to_torch(hidden, grad=True), to_torch(mx.arange(3 * rows) % 328)
    want = torch_loss(x @ to_torch(dense).T, targets, reduction="mean")
    want.backward()
    assert_near(loss, want, tolerance)
    assert_near(grad, x.grad, tolerance)


def test_few_rows_keep_the_quantized_matmul(least):
    head = make(64, 128, mx.bfloat16)
    for rows, count in (least - 1, 2), (least, 0):
        found = step(head, mx.ones((rows, 64), mx.bfloat16), 1024)
        assert primitives(found).count("QuantizedMatmul") == count


def test_metal_keeps_the_quantized_matmul(monkeypatch):
    monkeypatch.setattr(weight, "platform", lambda: "metal")
    found = step(make(64, 128, mx.float32), mx.ones((4096, 64)), 4096)
    assert primitives(found).count("QuantizedMatmul") == 2


def test_a_divergence_dequantizes_both_student_and_teacher(least):
    hidden = mx.random.normal((least, 64)).astype(mx.bfloat16)
    student, teacher = (Logits(hidden, make(64, 128, mx.bfloat16)) for _ in range(2))
    assert "QuantizedMatmul" not in primitives(kl_div(student, teacher))


@pytest.mark.parametrize("chunks_in_head", [2, 8])
def test_dequantizing_takes_at_most_two_more_chunks_of_memory(least, chunks_in_head):
    rows, classes = max(least, 32), 4096
    head, chunk = make(chunks_in_head * rows, classes, mx.bfloat16), rows * classes * 2
    hidden = mx.random.normal((3 * rows, chunks_in_head * rows)).astype(mx.bfloat16)
    extra = extra_bytes(lambda x: step(head, x, rows), hidden)
    assert extra < (3 + 2) * chunk + 3 * hidden.nbytes


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
@pytest.mark.parametrize(
    ("mode", "bits"),
    [*(("affine", n) for n in (2, 3, 4, 5, 6, 8)), ("mxfp4", 4), ("mxfp8", 8), ("nvfp4", 4)],
)
def test_dequantizing_rounds_each_element_of_the_weight_once(least, mode, bits, dtype):
    layer = nn.Linear(128, 200, bias=False)
    layer.set_dtype(dtype)
    head = layer.to_quantized(mode=mode, bits=bits)
    one_hot = mx.eye(128, dtype=dtype)
    got = map_logits(lambda z: z, Logits(one_hot, head)).T

    floats = [head[k].astype(mx.float32) for k in ("scales", "biases")] if "biases" in head else []
    options = {"mode": mode, "bits": bits, "dtype": mx.float32}
    exact = to_numpy(mx.dequantize(head.weight, *(floats or [head.scales]), **options))
    relative, smallest = ROUNDING[dtype]
    bound = relative * np.abs(exact) + smallest + 2**-23 * np.abs(exact).max()
    assert (np.abs(to_numpy(got) - exact) <= bound).all()


def test_a_dequantized_heads_bfloat16_gradient_is_about_as_accurate_as_mlxs(least):
    layer = nn.Linear(64, 600, bias=False)
    layer.weight = (5 * layer.weight + 0.3 * mx.random.normal((64,))).astype(mx.bfloat16)
    head = layer.to_quantized(bits=8)
    hidden, targets = mx.random.normal((4 * least, 64)).astype(mx.bfloat16), mx.arange(4 * least)

    x = to_torch(hidden, grad=True)
    floats = head.scales.astype(mx.float32), head.biases.astype(mx.float32)
    dense = to_torch(mx.dequantize(head.weight, *floats, bits=8))
    torch_loss(x @ dense.T, to_torch(targets), reduction="mean").backward()

    def error(logits_of):
        loss = lambda h: cross_entropy(logits_of(h).astype(mx.float32), targets).mean()  # noqa: E731
        return np.linalg.norm(to_numpy(mx.grad(loss)(hidden)) - x.grad.numpy())

    assert error(lambda h: Logits(h, head)) < 1.3 * error(head)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_dequantizing_by_blocks_gives_mx_compile_no_numbers_to_merge(mode):
    """mx.compile merges equal numbers, in time that is quadratic in their uses."""
    dense = nn.Linear(256, 2048, bias=False).freeze()
    hidden, targets = mx.ones((48, 256)), mx.zeros(48, mx.int32)
    counts = []
    for head in dense, dense.to_quantized(mode=mode):
        mx.eval(head.parameters(), hidden, targets)
        logits = Logits(hidden, head, max_logit_bytes=16 * 2048 * 4)
        counts.append(scalars(cross_entropy(logits, targets)))
    assert counts[1] == counts[0]
