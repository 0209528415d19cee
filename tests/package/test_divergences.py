"""`kl_div` and `js_div` match PyTorch in float64, at a bounded cost.

backends/test_backends.py holds their kernels to more edge cases.
"""

import functools
import math

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch

from mlx_xent import Logits, js_div, kl_div

from .support.compare import WRAPS, assert_gradient, assert_loss, assert_near
from .support.graphs import matmuls
from .support.memory import CHUNK, CLASSES, SIZE, extra_bytes
from .support.reference import to_torch
from .support.softmax_reference import torch_divergence, torch_z

kl_and_js = pytest.mark.parametrize("beta", [None, 0.3], ids=["kl", "js"])
STUDENT, TEACHER = {"scale": 0.5}, {"scale": 0.7, "softcap": 8.0}
MASK = mx.arange(21).reshape(3, 7) % 3 > 0
FIVE_ROWS = {"max_logit_bytes": 5 * 301 * 4}


def divergence(beta):
    return kl_div if beta is None else functools.partial(js_div, beta=beta)


def two_heads():
    """Return the student's hidden states and head, then the teacher's."""
    return [mx.random.normal(s) for s in [(3, 7, 16), (301, 16), (3, 7, 24), (301, 24)]]


@kl_and_js
def test_the_divergence_of_arrays_of_two_dtypes_matches_float64(backend, beta):
    student = (3 * mx.random.normal((3, 8, 1003))).astype(mx.bfloat16)[:, 1:]
    teacher, cotangent = 3 * mx.random.normal((3, 7, 1003)), mx.random.normal((3, 7))
    function = functools.partial(divergence(beta), mask=MASK.astype(mx.int32))
    (value,), grads = mx.vjp(function, [student, teacher], [cotangent])
    exact = to_torch(student, grad=True), to_torch(teacher, grad=True)
    want = torch_divergence(*exact, beta) * to_torch(MASK)
    want.backward(to_torch(cotangent))
    assert [x.dtype for x in (value, *grads)] == [mx.float32, mx.bfloat16, mx.float32]
    assert_loss(value, want)
    assert_gradient(grads[0], exact[0].grad)
    assert_near(grads[1], exact[1].grad, 1e-5)


@kl_and_js
@pytest.mark.parametrize(
    ("stored", "argnums", "precompute", "reduction", "max_rows", "wrap"),
    [
        ("", [0], "hidden", "none", None, "eager"),
        ("", [0, 1], "all", "mean", 14, "compiled"),
        ("", [0, 1, 2, 3], "all", "sum", None, "checkpoint"),
        ("", [2], "none", "none", 15, "compiled"),
        ("teacher", [0, 3], "hidden", "mean", 14, "eager"),
        ("student", [0, 2], "none", "none", 14, "checkpoint"),
        ("student teacher", [1, 2], "none", "mean", 14, "compiled"),
        ("student teacher", [0], "none", "sum", None, "checkpoint"),
    ],
)
def test_the_divergence_of_heads_or_their_stored_logits_matches_float64(
    lazy_backend, beta, stored, argnums, precompute, reduction, max_rows, wrap
):
    arrays, cotangent = two_heads(), mx.random.normal((3, 7) if reduction == "none" else ())

    def function(x, w, y, v):
        student = Logits(x, w, precompute=precompute, **STUDENT, **FIVE_ROWS)
        teacher = Logits(y, v, **TEACHER)
        student = student.array() if "student" in stored else student
        teacher = teacher.array() if "teacher" in stored else teacher
        return divergence(beta)(student, teacher, mask=MASK, reduction=reduction, max_rows=max_rows)

    def total(*arrays):
        value = WRAPS[wrap](function)(*arrays)
        return (value * cotangent).sum(), value

    (_, value), grads = mx.value_and_grad(total, argnums)(*arrays)
    x, w, y, v = exact = [to_torch(a, grad=True) for a in arrays]
    want = torch_divergence(torch_z(x @ w.T, **STUDENT), torch_z(y @ v.T, **TEACHER), beta)
    want = want * to_torch(MASK)
    want = {"none": want, "sum": want.sum(), "mean": want.sum() / 14}[reduction]
    want.backward(to_torch(cotangent))
    assert_loss(value, want)
    for i, grad in zip(argnums, grads if len(argnums) > 1 else [grads], strict=True):
        assert_near(grad, exact[i].grad, 1e-5)


