"""The C++ back end matches PyTorch in float64 on the paths that no other back end has.

Those are its loops for each memory layout and dtype, its threads, and its primitives in MLX.
"""

import dataclasses
import io
import math
import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_xent import cross_entropy
from mlx_xent.backends import cpu
from mlx_xent.backends.interface import (
    ABSENT,
    IGNORED,
    INVALID,
    NO_CLASS,
    Formula,
    Pair,
    Rows,
    Side,
    Statistics,
    Terms,
    accumulator,
)

from ..support.compare import to_numpy
from ..support.memory import settled_memory
from ..support.reference import every_option, loss_and_gradient, to_torch, torch_loss, torch_options
from ..support.softmax_reference import torch_divergence, torch_entropy, torch_z

FLOATS = [mx.float32, mx.float16, mx.bfloat16, mx.float64]
OPTIONS = {
    "plain": {},
    "smoothing": {"mix": True},
    "class weights": {"mix": True, "class_weights": True, "scale": 0.7},
    "all": {"mix": True, "class_weights": True, "probabilities": True, "scale": 1.3, "softcap": 4},
    "entropy": {"with_entropy": True, "with_argmax": True, "scale": -0.5},
}

# The stored shape, the view of it that holds the logits, and their class axis.
LAYOUTS = {
    "one row": ((77,), lambda x: x, 0),
    "short rows": ((1003, 10), lambda x: x, 1),
    "short rows of several vectors": ((300, 101), lambda x: x, 1),
    "sliced short rows": ((5, 70, 40), lambda x: x[:, 1:, 2:-1], 2),
    "many long rows": ((300, 131), lambda x: x, 1),
    "several tiles": ((9, 2500), lambda x: x, 1),
    "split rows": ((6, 70001), lambda x: x, 1),
    "images": ((3, 21, 9, 13), lambda x: x, 1),
    "short runs": ((70, 5, 3), lambda x: x, 1),
    "strided classes": ((4, 1100, 3), lambda x: x, 1),
    "split band": ((1100, 270), lambda x: x, 0),
    "transposed": ((90, 140), lambda x: x.T, 1),
    "transposed, classes first": ((40, 300), lambda x: x.T, 0),
    "sliced": ((3, 8, 260), lambda x: x[:, :-1, 3:250:2], 2),
    "reversed": ((12, 1300), lambda x: x[::-1, ::-1], 1),
    "reversed images": ((2, 18, 7, 20), lambda x: x[::-1, ::-1, 1:, ::-2], 1),
    "broadcast rows": ((1, 130), lambda x: mx.broadcast_to(x, (11, 130)), 1),
    "broadcast classes": ((11, 1), lambda x: mx.broadcast_to(x, (11, 130)), 1),
}


@pytest.fixture(scope="module")
def backend():
    return cpu.load()


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def array(values, dtype):
    return mx.array(np.asarray(values, np.float64), mx.float64).astype(dtype)


def problem(shape, view=lambda x: x, axis=-1, dtype=mx.float32, **options):
    """Random rows with every kind of label, and coefficients for them."""
    random, wide = np.random.default_rng(0), accumulator(dtype)
    logits = view(array(3 * random.normal(size=shape), dtype))
    axis %= logits.ndim
    classes, row_shape = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    labels = np.array(random.integers(classes, size=row_shape), np.int32)
    for start, label in enumerate([classes - 1, IGNORED, ABSENT, INVALID, 0]):
        labels.reshape(-1)[start::13] = label

    optional = {
        "mix": array([0.9, 0.1], wide) / classes,
        "probabilities": view(array(random.random(shape), dtype)),
        "class_weights": array(random.random(2 * classes), wide)[::-2],
    }
    rows = Rows(
        logits, mx.array(labels), axis, **{k: optional.get(k, v) for k, v in options.items()}
    )
    nll, spread, lse_squared = (array(random.random(row_shape), wide) for _ in range(3))
    if rows.with_entropy:
        return rows, Terms(nll, None, None, spread, -lse_squared / 4)
    if rows.mix is None:
        return rows, Terms(nll, None, None)
    return rows, Terms(nll, spread, lse_squared / 20)


