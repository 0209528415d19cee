"""Every back end's statistics, divergences and gradients match PyTorch's in float64.

The tests call the methods of `Backend` directly, on extreme rows and on random problems.
"""

import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_xent import backends
from mlx_xent.backends.interface import (
    ABSENT,
    IGNORED,
    INVALID,
    NO_CLASS,
    Pair,
    Rows,
    Side,
    Statistics,
    Terms,
)
from mlx_xent.backends.merge import entropy_parts, merge_statistics

from ..conftest import backends_and_seeds, slow_in_the_simulator
from ..support.compare import ROUNDING, assert_loss, to_numpy
from ..support.reference import restride, to_torch
from ..support.softmax_reference import torch_divergence, torch_entropy, torch_z

INF, NAN, LOWEST = np.inf, np.nan, float(np.finfo(np.float32).min)
DTYPES = [mx.float32, mx.float16, mx.bfloat16]
# Rows of these widths go to a thread, a SIMD group and a threadgroup. The last is also split.
WIDTHS = [11, 1003, 20011]
random_problems = backends_and_seeds((4, 24), simulated=(2, 12))


def put(row, where, value):
    row = row.copy()
    row[where] = value
    return row


# Each case makes a row from a random one, `x`. All of them run as one batch.
ROWS = {
    "random": lambda x: x,
    "uniform": lambda x: 0 * x,
    "confident": lambda x: put(x, 5, 30),
    "rising": lambda x: np.sort(x),
    "falling": lambda x: -np.sort(x),
    "wide": lambda x: 100 * x,
    "offset": lambda x: x + 1e6,
    "equal and huge": lambda x: 0 * x - 1e20,
    "tied": lambda x: put(x, [3, 7, -1], 20),
    "tied with the first": lambda x: put(x, [0, -2], 20),
    "largest last": lambda x: put(x, -1, 20),
    "some -inf": lambda x: put(x, slice(1, None, 3), -INF),
    "-inf, then finite": lambda x: put(x, slice(-3), -INF),
    "finite, then -inf": lambda x: put(x, slice(3, None), -INF),
    "one class left": lambda x: put(0 * x - INF, 5, 2),
    "masked with -1e9": lambda x: put(x, slice(-3), -1e9),
    "masked with the lowest": lambda x: put(x, slice(-3), LOWEST),
    "only the lowest": lambda x: put(0 * x + LOWEST, 0, -INF),
}
NO_SOFTMAX = {
    "NaN": lambda x: put(x, -2, NAN),
    "NaN among -inf": lambda x: put(0 * x - INF, [1, -2], [NAN, 0]),
    "+inf": lambda x: put(x, 2, INF),
    "all -inf": lambda x: 0 * x - INF,
}
# Each case makes a student and a teacher from two random rows.
PAIRS = {
    **{f"both {k}": lambda x, y, f=f: (f(x), f(y)) for k, f in ROWS.items()},
    **{f"student {k}": lambda x, y, f=f: (f(x), y) for k, f in ROWS.items() if "lowest" not in k},
    **{f"teacher {k}": lambda x, y, f=f: (x, f(y)) for k, f in ROWS.items()},
    "flat teacher, confident student": lambda x, y: (put(x, 5, 30), 0 * y),
    "forbidden where p underflows": lambda x, y: (put(x, 1, -INF), put(y, 1, -500)),
    "no class in common": lambda x, y: (put(x, slice(4), -INF), put(y, slice(4, None), -INF)),
    "teacher masks more": lambda x, y: (
        put(x, slice(0, -3, 2), LOWEST),
        put(y, slice(-3), LOWEST),
    ),
}


def batch(cases, classes):
    rng = np.random.default_rng(classes)
    rows = [case(3 * rng.standard_normal(classes)) for case in cases.values()]
    return mx.array(np.array(rows, np.float32))


