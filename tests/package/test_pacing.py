"""Pacing on a GPU. test_memory.py shows that it bounds the memory."""

from contextlib import nullcontext
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import linear_cross_entropy, pacing

from .graphs import primitives
from .reference import assert_near, to_torch, torch_loss

SMALL = {"reduction": "mean", "max_logit_bytes": 4 * 96 * 4}
LIMIT = "MLX_MAX_MB_PER_BUFFER"
UNFINISHED = 10  # the tasks beyond which MLX's host waits


def heads(kind):
    head = nn.Linear(64, 96, bias=False).to_quantized(mode="mxfp4")
    if kind == "DoRA":  # its norms are paced too
        return pytest.importorskip("mlx_lm.tuner.dora").DoRALinear.from_base(head, r=2)
    return head


@pytest.fixture
def launches(monkeypatch):
    """The arrays that each idle kernel binds. Without a GPU, the simulator is Metal's."""
    found, platform = [], pacing.platform()
    if platform == "cpu":
        from tests.simulator import metal_kernel as make_kernel

        platform = "metal"
        monkeypatch.setattr(pacing, "platform", lambda: platform)
    else:
        make_kernel = getattr(mx.fast, f"{platform}_kernel")

    def recording(**source):
        def call(inputs, **arguments):
            found.extend([inputs[1:]] * (len(inputs) > 1))
            return kernel(inputs=inputs, **arguments)

        kernel = make_kernel(**source)
        return call

    fast = SimpleNamespace(**{f"{platform}_kernel": recording})
    monkeypatch.setattr(pacing, "mx", SimpleNamespace(**vars(mx) | {"fast": fast}))
    monkeypatch.setenv(LIMIT, "1")
    pacing._idle_kernel.cache_clear()
    # mx.config keeps the first value that it is asked for.
    with mx.config.scoped_update(**{LIMIT: 1}) if hasattr(mx, "config") else nullcontext():
        yield found
    pacing._idle_kernel.cache_clear()


def passes(bound, limit):
    """Whether a kernel ends its task. Metal counts a buffer once, however often it is bound."""
    counted = bound if pacing.platform() == "cuda" else {id(x): x for x in bound}.values()
    return sum(x.size for x in counted) >> 20 > limit


def small_loss(kind="4-bit"):
    head, hidden, targets = heads(kind), mx.random.normal((12, 64)), mx.arange(12)
    loss = linear_cross_entropy(hidden, head, targets, **SMALL)
    assert_near(loss, torch_loss(to_torch(head(hidden)), to_torch(targets), reduction="mean"), 1e-5)


@pytest.mark.parametrize("kind", ["4-bit", "DoRA"])
def test_a_small_head_is_paced_on_the_gpu(launches, kind):
    small_loss(kind)
    assert len(launches) > 2 * UNFINISHED  # between each two of three chunks
    assert all(passes(bound, 1) for bound in launches)
    assert sum(x.shape == (4, 96) for bound in launches for x in bound) >= 3  # each one's logits


@pytest.mark.parametrize("n_arrays", [1, 24, 25, 70])
def test_the_step_is_bound_before_the_first_task_ends(launches, n_arrays):
    """Or on Metal the tasks could finish before it. The simulator refuses over 31 buffers."""
    step = [mx.ones(i + 1) for i in range(n_arrays)]
    mx.eval(pacing.Pacer().after({0: mx.ones(2)}, [*step, mx.ones(()), mx.ones(0)], 3))
    assert [passes(bound, 1) for bound in launches[-4:]] == [False] * (n_arrays >= 24) + [True] * 3
    bound = {x.shape for arrays in launches[:-2] for x in arrays}
    assert bound >= {x.shape for x in step} | {()} and (0,) not in bound


def test_a_weight_that_is_read_in_slices_is_not_the_ballast(launches):
    """Metal counts a buffer at the size of its first binding."""
    head = nn.Linear(64, 270_000, bias=False).to_quantized()
    head.unfreeze(keys=["scales"])
    options = {"reduction": "mean", "max_logit_bytes": 2 * 270_000 * 4}
    hidden, targets = mx.ones((3, 64)), mx.arange(3)
    nn.value_and_grad(head, lambda: linear_cross_entropy(hidden, head, targets, **options))()
    assert launches[0][0].shape == head.weight.shape != launches[-1][0].shape


@pytest.mark.skipif(not hasattr(mx, "config"), reason="this MLX reads only the environment")
def test_a_limit_set_through_mx_config(launches, monkeypatch):
    with mx.config.scoped_update(**{LIMIT: 5}):
        small_loss()
    assert launches and all(passes(bound, 5) for bound in launches)

    # The device may have started with the environment's.
    launches.clear()
    monkeypatch.setenv(LIMIT, "5")
    small_loss()
    assert launches and all(passes(bound, 5) for bound in launches)


def test_a_limit_out_of_reach_is_reported(launches, monkeypatch):
    monkeypatch.setenv(LIMIT, "1001")
    with pytest.warns(RuntimeWarning, match=f"{LIMIT} is 1001, so mlx_xent cannot bound"):
        small_loss()
    assert not launches


@pytest.mark.parametrize("elements", [17 << 20, 49 << 20, 263 << 20])
def test_any_head_passes_the_default_limit(launches, monkeypatch, elements):
    """Packed, the heads of Mistral 7B and Llama 3.2 3B are under Metal's."""
    monkeypatch.delenv(LIMIT)
    pacing.Pacer(mx.zeros(elements, mx.uint8)).after({0: mx.ones(2)}, [mx.ones(2)], 1)
    ((*copies, _),) = launches
    assert passes(copies, 1000 if pacing.platform() == "cuda" else 50)
    assert copies[0].nbytes <= max(elements, 52 << 20)


def test_one_chunk_is_not_paced(tuned):
    loss = linear_cross_entropy(mx.ones((4, 64)), heads("4-bit"), mx.arange(4), **SMALL)
    assert "CumSum" not in primitives(loss) and primitives(loss).count("CustomKernel") <= 1