def reference(rows, coefficients):
    """The statistics from their definitions, and the gradient from autograd."""

    def tensor(x, missing=None):
        return missing if x is None else torch.from_numpy(to_numpy(x))

    def classes_last(x):
        return torch.zeros(()) if x is None else tensor(x).movedim(rows.axis, -1)

    x = classes_last(rows.logits).requires_grad_()
    labels = torch.from_numpy(np.array(rows.labels))
    z = torch_z(x, rows.scale, rows.softcap)
    is_target = labels[..., None] == torch.arange(z.shape[-1])
    left_out = is_target | (labels < ABSENT)[..., None]
    keep, uniform = tensor(rows.mix, (0, 0))
    q = tensor(rows.class_weights, 1) * (keep * classes_last(rows.probabilities).double() + uniform)
    q = torch.where(left_out, 0, q)

    others = torch.where(left_out, -math.inf, z)
    top = others.amax(-1).clamp(min=mx.finfo(accumulator(rows.logits.dtype)).min)
    score, lse = torch.where(is_target, z, 0).sum(-1), z.logsumexp(-1)
    statistics = [
        top,
        (others - top[..., None]).logsumexp(-1),
        score.masked_fill(labels == ABSENT, -math.inf).masked_fill(labels == INVALID, math.nan),
        (q * (top[..., None] - z)).sum(-1),
        q.sum(-1),
        ((others - top[..., None]).exp() * (top[..., None] - z)).nansum(-1),
        others.argmax(-1).masked_fill(left_out.all(-1), NO_CLASS),
    ]
    terms = [lse - score, (q * (lse[..., None] - z)).sum(-1), lse**2, lse, torch_entropy(z)]
    sum((tensor(c, 0) * t).sum() for c, t in zip(coefficients, terms, strict=True)).backward()
    x.grad[labels == IGNORED] = 0
    x.grad[labels == INVALID] = math.nan
    asked = [True] * 3 + [rows.mix is not None] * 2 + [rows.with_entropy, rows.with_argmax]
    statistics = [s.detach().numpy() if a else None for s, a in zip(statistics, asked, strict=True)]
    return Statistics(*statistics), x.grad.movedim(-1, rows.axis).numpy()


def run(backend, rows, coefficients):
    statistics = backend.statistics(rows)
    return statistics, backend.gradient(rows, statistics, coefficients)


def check(backend, rows, coefficients):
    statistics, gradient = run(backend, rows, coefficients)
    expected, expected_gradient = reference(rows, coefficients)
    dtype = rows.logits.dtype
    tolerance = 1e-13 if dtype == mx.float64 else 2e-6
    for name, got, want in zip(Statistics._fields, statistics, expected, strict=True):
        if want is None:
            assert got is None
        elif name == "argmax":
            assert got.tolist() == want.tolist()
        else:
            assert (got.dtype, got.shape) == (accumulator(dtype), rows.labels.shape)
            np.testing.assert_allclose(to_numpy(got), want, tolerance, tolerance, err_msg=name)

    assert (gradient.dtype, gradient.shape) == (dtype, rows.logits.shape)
    # Terms of about 1 / classes cancel, and the result is then rounded to its dtype.
    rtol = 5 * tolerance + mx.finfo(dtype).eps / 2
    atol = tolerance / rows.logits.shape[rows.axis] + (2**-25 if dtype == mx.float16 else 0)
    np.testing.assert_allclose(to_numpy(gradient), expected_gradient, rtol, atol)


def results(backend, rows, coefficients):
    statistics, gradient = run(backend, rows, coefficients)
    return [x for x in (*statistics, gradient) if x is not None]


