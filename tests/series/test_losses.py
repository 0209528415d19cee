"""The patched losses.py, with the device faked and the fused op replaced by a spy."""

import doctest
import runpy

import mlx.core as mx
import pytest

LOGITS = mx.array([[2.0, -1.0], [-1.0, 2.0]], mx.bfloat16)
TARGETS = mx.array([0, 1])


@pytest.fixture
def cross_entropy(applied):
    return runpy.run_path(str(applied.mlx / "python/mlx/nn/losses.py"))["cross_entropy"]


@pytest.fixture
def fused_calls(monkeypatch):
    """Makes this look like a Mac, and records the calls of the fused op."""
    calls = []
    fused = mx.fast.cross_entropy

    def spy(logits, targets):
        calls.append(logits.dtype)
        return fused(logits.astype(mx.float32), targets)

    monkeypatch.setattr(mx.fast, "cross_entropy", spy)
    monkeypatch.setattr(mx.cuda, "is_available", lambda: False)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    return calls


def test_nn_cross_entropy_takes_the_fused_op_on_metal(cross_entropy, fused_calls):
    assert cross_entropy(LOGITS, TARGETS).dtype == mx.bfloat16
    assert fused_calls == [mx.bfloat16]


def test_nn_cross_entropy_avoids_the_fused_op_on_the_cpu(cross_entropy, fused_calls, monkeypatch):
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.cpu))
    cross_entropy(LOGITS, TARGETS)
    assert fused_calls == []


def test_nn_cross_entropy_avoids_the_fused_op_for_options_that_the_kernel_lacks(
    cross_entropy, fused_calls
):
    cross_entropy(LOGITS, TARGETS, label_smoothing=0.1)
    cross_entropy(LOGITS, TARGETS, axis=0)
    cross_entropy(LOGITS, mx.eye(2))
    assert fused_calls == []


def test_the_half_precision_example_of_nn_cross_entropy_prints_what_it_shows(
    cross_entropy, fused_calls
):
    examples = doctest.DocTestParser().get_examples(cross_entropy.__doc__)
    start = next(i for i, example in enumerate(examples) if "bfloat16" in example.source)
    *setup, call = examples[start : start + 3]
    names = {"mx": mx, "cross_entropy": cross_entropy}
    exec("".join(example.source for example in setup), names)
    assert repr(eval(call.source.removeprefix("nn.losses."), names)) == call.want.strip()
