"""`python -m mlx_xent lora` trains the adapters that `mlx_lm.lora` does, on our loss."""

# ruff: noqa: F811 (the fixtures of lm_commands)

import json
import re
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_xent import __main__, lm

from ..support import tiny_lm
from ..support.compare import assert_near, to_numpy
from ..support.lm_commands import run  # noqa: F401

lora = pytest.importorskip("mlx_lm.lora")

# Adam would turn the rounding in a tiny gradient into a whole step.
CONFIG = """
optimizer: sgd
learning_rate: 1e-1
iters: 100
lora_parameters: {rank: 4, scale: 2.0, dropout: 0.1, keys: [mlp.down_proj, lm_head]}
"""
FLAGS = "--model model --data data --config config.yaml --iters 4 --batch-size 2 --num-layers 1"


@pytest.fixture
def folder(run):
    tiny_lm.save(Path("model"))
    tiny_lm.save_data(Path("data"))
    Path("config.yaml").write_text(CONFIG)
    return Path()


@pytest.fixture
def calls(monkeypatch):
    """For each logit-free loss, whether the model was in training mode."""
    found, original = [], lm.trainer.cross_entropy

    def spy(logits, targets, **options):
        assert options["max_rows"] < targets.size  # the padding is skipped
        found.append(logits.head.training)
        return original(logits, targets, **options)

    monkeypatch.setattr(lm.trainer, "cross_entropy", spy)
    return found


def printed_loss(printed):
    return float(re.search(r"Test loss (\d+\.\d+)", printed.out)[1])


@pytest.mark.parametrize(
    ("extra", "compiled"),
    [
        ("--mask-prompt", False),
        pytest.param("--fine-tune-type dora", True, marks=pytest.mark.slow),
        pytest.param("--fine-tune-type full", True, marks=pytest.mark.slow),
    ],
)
def test_lora_writes_the_same_adapters_as_mlx_lm(tuned, folder, calls, run, extra, compiled):
    if compiled:
        mx.enable_compile()
    flags = f"{FLAGS} {extra} --train --test --adapter-path"
    ours = run(__main__.main, f"lora {flags} ours")
    assert "logit-free loss is on" in ours.err and "general route" not in ours.err
    assert ours.err.splitlines()[-1].startswith("mlx_xent: peak memory ")
    assert True in calls and calls.count(False) == 2 + 3  # validation and test batches
    calls.clear()
    theirs = run(lora.main, f"{flags} theirs")
    assert printed_loss(ours) == pytest.approx(printed_loss(theirs), abs=1.5e-3)  # 3 digits
    assert not calls

    got, want = (mx.load(f"{name}/adapters.safetensors") for name in ("ours", "theirs"))
    assert got.keys() == want.keys()
    for name in want:
        assert want[name].any()
        assert_near(got[name], to_numpy(want[name]), 1e-4)
    got, want = (
        json.loads((folder / name / "adapter_config.json").read_text()) | {"adapter_path": ""}
        for name in ("ours", "theirs")
    )
    assert got == want
    assert (got["iters"], got["optimizer"]) == (4, "sgd")


def test_lora_without_training_prints_mlx_lms_test_loss(tuned, folder, calls, run):
    flags = f"{FLAGS} --test --adapter-path="
    ours, theirs = run(__main__.main, f"lora {flags}"), run(lora.main, flags)
    assert printed_loss(ours) == pytest.approx(printed_loss(theirs), abs=1.5e-3)
    assert calls == [False] * 3


@pytest.mark.parametrize(("option", "value"), [("sparse_gradient", 0.25), ("max_logit_bytes", 1)])
def test_lora_trains_on_logits_with_the_options_of_its_flags(
    tuned, folder, run, monkeypatch, option, value
):
    seen, original = set(), lm.trainer.cross_entropy

    def spy(logits, *args, **kwargs):
        seen.add(getattr(logits, option))
        return original(logits, *args, **kwargs)

    monkeypatch.setattr(lm.trainer, "cross_entropy", spy)
    run(__main__.main, f"lora {FLAGS} --{option.replace('_', '-')} {value} --train")
    assert seen == {value}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--sparse-gradient=2", "sparse_gradient is 2.0"),
        ("--max-logit-bytes=0", "max_logit_bytes is 0"),
    ],
)
def test_lora_refuses_an_option_that_is_out_of_range(run, flag, message):
    assert message in run(__main__.main, f"lora {flag}", status=2).err