@kl_and_js
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_a_quantized_student_trains_its_scales_and_biases(lazy_backend, beta, dtype):
    teacher = nn.Linear(64, 301, bias=False).eval()
    teacher.set_dtype(dtype)
    student = teacher.to_quantized(group_size=32, bits=2)
    student.unfreeze(keys=["scales", "biases"])
    hidden = (4 * mx.random.normal((21, 64))).astype(dtype)

    def loss(student):
        logits = Logits(hidden, student, **FIVE_ROWS) / 2, Logits(hidden, teacher) / 2
        return divergence(beta)(*logits, reduction="mean")

    value, grads = nn.value_and_grad(student, loss)(student)
    ones = mx.ones_like(student.scales)
    levels = to_torch(mx.dequantize(student.weight, ones, 0 * ones, 32, 2)).reshape(301, 2, 32)
    scales, biases = (to_torch(student[name], grad=True) for name in ("scales", "biases"))
    weight, x = (levels * scales[..., None] + biases[..., None]).flatten(1), to_torch(hidden)
    want = torch_divergence(x @ weight.T / 2, x @ to_torch(teacher.weight).T / 2, beta).mean()
    want.backward()
    tolerance = 1e-5 if dtype == mx.float32 else 1e-2  # the logits are rounded, and then subtracted
    assert_loss(value, want, tolerance)
    assert_near(grads["scales"], scales.grad, tolerance)
    assert_near(grads["biases"], biases.grad, tolerance)


@kl_and_js
def test_the_divergence_of_a_head_from_itself_is_exactly_zero(lazy_backend, beta):
    x, w, *_ = two_heads()
    teacher = Logits(x, w, **TEACHER, **FIVE_ROWS)
    (value,), (grad,) = mx.vjp(
        lambda x: divergence(beta)(Logits(x, w, **TEACHER), teacher), [x], [mx.ones((3, 7))]
    )
    assert not value.any() and not grad.any()


@kl_and_js
def test_nan_and_inf_in_masked_rows_change_no_divergence_or_gradient(lazy_backend, beta):
    def results(arrays):
        def loss(x, w, y, v):
            logits = Logits(x, w, **FIVE_ROWS), Logits(y, v)
            return divergence(beta)(*logits, mask=MASK, reduction="mean")

        value, grads = mx.value_and_grad(loss, range(4))(*arrays)
        return [value, *grads]

    x, w, y, v = two_heads()
    with_nan_and_inf = (
        mx.where(MASK[..., None], x, math.nan),
        w,
        mx.where(MASK[..., None], y, math.inf),
        v,
    )
    assert all(map(mx.array_equal, results(with_nan_and_inf), results((x, w, y, v))))


@kl_and_js
def test_the_mean_divergence_is_zero_if_no_row_counts(beta):
    x, w, y, v = two_heads()
    mean = functools.partial(divergence(beta), reduction="mean")
    for logits in (Logits(x, w), Logits(y, v)), (x @ w.T, y @ v.T):
        assert mean(*logits, mask=mx.zeros_like(MASK)).item() == 0
        assert mean(logits[0][:0], logits[1][:0]).item() == 0


@kl_and_js
def test_a_divergence_is_nan_if_more_rows_count_than_max_rows(beta):
    x, w, y, v = two_heads()
    mean = functools.partial(divergence(beta), reduction="mean")
    for logits in (Logits(x, w), Logits(y, v)), (x @ w.T, y @ v.T):
        assert mx.isnan(mean(*logits, mask=MASK, max_rows=13))
        assert mx.isnan(mean(*logits, max_rows=20))


@kl_and_js
def test_the_divergence_of_a_float64_student_has_float64_precision(beta):
    with mx.stream(mx.cpu):
        student, teacher = mx.random.normal((2, 4, 301))
        value = divergence(beta)(student.astype(mx.float64), teacher)
        assert_loss(value, torch_divergence(to_torch(student), to_torch(teacher), beta), 1e-12, 0)


@kl_and_js
@pytest.mark.parametrize("equal", [False, True])
def test_the_divergence_of_arrays_supports_vmap_jvp_and_second_derivatives(
    lazy_backend, beta, equal
):
    student, teacher, tangent = 2 * mx.random.normal((3, 4, 50))
    teacher = student if equal else teacher
    function = functools.partial(divergence(beta), teacher=teacher)
    exact = functools.partial(torch_divergence, teacher=to_torch(teacher), beta=beta)
    x, v = to_torch(student), to_torch(tangent)
    assert_loss(mx.vmap(divergence(beta))(student, teacher), exact(x))
    want = torch.autograd.functional.jvp(exact, x, v)[1]
    assert_loss(mx.jvp(function, [student], [tangent])[1][0], want)
    second = mx.grad(lambda x: (mx.grad(lambda x: function(x).sum())(x) * tangent).sum())(student)
    assert_near(second, torch.autograd.functional.hvp(lambda x: exact(x).sum(), x, v)[1], 1e-5)


@kl_and_js
@pytest.mark.parametrize("wrap", ["eager", "compiled"])
@pytest.mark.parametrize(
    ("mode", "count"), [("eval", 2), ("frozen", 3), ("reverse", 3), ("trained", 4)]
)
def test_a_divergence_takes_one_matmul_for_each_head_and_one_for_each_gradient(
    lazy_backend, beta, mode, count, wrap
):
    student, teacher = nn.Linear(16, 301, bias=False), nn.Linear(24, 301, bias=False).eval()
    student.train(mode != "eval")
    if mode != "trained":
        student.freeze()
    x, _, y, _ = two_heads()

    def loss(x, parameters):
        student.update(parameters)
        logits = Logits(x, student), Logits(y, teacher)
        return divergence(beta)(*logits[:: -1 if mode == "reverse" else 1], reduction="mean")

    def step(*arrays):
        if mode == "eval":
            return [loss(*arrays)]
        value, (dx, dw) = mx.value_and_grad(loss, (0, 1))(*arrays)
        return value, dx, *dw.values()

    assert matmuls(*WRAPS[wrap](step)(x, student.trainable_parameters())) == count


