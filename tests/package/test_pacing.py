"""Pacing on a GPU. test_memory.py shows that it bounds the memory."""

from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import linear_cross_entropy, pacing

from .graphs import primitives
from .reference import assert_near, to_torch, torch_loss

SMALL = {"reduction": "mean", "max_logit_bytes": 4 * 96 * 4}


def heads(kind):
    head = nn.Linear(64, 96, bias=False).to_quantized(mode="mxfp4")
    if kind == "DoRA":  # its norms are paced too
        return pytest.importorskip("mlx_lm.tuner.dora").DoRALinear.from_base(head, r=2)
    return head


@pytest.fixture
def launches(monkeypatch):
    """The elements that each idle kernel binds. Without a GPU, the simulator is Metal's."""
    found, idle = [], pacing._idle

    def spy(platform, token, bound, *output):
        found.extend([sum(x.size for x in bound)] * bool(bound))
        return idle(platform, token, bound, *output)

    monkeypatch.setattr(pacing, "_idle", spy)
    monkeypatch.setenv("MLX_MAX_MB_PER_BUFFER", "1")
    if pacing.platform() == "cpu":
        from tests.simulator import metal_kernel

        monkeypatch.setattr(pacing, "platform", lambda: "metal")
        simulated = SimpleNamespace(
            **vars(mx) | {"fast": SimpleNamespace(metal_kernel=metal_kernel)}
        )
        monkeypatch.setattr(pacing, "mx", simulated)
    yield found
    pacing._idle_kernel.cache_clear()


@pytest.mark.parametrize("kind", ["4-bit", "DoRA"])
def test_a_small_head_is_paced_on_the_gpu(launches, monkeypatch, kind):
    head, hidden, targets = heads(kind), mx.random.normal((12, 64)), mx.arange(12)
    monkeypatch.setattr(mx, "cumsum", None)  # how the CPU is paced
    loss = linear_cross_entropy(hidden, head, targets, **SMALL)
    assert len(launches) >= 2 * (pacing.MANY + 2 * pacing.FEW)
    assert min(launches) >= 2 << 20  # MLX ends a task when its size in MiB is over the limit
    assert_near(loss, torch_loss(to_torch(head(hidden)), to_torch(targets), reduction="mean"), 1e-5)


@pytest.mark.parametrize(("platform", "limit"), [("metal", 50), ("cuda", 1000)])
@pytest.mark.parametrize("elements", [17 << 20, 49 << 20, 263 << 20])
def test_any_head_passes_the_limit(monkeypatch, platform, limit, elements):
    """Packed, the heads of Mistral 7B and Llama 3.2 3B are under Metal's."""
    monkeypatch.delenv("MLX_MAX_MB_PER_BUFFER", raising=False)
    monkeypatch.setattr(pacing, "platform", lambda: platform)
    monkeypatch.setattr(pacing, "_idle", lambda _, __, ___, size, dtype: mx.zeros(size, dtype))
    copies = pacing.Pacer(mx.zeros(elements))._copies
    counted = copies[:1] if platform == "metal" else copies  # Metal counts a buffer once
    assert sum(x.size for x in counted) >> 20 > limit
    assert len(copies) <= 32 and copies[0].nbytes <= max(4 * elements, 52 << 20)


def test_one_chunk_is_not_paced(tuned):
    loss = linear_cross_entropy(mx.ones((4, 64)), heads("4-bit"), mx.arange(4), **SMALL)
    assert "CumSum" not in primitives(loss) and primitives(loss).count("CustomKernel") <= 1