def assert_rows(got, want, size, names=None):
    """A gradient is right to its dtype's rounding, but for float32 error in terms of `size`."""
    assert got.shape == want.shape
    relative, smallest = ROUNDING[got.dtype]
    got, want = to_numpy(got), want.numpy()
    bound = (relative + 2e-5) * np.abs(want) + 4e-6 * size.detach().numpy() + smallest
    right = ((np.abs(got - want) <= bound) | (np.isnan(got) & np.isnan(want))).all(-1)
    assert right.all(), [names[i] for i in np.flatnonzero(~right)] if names else ~right


# Entropy and argmax


def check_statistics(rows, names=None, together=False):
    """Check the statistics, and the gradient of a random mix of the loss, lse and the entropy."""
    rows = rows._replace(with_entropy=True, with_argmax=True)
    backend, labels = backends.current(), to_torch(rows.labels)
    nll, lse, entropy = mx.random.uniform(0.5, 2, (3, *labels.shape))
    is_target = labels[..., None] == torch.arange(rows.logits.shape[rows.axis])
    coefficients = Terms(nll * (rows.labels >= 0), None, None, lse, -entropy)
    if together:
        found, grad = backend.statistics_and_gradient(rows, coefficients)
    else:
        found = backend.statistics(rows)
        grad = backend.gradient(rows, found, coefficients)

    x = to_torch(mx.moveaxis(rows.logits, rows.axis, -1), grad=True)
    z = torch_z(x, rows.scale, rows.softcap)
    z = z - z.detach().amax(-1, keepdim=True)
    want, counts = torch_entropy(z), labels != IGNORED
    score = torch.where(is_target, z, 0).sum(-1)
    nll, _, _, lse, entropy = map(to_torch, coefficients)
    (counts * ((nll + lse) * z.logsumexp(-1) - nll * score + entropy * want)).sum().backward()

    log_sum, mean = entropy_parts(found)
    assert_loss(log_sum + mean, want * counts)
    size = 10 * abs(rows.scale) * z.softmax(-1).amax(-1, keepdim=True) * counts[..., None]
    assert grad.dtype == rows.logits.dtype
    assert_rows(mx.moveaxis(grad, rows.axis, -1), x.grad, size, names)

    others = torch.where(is_target | ~counts[..., None], -INF, z)
    argmax = torch.where(others.amax(-1) == -INF, NO_CLASS, others.argmax(-1))
    assert found.argmax.dtype == mx.int32
    assert found.argmax.tolist() == argmax.tolist()


@pytest.mark.parametrize("label", [ABSENT, IGNORED, 0, 5])
@pytest.mark.parametrize("classes", WIDTHS)
@slow_in_the_simulator
def test_entropy_argmax_and_gradient_of_extreme_rows_match_float64(backend, classes, label):
    rows = Rows(batch(ROWS, classes), mx.full(len(ROWS), label), axis=1)
    check_statistics(rows, list(ROWS), together=label == 5)


@pytest.mark.parametrize("classes", WIDTHS)
def test_a_row_without_a_softmax_has_nan_statistics_unless_it_is_ignored(backend, classes):
    logits = batch(NO_SOFTMAX | {"invalid": ROWS["random"], "ignored": NO_SOFTMAX["NaN"]}, classes)
    labels = mx.array([ABSENT] * len(NO_SOFTMAX) + [INVALID, IGNORED])
    rows, ones = Rows(logits, labels, 1, with_entropy=True, with_argmax=True), mx.ones(len(labels))
    found, grad = backends.current().statistics_and_gradient(
        rows, Terms(ones, None, None, ones, ones)
    )
    log_sum, mean = entropy_parts(found)
    assert mx.isnan((log_sum + mean)[:-1]).all() and mx.isnan(grad[:-1]).all()
    assert (log_sum + mean)[-1] == 0 and not grad[-1].any()


