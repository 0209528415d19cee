"""Tests pacing by counting the tasks on a GPU's queue.

Without a GPU, MLX is made to look like a Mac's, whose kernels run in the simulator.
loop/test_memory.py measures the bound that pacing gives on the device at hand.
"""

import math
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_xent import Logits, linear_cross_entropy, map_logits
from mlx_xent.compat import pacing

from ..support.compare import assert_near
from ..support.graphs import primitives
from ..support.reference import to_torch, torch_loss

SMALL = {"reduction": "mean", "max_logit_bytes": 4 * 96 * 4}
LIMIT = "MLX_MAX_MB_PER_BUFFER"
UNFINISHED = 10  # the tasks beyond which MLX's host waits


def data_size(x):
    """The elements that an array has in memory, by which a device counts it."""
    if x.size < 1 << 16:
        return x.size
    mx.eval(x)
    strides = memoryview(x).strides
    return math.prod(n for n, stride in zip(x.shape, strides, strict=True) if stride)


class Queue:
    """By MLX's source, a task ends once its buffers pass the limit, in 2**20 elements."""

    def __init__(self, is_metal):
        self.is_metal, self.launches = is_metal, []

    def tasks(self, limit):
        """For each that the package's kernels end, the shapes that have been bound by then."""
        found, shapes = [], set()
        for bound in self.launches:
            shapes = shapes | {x.shape for x in bound}
            # Metal counts a buffer once, however often it is bound.
            counted = {id(x): x for x in bound}.values() if self.is_metal else bound
            found += [shapes] * (sum(map(data_size, counted)) >> 20 > limit)
        return found


@pytest.fixture
def queue(kernels, monkeypatch):
    queue = Queue(is_metal=not mx.cuda.is_available())
    name = "metal_kernel" if queue.is_metal else "cuda_kernel"
    make_kernel = real = getattr(mx.fast, name)
    if kernels == "simulator":
        from tests.simulator import metal_kernel as make_kernel

        monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)

    def recording(*args, **source):
        if not source.get("name", "").startswith("xent_idle"):
            return real(*args, **source)

        def call(inputs, **arguments):
            queue.launches.append(inputs)
            return kernel(inputs=inputs, **arguments)

        kernel = make_kernel(**source)
        return call

    monkeypatch.setattr(mx.fast, name, recording)
    monkeypatch.setenv(LIMIT, "1")
    pacing._no_op_kernel.cache_clear()
    # mx.config keeps the first value that it is asked for.
    with mx.config.scoped_update(**{LIMIT: 1}) if hasattr(mx, "config") else nullcontext():
        yield queue
    pacing._no_op_kernel.cache_clear()


def small_head(kind="4-bit"):
    head = nn.Linear(64, 96, bias=False).to_quantized(mode="mxfp4")
    if kind == "DoRA":  # its norms are paced too
        return pytest.importorskip("mlx_lm.tuner.dora").DoRALinear.from_base(head, r=2)
    return head


def three_chunks(head):
    hidden, targets = mx.random.normal((12, 64)), mx.arange(12)
    loss = linear_cross_entropy(hidden, head, targets, **SMALL)
    assert_near(loss, torch_loss(to_torch(head(hidden)), to_torch(targets), reduction="mean"), 1e-5)


@pytest.mark.parametrize("kind", ["4-bit", "DoRA"])
def test_the_host_waits_between_the_chunks_of_a_small_head(queue, kind):
    three_chunks(small_head(kind))
    assert sum((4, 96) in bound for bound in queue.tasks(1)) > 2 * UNFINISHED


@pytest.mark.parametrize("n_outputs", [1, 24, 25, 70])
def test_the_empty_tasks_cannot_finish_before_their_chunk(queue, n_outputs):
    """On Metal a kernel waits only for what it binds. The simulator refuses over 31 buffers."""
    logits = Logits(mx.ones((8, 64)), small_head().eval(), max_logit_bytes=SMALL["max_logit_bytes"])
    outputs = map_logits(lambda z: [z[:, :k] for k in range(n_outputs + 1)], logits)
    assert mx.allclose(outputs[-1], logits.array()[:, :n_outputs])
    shapes = {(4, k + 1) for k in range(n_outputs)}
    assert sum(bound >= shapes for bound in queue.tasks(1)) > UNFINISHED
    assert not any((4, 0) in bound for bound in queue.tasks(1))  # Metal has no buffer for it


def test_a_weight_that_is_bound_in_slices_is_not_the_ballast(queue):
    """Metal counts a buffer at the size of its first binding."""
    head = nn.Linear(64, 270_000, bias=False).to_quantized()
    head.unfreeze(keys=["scales"])
    options = {"reduction": "mean", "max_logit_bytes": 2 * 270_000 * 4}
    hidden, targets = mx.ones((3, 64)), mx.arange(3)
    nn.value_and_grad(head, lambda: linear_cross_entropy(hidden, head, targets, **options))()
    first, *_, last = ([x.shape for x in bound] for bound in queue.launches)
    assert head.weight.shape in first and head.weight.shape not in last


