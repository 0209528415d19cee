"""A tuned back end that does not load gives way to plain ops, and an unknown one is an error."""

import mlx.core as mx
import pytest

import mlx_xent
from mlx_xent import backends
from mlx_xent.backends import cpu, gpu


@pytest.fixture
def choose_afresh(monkeypatch):
    monkeypatch.delenv("MLX_XENT_BACKEND", raising=False)
    backends._load_tuned.cache_clear()
    yield
    backends._load_tuned.cache_clear()


def test_an_unknown_back_end_is_an_error(monkeypatch):
    monkeypatch.setenv("MLX_XENT_BACKEND", "fast")
    with pytest.raises(ValueError, match="MLX_XENT_BACKEND is 'fast'"):
        mlx_xent.backend()


def test_a_back_end_that_does_not_load_gives_plain_ops_and_one_warning(choose_afresh, monkeypatch):
    def fail():
        raise RuntimeError("no compiler")

    monkeypatch.setattr(cpu, "load", fail)
    with mx.stream(mx.cpu), pytest.warns(RuntimeWarning, match="no compiler") as record:
        loss = mlx_xent.cross_entropy(mx.zeros((1, 2)), mx.array([0]))
        assert mlx_xent.backend() == "composed"
    assert len(record) == 1
    assert loss.item() == pytest.approx(0.693147)


def test_gpu_kernels_that_fail_or_miscompute_are_not_used(monkeypatch):
    def rejecting(**_):
        raise RuntimeError("syntax error")

    def wrong(**_):
        return lambda output_shapes, **_: [mx.ones(shape) for shape in output_shapes]

    for make_kernel, reason in (rejecting, "syntax error"), (wrong, "came out as 1.0"):
        monkeypatch.setattr(mx.fast, "metal_kernel", make_kernel)
        monkeypatch.setattr(mx.fast, "cuda_kernel", make_kernel)
        with pytest.raises(RuntimeError, match=f"do not run on this MLX: .*{reason}"):
            gpu.load()