@kl_and_js
@pytest.mark.parametrize("wrap", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("argnums", "precompute"), [(0, "hidden"), ((0, 1, 2, 3), "none")])
def test_the_divergence_of_two_heads_keeps_at_most_six_chunks_alive(
    tuned, beta, argnums, precompute, wrap
):
    rows = 8 * CHUNK // (4 * CLASSES)

    def loss(x, w, y, v):
        student = Logits(x, w, max_logit_bytes=CHUNK, precompute=precompute)
        return divergence(beta)(student, Logits(y, v), reduction="mean")

    inputs = [mx.random.normal((n, SIZE)) for n in (rows, CLASSES, rows, CLASSES)]
    assert extra_bytes(WRAPS[wrap](mx.value_and_grad(loss, argnums)), *inputs) < 6 * CHUNK


@kl_and_js
def test_the_divergence_of_arrays_allocates_only_the_students_gradient(tuned, beta):
    student, teacher = mx.random.normal((2, 128, CLASSES), mx.bfloat16)
    step = mx.value_and_grad(functools.partial(divergence(beta), reduction="mean"))
    assert student.nbytes <= extra_bytes(step, student, teacher, ballasts=0) < 1.1 * student.nbytes


@pytest.mark.parametrize("argnums", [[0], [1], [0, 1]])
def test_kl_div_allocates_a_gradient_only_for_the_differentiated_arrays(lazy_backend, argnums):
    arrays = [mx.random.normal((64, 4096)) for _ in range(2)]
    gradients = mx.grad(lambda student, teacher: kl_div(student, teacher).sum(), argnums)
    exact = [to_torch(x, grad=True) for x in arrays]
    torch_divergence(*exact).sum().backward()
    grads = gradients(*arrays)
    for i, grad in zip(argnums, grads if len(argnums) > 1 else [grads], strict=True):
        assert_near(grad, exact[i].grad, 1e-5)
    if lazy_backend != "composed":  # whose ops have temporaries of their own
        copies = extra_bytes(gradients, *arrays, ballasts=0) / arrays[0].nbytes
        assert len(argnums) <= copies < len(argnums) + 0.5


LOGITS = mx.zeros((2, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": mx.zeros((2, 6))}, r"teacher has shape \(2, 6\); it needs to be \(2, 5\)"),
        ({"teacher": Logits(mx.zeros((1, 3)), mx.zeros((5, 3)))}, r"teacher has shape \(1, 5\)"),
        ({"student": LOGITS.astype(mx.int32)}, "student has dtype"),
        ({"mask": mx.ones(5, mx.bool_)}, r"mask has shape \(5,\)"),
        ({"mask": mx.ones(2)}, "mask has dtype"),
        ({"reduction": "batchmean"}, "reduction is 'batchmean'"),
        ({"max_rows": 1.5}, "max_rows is 1.5"),
        ({"beta": -0.1}, "beta is -0.1"),
        ({"beta": 1.5}, "beta is 1.5"),
        ({"beta": None}, "beta is None"),
    ],
)
def test_js_div_names_a_bad_argument(options, message):
    with pytest.raises(ValueError, match=message):
        js_div(**{"student": LOGITS, "teacher": LOGITS} | options)


@pytest.mark.parametrize("beta", [0, 1e-6, 1 - 1e-6, 1])
def test_js_div_is_a_kl_at_beta_0_and_1_and_stays_accurate_near_them(lazy_backend, beta):
    """The ends are those of GKD. The student still takes only its own two matmuls."""
    heads = [nn.Linear(16, 301, bias=False).freeze() for _ in range(2)]
    x, y = 4 * mx.random.normal((2, 6, 16))

    def loss(x):
        return js_div(Logits(x, heads[0], **STUDENT), Logits(y, heads[1], **TEACHER), beta=beta)

    (value,), (grad,) = mx.vjp(loss, [x], [mx.ones(6)])
    assert matmuls(value, grad) == 3
    exact = to_torch(x, grad=True)
    q = torch_z(exact @ to_torch(heads[0].weight).T, **STUDENT)
    p = torch_z(to_torch(y) @ to_torch(heads[1].weight).T, **TEACHER)
    want = torch_divergence(*((p, q) if beta == 1 else (q, p)), None if beta in (0, 1) else beta)
    want.sum().backward()
    assert_near(value, want, 1e-5)
    assert_near(grad, exact.grad, 1e-5)


@pytest.mark.parametrize("beta", [1e-6, 1 - 1e-6])
def test_every_back_ends_js_div_is_accurate_near_beta_0_and_1(backend, beta):
    student, teacher = 2 * mx.random.normal((2, 6, 301))
    want = torch_divergence(to_torch(student), to_torch(teacher), beta)
    assert_near(js_div(student, teacher, beta=beta), want, 1e-5)
