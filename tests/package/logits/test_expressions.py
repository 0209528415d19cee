"""Tests that seeded random chains of ops give on a `Logits` what they give on stored logits."""

import copy
import operator
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_xent
from mlx_xent import Logits

from ..support.compare import to_numpy
from ..support.enabled import enabled
from ..support.seeds import seeds

ROWS, SIZE, CLASSES = (2, 3, 4), 8, 24
TOLERANCE = {mx.float32: 1e-5, mx.bfloat16: 2**-6}
# MLX 0.32.2 has a wrong gradient for a strided slice of one element, so it is no reference for it.
STRIDE = -2 if mx.grad(lambda x: x[::-2].sum())(mx.ones(1)).item() else 1


class Chain:
    """Draws each op from a seed, so it draws the same for arrays of the same shapes."""

    def __init__(self, seed, gain, dtype, has_hooks):
        self.has_hooks = has_hooks
        self.rng, self.gain, self.dtype = np.random.default_rng(seed), gain, dtype

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def operand(self, z):
        """A number, or an array that broadcasts to `z`, or beyond it."""
        shape = [n if self.rng.random() < 0.5 else 1 for n in z.shape]
        shape = self.choose(None, [], shape, shape, shape[-1:], [*z.shape[:-1], 1], [2, *shape])
        if shape is None:
            return self.choose(2, 0.7, -1.5, np.float32(1.25))
        values = mx.array(self.rng.uniform(0.5, 1.5, shape).astype(np.float32)) * self.gain
        return values.astype(self.choose(z.dtype, z.dtype, mx.float32))

    def item(self, n):
        first, ids = int(self.rng.integers(-n, n)), self.rng.integers(-n, n, 2)
        slices = np.s_[:], np.s_[:], np.s_[: n // 2 + 1], np.s_[first:], np.s_[::STRIDE]
        arrays = mx.array(first), mx.array(ids), ids.tolist(), mx.array(ids[:, None])
        return self.choose(*slices, first, *arrays)

    def index(self, z):
        items = [self.item(n) for n in z.shape]
        kept = int(self.rng.integers(1, z.ndim + 1))
        items = self.choose(
            items[:kept], [..., *items[-kept:]], items[:-1] or items, [..., items[-1]]
        )
        if self.rng.random() < 0.2:
            items.insert(int(self.rng.integers(len(items) + 1)), None)
        return tuple(items)

    def arithmetic(self, z, earlier):
        others = [x for x in earlier if x.shape == z.shape]
        other = self.choose(self.operand(z), self.operand(z), self.choose(*others))
        op = self.choose(operator.add, operator.sub, operator.mul)
        if self.rng.random() < 0.3:
            return z / self.operand(z)
        return (
            op(z, other)
            if isinstance(other, np.generic)
            else self.choose(op(z, other), op(other, z))
        )

    def in_place(self, z, _):
        alias, other = z, self.operand(z)
        self.choose(operator.iadd, operator.isub, operator.imul, operator.itruediv)(z, other)
        if isinstance(other, mx.array):
            other *= 3  # which must not reach the result
        return alias

    def assigned(self, z, _):
        stop = int(self.rng.integers(z.shape[-1]))
        z[self.choose(np.s_[..., :stop], np.s_[..., stop], 0)] = self.choose(0, -2.5, self.gain)
        return z

    def reshaped(self, z, _):
        k = self.choose(*(k for k in (1, 2, 3, 4) if z.shape[-1] % k == 0))
        ways = [
            lambda: z.reshape(-1, z.shape[-1]),
            lambda: z.reshape(*z.shape[:-1], k, -1),
            lambda: z.reshape(-1, z.shape[-1] // k),
            lambda: z.flatten(0, max(z.ndim - 2, 0)),
            lambda: z.flatten(max(z.ndim - 2, 0)),
            lambda: z.squeeze(),
            lambda: z.split(k, axis=-1)[-1],
            lambda: z.split([1], axis=0)[0],
            lambda: list(z)[-1],
        ]
        return self.choose(*ways)()

    def unary(self, z, _):
        ways = [
            lambda: z.astype(self.choose(mx.float32, mx.float32, self.dtype)),
            lambda: -z,
            lambda: (z / 8).sin(),
            lambda: (z.square() + 1).log(),
            lambda: z - z.logsumexp(-1, keepdims=True),
            lambda: z - z.mean(0),
            lambda: z - z[:1],
            lambda: copy.copy(z),
            lambda: mx.tanh(z),
            lambda: z.swapaxes(0, -1),
        ]
        return self.choose(*ways)()

    def function(self, z, earlier):
        """One of MLX's. Comparisons and maxima follow the rounding, so they come after a cast."""
        axis, ids = self.choose(-1, -1, z.ndim - 1, 0), self.ids(z, self.choose(1, 1, 3))
        other = self.choose(*(x for x in earlier if x.shape == z.shape))
        mask = mx.array(self.rng.random((*z.shape[:-1], self.choose(1, z.shape[-1]))) < 0.7)
        ways = [
            lambda: nn.log_softmax(z, axis),
            lambda: nn.log_softmax(z),
            lambda: mx.softmax(z, axis=axis, precise=self.choose(False, True)),
            lambda: nn.softmax(z),
            lambda: mx.where(mask, z, self.choose(0, other, self.gain)),
            lambda: z - mx.stop_gradient(mx.max(z, axis, keepdims=True)),
            lambda: z - mx.logsumexp(other, axis=axis, keepdims=True),
            lambda: mx.stop_gradient(z) + other / 2,
            lambda: mx.where(mx.isfinite(z) & (z < 1e9), z, 0),
            lambda: mx.logaddexp(z, self.operand(z)),
            lambda: mx.take_along_axis(z, ids, axis=-1),
            lambda: mx.take_along_axis(z, ids[:1, ..., :1] % len(z), 0) if z.ndim > 1 else z,
            lambda: mx.checkpoint(lambda x, g: x * g)(z, self.gain),
        ]
        return self.choose(*ways)()

    def ids(self, z, k):
        classes = z.shape[-1]
        return mx.array(self.rng.integers(-classes, classes, (*z.shape[:-1], k)).astype(np.int32))

    def targets(self, z):
        """MLX's CUDA kernel does not wrap a negative one."""
        ids = self.ids(z, 1)[..., 0]
        return ids % z.shape[-1] if mx.default_device() == mx.gpu else ids

    def merged(self, z, earlier):
        """Reads of the same rows, and what people make of them."""
        other, keep = self.choose(*(x for x in earlier if x.shape == z.shape)), self.choose(0, 1)

        def part(x):
            ways = [
                lambda: mx.logsumexp(x, -1, keepdims=True),
                lambda: mx.log(mx.exp(x - x.max(-1, keepdims=True)).sum(-1))[..., None],
                lambda: mx.take_along_axis(x, self.ids(x, 1), -1),
                lambda: mx.take_along_axis(x, self.ids(x, 2), -1) if keep else x[..., :1],
                lambda: mx.expand_dims(x[..., -1], -1),
                lambda: x.mean(-1, keepdims=True).astype(mx.float32),
                lambda: nn.losses.cross_entropy(x, self.targets(x))[..., None],
            ]
            y = self.choose(*ways)()
            return y if keep else self.choose(lambda: y.squeeze(-1), lambda: y[..., 0])()

        y = part(z)
        for _ in range(self.rng.integers(1, 4)):
            x = self.choose(part(z), part(other), self.operand(y) if y.ndim else 2)
            if np.shape(x) == y.shape and self.rng.random() < 0.3:
                y -= x
            else:
                y = self.choose(y - x, y + x / 2, mx.stop_gradient(y) / 8 * x)
        if keep:
            mean = mx.mean(y, axis=(0, y.ndim - 1) if y.ndim > 1 else 0)
            y = self.choose(y, y.sum(-1), mean, y[..., 0] - y[..., -1] / 2, y[..., -1:] * y)
        return y

    def indexed(self, z, _):
        return z[self.index(z)]

    def read(self, z):
        ids = mx.array(self.rng.integers(z.shape[-1], size=z.shape[:-1]).astype(np.int32))
        axis, keepdims = self.choose(-1, -1, z.ndim - 1, 0, None), self.choose(False, True)
        ways = [
            lambda: getattr(z, self.choose("sum", "mean", "logsumexp"))(axis, keepdims=keepdims),
            lambda: z.max(-1) if z.dtype == mx.float32 else z.mean(),  # ties follow the rounding
            lambda: mlx_xent.cross_entropy(z, ids, reduction=self.choose("none", "mean")),
            lambda: mlx_xent.nll_loss(z, ids),
            lambda: mlx_xent.token_stats(z, ids).entropy,
            lambda: mlx_xent.take(z, ids[..., None]),
            lambda: mlx_xent.kl_div(z, z * 0.5, reduction=self.choose("none", "sum")),
            lambda: mlx_xent.map_logits(lambda x: (x * x).mean(-1), z),
            lambda: z[..., 0],
            lambda: z,
        ]
        return self.choose(*ways)()

    def run(self, z):
        """A weighted sum of a few reads of the arrays on the way, and those reads."""
        arrays = [z]
        steps = self.arithmetic, self.in_place, self.assigned, self.reshaped, self.unary
        steps += (self.function,) * 4 * self.has_hooks
        for _ in range(self.rng.integers(1, 7)):
            z = self.choose(*steps, self.indexed, self.indexed)(arrays[-1], arrays)
            arrays += [z] * bool(z.ndim and z.size)
        reads = [self.read(x) for x in (arrays[-1], self.choose(*arrays), self.choose(*arrays))]
        reads = [self.merged(arrays[-1], arrays), *reads] if self.has_hooks else reads
        reads = reads[: self.rng.integers(1, 4)]
        weights = [mx.array(self.rng.uniform(0.5, 1, y.shape).astype(np.float32)) for y in reads]
        return sum((w * y).sum() for w, y in zip(weights, reads, strict=True)), reads


def outcome(seed, make, dtype, wrap=lambda f: f, has_hooks=False):
    """The reads and the gradients, or the error."""
    keys = mx.random.split(mx.random.key(seed), 3)
    shapes = (*ROWS, SIZE), (CLASSES, SIZE), (CLASSES,)
    arrays = [mx.random.normal(s, key=k) * 0.6 for s, k in zip(shapes, keys, strict=True)]
    arrays = [x.astype(mx.bfloat16).astype(dtype) for x in arrays]

    def loss(hidden, weight, bias, gain):
        head = nn.Linear(SIZE, CLASSES).update({"weight": weight, "bias": bias})
        found = Chain(seed, gain, dtype, has_hooks).run(make(hidden, head.train(seed % 2 == 0)))
        if seed % 3 == 0 and wrap is not mx.compile:
            mx.eval(found)  # as logging does
        return found

    try:
        (_, reads), grads = wrap(mx.value_and_grad(loss, (0, 1, 2)))(*arrays, mx.array(1.0))
    except (IndexError, ValueError) as error:
        return str(error)
    return [*reads, *grads]


def ours(hidden, head):
    return Logits(hidden, head, max_logit_bytes=7 * CLASSES * hidden.itemsize)


def stored(hidden, head):
    return head(hidden)


def check(seed, dtype, wrap=lambda f: f, has_hooks=False):
    with enabled() if has_hooks else nullcontext():
        got = outcome(seed, ours, dtype, wrap, has_hooks)
    want = outcome(seed, stored, dtype, has_hooks=has_hooks)
    if isinstance(want, str) or isinstance(got, str):
        assert got == want
        return
    try:
        mx.eval(want)
    except RuntimeError as error:  # MLX's gather on CUDA takes few axes, and a chain may have more.
        assert "ndim can not be larger" in str(error)
        return
    # Where terms cancel, their rounding is left. Each element of a read adds a term near 1.
    terms = sum(y.size for y in want[:-3]) ** 0.5
    for i, (x, y) in enumerate(zip(got, want, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = to_numpy(x), to_numpy(y)
        if np.linalg.norm(x - y) > TOLERANCE[dtype] * (np.linalg.norm(y) + terms):
            # Then it must be the stored logits that have rounded more.
            exact = to_numpy(outcome(seed, stored, mx.float32, has_hooks=has_hooks)[i])
            assert np.linalg.norm(x - exact) < np.linalg.norm(y - exact), (seed, i)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("first", seeds(1, 9))
@pytest.mark.parametrize("has_hooks", [False, True])
@pytest.mark.filterwarnings("ignore:mlx_xent is storing")  # Some chains have an unknown op.
def test_random_chains_of_ops_match_stored_logits(tuned, first, dtype, has_hooks):
    if mx.ones(1000, dtype).sum() != 1000:
        pytest.skip("this MLX sums in half precision, so its stored logits are no reference")
    for seed in range(100 * first, 100 * first + (20 if has_hooks else 100)):
        check(seed, dtype, has_hooks=has_hooks)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [mx.compile, mx.checkpoint])
def test_random_chains_of_ops_match_stored_logits_under_a_transform(tuned, wrap):
    for seed in range(12):
        check(seed, mx.float32, wrap)