@pytest.mark.skipif(not hasattr(mx, "config"), reason="this MLX reads only the environment")
@pytest.mark.parametrize("how", ["mx.config", "the environment, at the device's start"])
def test_pacing_follows_a_raised_commit_limit(queue, monkeypatch, how):
    monkeypatch.setenv(LIMIT, "1" if how == "mx.config" else "5")
    with mx.config.scoped_update(**{LIMIT: 5 if how == "mx.config" else 1}):
        three_chunks(small_head())
    assert len(queue.tasks(5)) > 2 * UNFINISHED


def test_a_commit_limit_out_of_reach_is_reported(queue, monkeypatch):
    monkeypatch.setenv(LIMIT, "1001")
    with pytest.warns(RuntimeWarning, match=f"{LIMIT} is 1001, so mlx_xent cannot bound"):
        three_chunks(small_head())
    assert not queue.launches


@pytest.mark.parametrize("elements", [17 << 20, 49 << 20, 52 << 20])
def test_a_head_of_any_size_is_paced_at_the_default_commit_limit(queue, monkeypatch, elements):
    """Packed, the heads of Mistral 7B and Llama 3.2 3B are under Metal's."""
    monkeypatch.delenv(LIMIT)
    weight = mx.zeros((4096, elements // 4096), mx.bfloat16)
    Logits(weight[:2], weight, max_logit_bytes=1).max(-1)
    assert len(queue.tasks(50 if queue.is_metal else 1000)) > UNFINISHED
    extra = [x.nbytes for bound in queue.launches for x in bound if x.shape != weight.shape]
    assert max(extra) <= 52 << 20


@pytest.mark.parametrize("distinct", [(), (1024,), (4096, 1)])
def test_a_broadcast_weight_is_paced_like_any_other(queue, distinct):
    weight = mx.broadcast_to(mx.ones(distinct), (4096, 1024))
    Logits(weight[:2], weight, max_logit_bytes=1).max(-1)
    assert len(queue.tasks(1)) > UNFINISHED


@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_ordinary_weight_is_the_ballast_without_a_copy(queue, is_transposed):
    weight = mx.ones((1024, 4096)).T if is_transposed else mx.ones((4096, 1024))
    Logits(weight[:2], weight, max_logit_bytes=1).max(-1)
    ballast = max(queue.launches[0], key=lambda x: x.size)
    assert np.shares_memory(np.asarray(ballast), np.asarray(weight))


@pytest.mark.skipif(not hasattr(mx, "config"), reason="this MLX reads only the environment")
def test_the_device_gives_mx_config_its_default_before_we_ask(monkeypatch):
    """mx.config keeps the first default that it is given, and Metal gives one with every op."""
    settings, evaluate = {}, mx.eval
    monkeypatch.delenv(LIMIT, raising=False)
    monkeypatch.setattr(pacing, "platform", lambda: "metal")
    monkeypatch.setattr(mx.config, "get", settings.setdefault)
    monkeypatch.setattr(mx, "eval", lambda *xs: (settings.setdefault(LIMIT, 45), evaluate(*xs)))
    pacing._let_the_device_set_its_defaults.cache_clear()
    assert pacing.ballast_bytes() > 45 << 20
    assert settings == {LIMIT: 45}


def test_one_chunk_is_not_paced(tuned):
    loss = linear_cross_entropy(mx.ones((4, 64)), nn.Linear(64, 96), mx.arange(4), **SMALL)
    assert "CumSum" not in primitives(loss) and primitives(loss).count("CustomKernel") <= 1


def longest_wait(queue):
    fewest = min(map(len, queue.launches))  # the first of a run binds its step too
    runs = "".join("." if len(bound) == fewest else " ." for bound in queue.launches).split()
    return max(map(len, runs))


def test_the_device_keeps_work_while_the_host_waits(queue):
    """The last op on a large chunk is a task too, and the host must not wait for that one."""
    Logits(mx.ones((2, 1)), mx.ones((3 << 20, 1)), max_logit_bytes=1).max(-1)
    assert longest_wait(queue) == UNFINISHED - 1


def test_the_device_keeps_work_while_the_host_waits_for_a_trained_head(queue):
    """Its two last matmuls are a task, although the chunk alone is too small for one."""
    hidden, weight, targets = mx.ones((2, 3)), mx.ones((1 << 20, 3)), mx.arange(2)
    options = {"reduction": "sum", "max_logit_bytes": 1, "precompute": "all"}
    linear_cross_entropy(hidden, weight, targets, **options)
    assert longest_wait(queue) == UNFINISHED - 1