def test_the_statistics_of_a_rows_parts_merge_into_those_of_the_row(backend):
    logits, labels = batch(ROWS, 3 * 1003), mx.full(len(ROWS), ABSENT)
    rows = Rows(logits, labels, 1, with_entropy=True, with_argmax=True)
    parts = []
    for i, part in enumerate(mx.split(logits, 3, 1)):
        found = backends.current().statistics(rows._replace(logits=part))
        argmax = mx.where(found.argmax == NO_CLASS, NO_CLASS, found.argmax + 1003 * i)
        parts.append(found._replace(argmax=argmax))
    fields = (None if x[0] is None else mx.stack(x) for x in zip(*parts, strict=True))
    whole = merge_statistics(Statistics(*fields))
    log_sum, mean = entropy_parts(whole)
    assert_loss(log_sum + mean, torch_entropy(to_torch(logits)))
    assert whole.argmax.tolist() == to_torch(logits).argmax(-1).tolist()


def random_side(shape, rng):
    logits = mx.array(3 * rng.standard_normal(shape, np.float32)).astype(DTYPES[rng.integers(3)])
    logits = restride(logits, rng) if rng.random() < 0.5 else logits
    return Side(logits, float(rng.choice([1, 1, 0.7, -0.5])), 8.0 if rng.random() < 0.4 else None)


def random_shape(rng):
    return (*rng.integers(1, 5, rng.integers(0, 4)).tolist(), int(2 ** rng.uniform(0, 14.5)))