def assert_identical(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(to_numpy(a), to_numpy(b))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_statistics_and_gradient_match_float64_in_every_layout(backend, layout, options):
    check(backend, *problem(*LAYOUTS[layout], **OPTIONS[options]))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_and_double_logits_match_float64_in_every_layout(backend, layout, dtype):
    for options in "all", "entropy":
        check(backend, *problem(*LAYOUTS[layout], dtype, **OPTIONS[options]))


def pair_of(shape, view=lambda x: x, axis=-1, dtypes=(mx.float32, mx.bfloat16), beta=None):
    """The student has the layout, and the teacher is contiguous."""
    random = np.random.default_rng(0)
    student = mx.moveaxis(view(array(3 * random.normal(size=shape), dtypes[0])), axis, -1)
    teacher = array(3 * random.normal(size=student.shape), dtypes[1])
    mask = mx.array(np.arange(student[..., 0].size).reshape(student.shape[:-1]) % 5 != 1)
    return Pair(Side(student, 0.5, 4.0), Side(teacher, -1.0), mask, beta)


def divergence_results(backend, pair):
    found, gradients = backend.divergence_and_gradient(pair, mx.array(1.0), (True, True))
    return found.value, *gradients


def divergence_reference(pair):
    xs = [torch.from_numpy(to_numpy(side.logits)).requires_grad_() for side in pair[:2]]
    zs = [torch_z(x, *side[1:]) for x, side in zip(xs, pair[:2], strict=True)]
    value = torch_divergence(*zs, pair.beta)
    value = value if pair.mask is None else value * torch.from_numpy(np.array(pair.mask))
    value.sum().backward()
    return [x.detach().numpy() for x in (value, xs[0].grad, xs[1].grad)]


@pytest.mark.parametrize("beta", [None, 0.9])
@pytest.mark.parametrize("dtypes", [(mx.float32, mx.bfloat16), (mx.float16, mx.float64)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_divergences_of_mixed_dtypes_match_float64_in_every_layout(backend, layout, dtypes, beta):
    pair = pair_of(*LAYOUTS[layout], dtypes, beta)
    wide = accumulator(*dtypes)
    tolerance = 1e-13 if wide == mx.float64 else 2e-6
    found, expected = divergence_results(backend, pair), divergence_reference(pair)
    for got, want, dtype in zip(found, expected, (wide, *dtypes), strict=True):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        # A gradient is a difference of terms as large as its largest.
        atol = tolerance * np.abs(want).max() + (2**-25 if dtype == mx.float16 else 0)
        np.testing.assert_allclose(to_numpy(got), want, tolerance + mx.finfo(dtype).eps / 2, atol)


@pytest.mark.parametrize("classes", [20, 128256])
def test_a_kl_that_would_cancel_or_overflow_in_one_scan_is_still_right(backend, classes):
    random = np.random.default_rng(0)
    student, teacher = np.zeros((2, 4, classes))
    student[0, 7] = math.log(1 + classes / 1000)  # the maxima differ, though little else does
    student[1] = 1e-3 * random.normal(size=classes)
    student[2, 1::2] = np.finfo(np.float32).min
    student[3] = random.normal(size=classes)  # needs no second scan
    pair = Pair(Side(array(student, mx.float32)), Side(array(teacher, mx.float32)))
    want = divergence_reference(pair)[0]
    np.testing.assert_allclose(to_numpy(backend.divergence(pair).value), want, 1e-3)


@pytest.mark.parametrize("axis", [0, 1])
def test_sizes_around_a_vector_a_tile_and_a_band_match_float64(backend, axis):
    for size in [
        1,
        2,
        *(n + d for n in (4, 8, 16, 32, 48, 128, 256, 512, 1024) for d in (-1, 0, 1)),
    ]:
        check(backend, *problem((size, 19), axis=axis, **OPTIONS["smoothing"]))
        check(backend, *problem((19, size), axis=axis, **OPTIONS["smoothing"]))


@pytest.mark.parametrize("probabilities", FLOATS, ids=str)
@pytest.mark.parametrize("logits", [mx.bfloat16, mx.float64], ids=str)
def test_probabilities_have_their_own_dtype_and_strides(backend, logits, probabilities):
    rows, coefficients = problem((20, 150), dtype=logits, **OPTIONS["all"])
    transposed = mx.contiguous(rows.probabilities.T).astype(probabilities).T
    check(backend, rows._replace(probabilities=transposed), coefficients)


@pytest.mark.parametrize("classes", [7, 70])
def test_labels_and_coefficients_may_be_strided_broadcast_or_missing(backend, classes):
    rows, (nll, spread, *_) = problem((30, 20, classes), **OPTIONS["smoothing"])
    rows = rows._replace(labels=mx.contiguous(rows.labels.T).T[::-1])
    check(backend, rows, Terms(mx.broadcast_to(nll[:, :1], nll.shape), spread[::-1, ::-1], None))
    check(backend, rows, Terms(None, None, mx.array(0.01)))


@pytest.mark.parametrize("shape, axis", [((5, 262144), 1), ((65536, 8), 0), ((1, 1 << 22), 1)])
def test_long_sums_keep_their_digits(backend, shape, axis):
    """Nearly equal terms bias a running sum, and a rising row moves its maximum at every step."""
    rows, _ = problem(shape, axis=axis, mix=True)
    ramp = array(1000 + np.linspace(0, 0.5, shape[axis]), mx.float32)
    rows = rows._replace(logits=mx.broadcast_to(mx.expand_dims(ramp, 1 - axis), shape))
    rows = rows._replace(logits=mx.contiguous(rows.logits))
    got, (want, _) = backend.statistics(rows), reference(rows, Terms(None, None, None))
    np.testing.assert_allclose(np.exp(to_numpy(got.log_sum)), np.exp(want.log_sum), rtol=1e-6)
    np.testing.assert_allclose(to_numpy(got.qz_sum), want.qz_sum, rtol=1e-6)
    np.testing.assert_allclose(to_numpy(got.q_sum), want.q_sum, rtol=1e-6)


@pytest.mark.parametrize("classes", [5, 3000])
def test_the_scaled_maximum_cancels_exactly(backend, classes):
    logits, labels = mx.full((20, classes), 1.2345e20), mx.zeros(20, mx.int32)
    rows = Rows(logits, labels, 1, scale=0.7, mix=mx.array([0.0, 1.0]))
    statistics, gradient = run(backend, rows, Terms(mx.array(1.0), None, None))
    np.testing.assert_allclose(statistics.log_sum, math.log(classes - 1), rtol=1e-6)
    np.testing.assert_array_equal(statistics.qz_sum, 0)
    np.testing.assert_allclose(gradient[:, 1:], 0.7 / classes, rtol=2e-6)


@pytest.mark.parametrize("shape, axis", [((6, 40), 1), ((6, 70001), 1), ((9000, 8), 0)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_infinite_and_nan_logits_give_the_statistics_that_the_interface_defines(
    backend, shape, axis, dtype
):
    classes, count = shape[axis], shape[1 - axis]
    x, weights = np.zeros((count, classes)), np.ones(classes)
    x[0, 2:], weights[2:] = -np.inf, 0  # whole lanes, tiles and chunks are empty
    x[1, 1:] = -np.inf
    x[2, -1], x[3, -1], x[4, 0], x[5] = np.nan, np.inf, np.inf, np.nan
    labels = mx.array([0] * 5 + [IGNORED] * (count - 5))
    wide = accumulator(dtype)
    logits = mx.contiguous(mx.moveaxis(array(x, dtype), 1, axis))
    rows = Rows(logits, labels, axis, mix=array([0, 1], wide), class_weights=array(weights, wide))
    statistics, gradient = run(backend, rows, Terms(array(1, wide), None, None))

    top, log_sum, score, qz_sum = (to_numpy(s) for s in statistics[:4])
    np.testing.assert_array_equal(top[[0, 1, 5]], [0, mx.finfo(wide).min, mx.finfo(wide).min])
    np.testing.assert_array_equal(log_sum[[0, 1, 2, 3, 5]], [0, -np.inf, np.nan, np.nan, -np.inf])
    np.testing.assert_array_equal(score[:6], [0, 0, 0, 0, np.nan, 0])
    np.testing.assert_array_equal(qz_sum[[0, 1, 5]], [0, np.inf, 0])
    expected = np.zeros_like(x)
    expected[0, :2], expected[2:5] = [-0.5, 0.5], np.nan
    np.testing.assert_array_equal(np.moveaxis(to_numpy(gradient), axis, 1), expected)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # signalling NaNs
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_is_loaded_exactly_and_stored_rounded_to_even(backend, dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    values = torch.from_numpy(bits.view(np.int16)).view(getattr(torch, dtype)).double().numpy()
    logits = mx.array(bits).view(getattr(mx, dtype))[:, None]
    score = backend.statistics(Rows(logits, mx.zeros(bits.shape, mx.int32), 1)).score
    np.testing.assert_array_equal(to_numpy(score), np.where(values == np.inf, np.nan, values))

    # A lone class that is not the target has its row's coefficient for a gradient.
    finite = np.unique(values[np.isfinite(values)])
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    beside = [np.nextafter(ties, limit) for limit in (-np.inf, np.inf)]
    wanted = np.concatenate([finite, ties, *beside, [65519, 65520, -3.4e38]], dtype=np.float32)
    rows = Rows(mx.zeros((wanted.size, 1), logits.dtype), mx.full(wanted.size, ABSENT), 1)
    _, gradient = run(backend, rows, Terms(mx.array(wanted), None, None))
    expected = torch.from_numpy(wanted).to(getattr(torch, dtype)).double()
    np.testing.assert_array_equal(to_numpy(gradient)[:, 0], expected)


@pytest.mark.parametrize("classes", [12, 300])
def test_a_shard_gets_its_part_of_the_gradient(backend, classes):
    rows, coefficients = problem((40, classes), mix=True, scale=0.7)
    start = classes // 3
    labels = mx.where(rows.labels < 0, rows.labels, mx.maximum(rows.labels - start, ABSENT))
    shard = rows._replace(logits=rows.logits[:, start:], labels=labels)
    gradient = backend.gradient(shard, backend.statistics(rows), coefficients)
    expected = reference(rows, coefficients)[1][:, start:]
    np.testing.assert_allclose(to_numpy(gradient), expected, 1e-5, 2e-6 / classes)


@pytest.mark.parametrize("shape, axis", [((600, 10), 1), ((5, 3000), 1), ((40, 600), 0)])
def test_a_batch_of_only_ignored_and_invalid_rows_matches_the_reference(backend, shape, axis):
    rows, coefficients = problem(shape, axis=axis, **OPTIONS["all"])
    labels = mx.where(rows.labels == INVALID, INVALID, IGNORED)
    check(backend, rows._replace(labels=labels), coefficients)


@pytest.mark.parametrize(
    "shape, axis", [((1, 1 << 20), 1), ((700, 1500), 1), ((100000, 10), 1), ((3500, 300), 0)]
)
def test_results_do_not_depend_on_the_thread_count(backend, shape, axis):
    case = problem(shape, axis=axis, **OPTIONS["class weights"] | OPTIONS["entropy"])
    kl = pair_of(shape, axis=axis)

    def everything(threads):
        threaded = dataclasses.replace(backend, threads=threads)
        pairs = [divergence_results(threaded, kl._replace(beta=beta)) for beta in (None, 0.5)]
        mean = Formula("mean", IGNORED, True, 0.9, 0.01, None, case[0].class_weights)
        return [*results(threaded, *case), *pairs[0], *pairs[1], *threaded.loss(case[0], mean)]

    one = everything(1)
    for threads in 2, 7:
        assert_identical(everything(threads), one)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float64], ids=str)
@pytest.mark.parametrize(
    "layout", ["one row", "short rows", "many long rows", "split rows", "images", "split band"]
)
def test_the_whole_loss_runs_in_the_kernels_and_matches_float64(
    layout, dtype, reduction, monkeypatch
):
    monkeypatch.delenv("MLX_XENT_BACKEND", raising=False)
    logits, labels, axis = problem(*LAYOUTS[layout], dtype)[0][:3]
    targets = mx.where(labels < 0, 255, labels % 255).astype(mx.uint8)
    mx.eval(targets)
    options = every_option(labels.size, logits.shape[axis])
    options["weights"] = options["weights"][::-1].reshape(labels.shape)
    options["class_weights"] = options["class_weights"][::-1]
    options |= {"axis": axis, "ignore_index": 255, "reduction": reduction}
    loss, gradient = loss_and_gradient(lambda x: cross_entropy(x, targets, **options), logits)
    mx.export_to_dot(graph := io.StringIO(), loss, gradient)
    # In MLX's ops, the formula selects by label.
    assert "CrossEntropyGradient" in graph.getvalue() and "Select" not in graph.getvalue()

    exact = to_torch(logits, grad=True)
    want = torch_loss(exact, to_torch(targets), **torch_options(options))
    want.sum().backward()
    tolerance = 1e-13 if dtype == mx.float64 else 2e-6
    assert (loss.dtype, loss.shape) == (dtype, want.shape)
    np.testing.assert_allclose(to_numpy(loss), want.detach(), tolerance)
    np.testing.assert_allclose(
        to_numpy(gradient), exact.grad, 0, tolerance * exact.grad.abs().max().item()
    )


def test_streams_that_run_the_kernels_at_once_get_identical_results(backend):
    case = problem((64, 8192), **OPTIONS["smoothing"])
    threaded, outputs = dataclasses.replace(backend, threads=3), []
    for _ in range(3):
        with mx.stream(mx.new_stream(mx.cpu)):
            outputs.append(results(threaded, *case))
    mx.eval(outputs)
    for output in outputs:
        assert_identical(output, results(backend, *case))


def test_a_forked_child_can_use_the_kernels():
    script = """
import os, signal, mlx.core as mx
from mlx_xent.backends import cpu
from mlx_xent.backends.interface import Rows

def top():
    with mx.stream(mx.new_stream(mx.cpu)):  # a stream's own thread does not survive a fork
        rows = Rows(mx.ones((64, 8192)), mx.zeros(64, mx.int32), 1)
        return cpu.load().statistics(rows).max.tolist()

top()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(top() != [1] * 64)
assert os.wait()[1] == 0
"""
    if mx.is_available(mx.gpu):
        pytest.skip("a process with a GPU context cannot fork")
    environment = os.environ | {"MLX_XENT_THREADS": "3"}
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)


def test_nothing_as_large_as_the_logits_is_copied(backend):
    rows, coefficients = problem((4, 500, 30, 30), lambda x: x[:, ::-1, 1:], 1, **OPTIONS["all"])
    mx.eval(rows, coefficients)
    before = to_numpy(rows.logits)
    start = settled_memory()
    mx.reset_peak_memory()
    mx.eval(run(backend, rows, coefficients))
    assert rows.logits.nbytes <= mx.get_peak_memory() - start < 1.05 * rows.logits.nbytes
    np.testing.assert_array_equal(to_numpy(rows.logits), before)


@pytest.mark.slow
def test_offsets_beyond_32_bits_reach_the_last_row(backend):
    count, classes = 8200, 1 << 18
    logits = mx.broadcast_to(mx.zeros(classes, mx.bfloat16), (count, classes))
    rows = Rows(logits, mx.arange(count), 1)
    _, gradient = run(backend, rows, Terms(mx.array(1.0), None, None))
    expected = np.where(np.arange(classes) == count - 1, -1, 1 / classes)
    np.testing.assert_array_equal(to_numpy(gradient[-1]), expected)
    # The gradient is an input of that size too.
    np.testing.assert_array_equal(backend.statistics(rows._replace(logits=gradient)).score, -1)


def test_compile_does_not_merge_calls_that_differ(backend):
    rows, (nll, *_) = problem((9, 9))

    def variants(logits):
        base = rows._replace(logits=logits)
        changes = [{}, {"scale": 2.0}, {"softcap": 1.0}, {"softcap": 2.0}, {"axis": 0}]
        outputs = [backend.statistics(base._replace(**change)).log_sum for change in changes]
        statistics = backend.statistics(base)
        terms = [Terms(nll, None, None), Terms(None, None, nll)]
        return outputs + [backend.gradient(base, statistics, t) for t in terms]

    assert_identical(mx.compile(variants)(rows.logits), variants(rows.logits))


@pytest.mark.parametrize("mapped, axis", [("logits", 1), ("labels", 0)])
def test_vmap_of_a_kernel_traces_but_raises_when_it_is_evaluated(backend, mapped, axis):
    rows, coefficients = problem((4, 6))
    batch = mx.stack([getattr(rows, mapped)] * 3, axis)
    outputs = mx.vmap(lambda x: results(backend, rows._replace(**{mapped: x}), coefficients), axis)(
        batch
    )
    assert [x.shape for x in outputs] == [(3, 4)] * 3 + [(3, 4, 6)]
    with pytest.raises(RuntimeError, match="no vmap rule"):
        mx.eval(outputs)


@pytest.mark.parametrize(
    "change",
    [
        {"axis": 2},
        {"labels": mx.zeros(5, mx.int32)},
        {"labels": mx.zeros(4, mx.int8)},
        {"logits": mx.zeros((4, 0))},
        {"logits": mx.zeros((4, 6), mx.int8)},
        {"mix": mx.ones(2), "class_weights": mx.ones(5)},
    ],
)
def test_arguments_that_would_be_indexed_out_of_bounds_are_refused(backend, change):
    with pytest.raises(ValueError):
        backend.statistics(problem((4, 6))[0]._replace(**change))


def test_the_thread_count_follows_the_environment_or_else_the_affinity(monkeypatch):
    monkeypatch.setenv("MLX_XENT_THREADS", "5")
    assert cpu.load().threads == 5
    for setting in ("0", "-1", "many"):
        monkeypatch.setenv("MLX_XENT_THREADS", setting)
        with pytest.raises(RuntimeError, match="MLX_XENT_THREADS"):
            cpu.load()
    monkeypatch.delenv("MLX_XENT_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 9}, raising=False)
    assert cpu.load().threads == 3
