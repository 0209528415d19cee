"""`python -m mlx_xent lora` against `mlx_lm.lora`."""

import json
import re
import sys

import mlx.core as mx
import pytest

from mlx_xent import __main__, lm

from . import tiny_lm
from .reference import assert_near, to_numpy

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
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # to undo what mlx-lm sets
    tiny_lm.save(tmp_path / "model")
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "data").mkdir()
    for name, numbers in ("train", range(8)), ("valid", range(8, 10)), ("test", range(10, 16)):
        rows = [{"prompt": f"{n} squared", "completion": f"is {n * n}"} for n in numbers]
        (tmp_path / "data" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


@pytest.fixture
def calls(monkeypatch):
    """For each logit-free loss, whether the model was in training mode."""
    found, original = [], lm.cross_entropy

    def spy(logits, targets, **options):
        assert options["max_rows"] < targets.size  # the padding is skipped
        found.append(logits.head.training)
        return original(logits, targets, **options)

    monkeypatch.setattr(lm, "cross_entropy", spy)
    return found


@pytest.fixture
def run(monkeypatch, capfd):
    """Runs a command, and returns the test loss that it prints."""

    def run(main, flags):
        monkeypatch.setattr(sys, "argv", ["program", *flags.split()])
        assert not main()
        return float(re.search(r"Test loss (\d+\.\d+)", capfd.readouterr().out)[1])

    return run


@pytest.fixture
def compiled(request):
    """Compiling the trainer's step for the CPU takes many seconds, so one case goes without."""
    if not request.param:
        mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.mark.parametrize(
    ("extra", "compiled"),
    [
        ("--mask-prompt", False),
        pytest.param("--fine-tune-type dora", True, marks=pytest.mark.slow),
        pytest.param("--fine-tune-type full", True, marks=pytest.mark.slow),
    ],
    indirect=["compiled"],
)
def test_it_writes_the_same_adapters(tuned, folder, calls, run, extra, compiled):
    flags = f"{FLAGS} {extra} --train --test --adapter-path"
    loss = run(__main__.main, f"lora {flags} ours")
    assert True in calls and calls.count(False) == 2 + 3  # validation and test batches
    calls.clear()
    assert loss == pytest.approx(run(lora.main, f"{flags} theirs"), abs=1.5e-3)  # 3 digits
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


def test_testing_alone(tuned, folder, calls, run):
    flags = f"{FLAGS} --test --adapter-path="
    loss = run(__main__.main, f"lora {flags}")
    assert loss == pytest.approx(run(lora.main, flags), abs=1.5e-3)
    assert calls == [False] * 3


def test_without_mlx_lm(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    monkeypatch.setattr(sys, "argv", ["program", "lora", "--train"])
    assert __main__.main() == 2
    assert "needs mlx-lm" in capsys.readouterr().err