@random_problems
def test_statistics_of_random_shapes_and_strides_match_float64(backend, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    logits, scale, softcap = random_side(shape, rng)
    labels = rng.integers(shape[-1], size=shape[:-1])
    no_target = rng.choice([ABSENT, IGNORED], shape[:-1])
    labels = np.where(rng.random(shape[:-1]) < 0.3, no_target, labels)
    axis = int(rng.integers(len(shape)))
    rows = Rows(mx.moveaxis(logits, -1, axis), mx.array(labels, mx.int32), axis, scale, softcap)
    check_statistics(rows, together=seed % 2)


# Divergences


def run(pair, cotangent, wanted=(True, True), together=True):
    backend = backends.current()
    if together:
        found, grads = backend.divergence_and_gradient(pair, cotangent, wanted)
    else:
        found = backend.divergence(pair)
        grads = backend.divergence_gradient(pair, found, cotangent, wanted)
    assert found.value.dtype == mx.float32
    return found.value, grads


def check_divergence(pair, names=None, wanted=(True, True), together=True):
    cotangent = mx.random.uniform(0.5, 2, pair.student.logits.shape[:-1])
    value, grads = run(pair, cotangent, wanted, together)

    xs = [to_torch(side.logits, grad=True) for side in pair[:2]]
    zs = [torch_z(x, *side[1:]) for x, side in zip(xs, pair[:2], strict=True)]
    want = torch_divergence(*zs, pair.beta)
    if pair.mask is not None:
        want = torch.where(to_torch(pair.mask) != 0, want, 0)
    want.backward(to_torch(cotangent))
    xs[1].grad[want.isinf()] = NAN
    assert_loss(value, want)
    assert (value >= 0).all()

    largest = functools.reduce(torch.maximum, (z.softmax(-1).amax(-1, keepdim=True) for z in zs))
    # The teacher's gradient is a difference of numbers as large as the value.
    sizes = 2 * largest, 2 * largest * (1 + want[..., None])
    for side, x, grad, size, is_wanted in zip(pair[:2], xs, grads, sizes, wanted, strict=True):
        assert (grad is not None) == is_wanted
        if is_wanted:
            assert grad.dtype == side.logits.dtype
            assert_rows(grad, x.grad, size * abs(side.scale), names)


@pytest.mark.parametrize("beta", [None, pytest.param(0.5, marks=pytest.mark.slow), 0.01])
@pytest.mark.parametrize("classes", WIDTHS)
def test_the_divergence_of_extreme_rows_matches_float64(backend, classes, beta):
    rng = np.random.default_rng(classes)
    rows = np.array([f(*3 * rng.standard_normal((2, classes))) for f in PAIRS.values()], np.float32)
    pair = Pair(Side(mx.array(rows[:, 0])), Side(mx.array(rows[:, 1])), beta=beta)
    check_divergence(pair, list(PAIRS))


@pytest.mark.parametrize("beta", [None, 0.3])
@pytest.mark.parametrize("classes", WIDTHS)
def test_a_row_without_a_softmax_has_a_nan_divergence_and_nan_gradients(backend, classes, beta):
    bad = batch(NO_SOFTMAX, classes)
    good = mx.random.normal(bad.shape)
    good[:, 3] = -INF  # NaN comes before inf
    student, teacher = mx.concatenate([bad, good, bad]), mx.concatenate([good, bad, bad])
    value, grads = run(Pair(Side(student), Side(teacher), beta=beta), mx.ones(len(student)))
    assert all(mx.isnan(x).all() for x in (value, *grads))


@pytest.mark.parametrize("beta", [None, 0.3])
def test_masked_rows_have_zero_divergence_whatever_they_hold(backend, beta):
    bad = batch(NO_SOFTMAX, 1003)
    pair = Pair(Side(bad), Side(bad[::-1]), mx.zeros(len(bad), mx.bool_), beta)
    value, grads = run(pair, mx.full(len(bad), NAN))
    assert all((x == 0).all() for x in (value, *grads))


@pytest.mark.parametrize("beta", [None, 0.3])
@pytest.mark.parametrize("classes", WIDTHS)
def test_a_student_equal_to_its_teacher_has_exactly_zero_divergence(backend, classes, beta):
    logits = batch(ROWS, classes)
    pairs = [Pair(Side(logits), Side(logits), beta=beta)]
    if classes == WIDTHS[-1]:  # in another dtype and at another alignment
        half = batch({k: f for k, f in ROWS.items() if "lowest" not in k}, classes)
        half = half.astype(mx.bfloat16)
        shifted = mx.pad(half.astype(mx.float32), [(0, 0), (1, 0)])[:, 1:]
        pairs.append(Pair(Side(half, 0.7, 30.0), Side(shifted, 0.7, 30.0), beta=beta))
    for pair in pairs:
        value, grads = run(pair, mx.full(len(pair.student.logits), 0.3))
        assert all((x == 0).all() for x in (value, *grads))


@pytest.mark.parametrize("beta", [None, 0.5, pytest.param(0.1, marks=pytest.mark.slow)])
@slow_in_the_simulator
def test_a_small_divergence_keeps_its_digits(backend, beta):
    """Students at a KL of 1e-4, from flat to confident teachers, with and without an offset."""
    rng, students, teachers = np.random.default_rng(0), [], []
    for width, peak, offset in itertools.product([0, 1, 3, 6], [0, 14, 19], [0, 1000]):
        teacher, noise = rng.standard_normal((2, 128256))
        teacher = put(width * teacher, 77, peak)
        p = torch.tensor(teacher).softmax(-1).numpy()
        students.append(teacher + noise * (2e-4 / (p @ (noise - p @ noise) ** 2)) ** 0.5 + offset)
        teachers.append(teacher - offset)
    students.append(put(0 * teacher, 77, 2.8))  # the maxima differ, though little else does
    teachers.append(0 * teacher)
    student, teacher = (mx.array(np.array(x, np.float32)) for x in (students, teachers))
    kl = torch_divergence(to_torch(student), to_torch(teacher))
    assert ((kl > 0.7e-4) & (kl < 1.3e-4)).all()

    value, _ = run(Pair(Side(student), Side(teacher), beta=beta), mx.ones(len(student)))
    assert_loss(value, torch_divergence(to_torch(student), to_torch(teacher), beta), 0.01, 0)


@random_problems
def test_divergences_of_random_shapes_and_strides_match_float64(backend, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    mask = mx.array(np.array(rng.random(shape[:-1]) < 0.7)) if rng.random() < 0.5 else None
    beta = float(rng.uniform(0.05, 0.95)) if seed % 2 else None
    pair = Pair(random_side(shape, rng), random_side(shape, rng), mask, beta)
    wanted = [(True, False), (False, True), (True, True)][seed % 3]
    check_divergence(pair, wanted=wanted, together=seed % 4 > 1)
