"""A command takes the general route, `enable()`, where it cannot take a special one.

That is so for an mlx-lm whose code has changed, and for mlx-lm's other commands. A command that is
unknown, or lacks a package, says so.
"""

# ruff: noqa: F811 (the fixtures of lm_commands)

import importlib.util
import re
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent import __main__

from ..support import tiny_lm
from ..support.lm_commands import run, stored, texts  # noqa: F401

mlx_lm = pytest.importorskip("mlx_lm")

FLAGS = {
    "lora": "--model model --data examples --train --test --iters 2 --batch-size 2 --num-layers 1",
    "dwq": "--model model --data-path data --num-samples 8 --max-seq-length 25 --group-size 32",
    "perplexity": "--model model --data-path data --num-samples 2 --sequence-length 8",
}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Puts an edited copy in place of one of mlx-lm's modules."""

    def edit(name, old, new):
        source = Path(importlib.import_module(f"mlx_lm.{name}").__file__).read_text()
        assert old in source
        (copy := tmp_path / f"{name}.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location(f"mlx_lm.{name}", copy)
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])

    return edit


@pytest.fixture
def command(run, texts):
    tiny_lm.save(Path("model"), num_hidden_layers=1)
    tiny_lm.save_data(Path("examples"))
    return lambda name, status=0: run(__main__.main, f"{name} {FLAGS[name]}", status)


def their_main():
    importlib.import_module("mlx_lm.cli").main()


def losses(printed):
    return [*map(float, re.findall(r"(?:Test loss |Validation: .* loss=)(\d+\.\d+)", printed.out))]


HALVED = "lambda *batch: (default_loss(*batch)[0] / 2, 1)"
OWN_LOSS = f"from .tuner.trainer import default_loss\n    test_loss = evaluate(loss={HALVED},"
NO_CLOSURE = "functools.partial(lambda m, batch, idx, split: m(batch), model)"
OWN_TEACHER = f"import functools\n    target_fn = {NO_CLOSURE}\n    opt = "


@pytest.mark.parametrize(
    ("name", "module", "old", "new", "cause"),
    [
        ("lora", "tuner.trainer", "steps <=", "steps <", "default_loss has other code"),
        ("lora", "lora", "= evaluate(", "= globals()['evaluate'](", "no longer uses evaluate"),
        ("lora", "lora", "test_loss = evaluate(", OWN_LOSS, "gives evaluate its own loss"),
        ("dwq", "quant.dwq", "float = 2.0", "float = 0.5", "dwq_quantize has other code"),
        ("dwq", "quant.dwq", "dwq_quantize", "other", "dwq_quantize cannot be read"),
        ("dwq", "quant.dwq", "opt = optimizers", OWN_TEACHER + "optimizers", "calls its teacher"),
    ],
    ids=lambda value: value[:20],
)
def test_a_changed_mlx_lm_takes_the_general_route_and_gives_the_same_losses(
    command, run, edit, stored, name, module, old, new, cause
):
    edit(module, old, new)
    if module == "tuner.trainer":
        edit("lora", "", "")  # so that it imports the edited trainer
    ours = command(name)
    calls = stored()
    said = f"mlx-lm {mlx_lm.__version__} has changed, so {name} takes the general route"
    assert ours.err.count(said) == 1 and cause in ours.err

    theirs = run(their_main, f"{name} {FLAGS[name]}")
    assert losses(ours) == pytest.approx(losses(theirs), abs=4e-3) and losses(ours)
    assert len(losses(ours)) == len(losses(theirs)) and all(stored())
    assert calls.count(True) == (0 if name == "lora" else len(calls) // 2)  # it evaluates targets


ARGUMENTS = "q_model", "target_fn", "opt", "train_data", "valid_data"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    # ", "    # other "),
        ("default=123", "default=1"),
        (
            ",\n        ".join(ARGUMENTS),
            ", ".join(f"{x.removeprefix('q_')}={x}" for x in ARGUMENTS),
        ),
        ("return model(batch)", "return model(batch, cache=None)"),
    ],
    ids=["comment", "default", "keywords", "teacher"],
)
def test_a_harmless_change_to_mlx_lm_keeps_the_special_route(command, edit, stored, old, new):
    edit("quant.dwq", old, new)
    assert "general route" not in command("dwq").err
    assert set(stored()) == {False}


def test_any_other_mlx_lm_command_runs_under_enable_with_the_same_result(command, run, monkeypatch):
    fuse, original, during = importlib.import_module("mlx_lm.fuse"), nn.losses.cross_entropy, []
    save = fuse.save

    def spy(*args, **kwargs):
        during.append(nn.losses.cross_entropy)
        save(*args, **kwargs)

    monkeypatch.setattr(fuse, "save", spy)
    command("lora")
    assert "general route" in run(__main__.main, "fuse --model model --save-path ours").err
    run(fuse.main, "--model model --save-path theirs")
    assert [x is original for x in during] == [False, True]
    got, want = (mx.load(f"{folder}/model.safetensors") for folder in ("ours", "theirs"))
    assert got.keys() == want.keys() and all(mx.array_equal(got[k], want[k]) for k in want)


@pytest.mark.parametrize("word", ["fsue", "utils"])
def test_an_unknown_command_is_refused_with_a_list_of_commands(run, word):
    message = run(__main__.main, word, status=2).err
    assert f"'{word}' is not a command" in message and "fuse, generate" in message


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_that_needs_mlx_lm_says_so_if_it_is_missing(run, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert f"{name} needs mlx-lm" in run(__main__.main, name, status=2).err


def test_a_command_that_needs_datasets_says_how_to_install_it(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install datasets" in command("perplexity", status=2).err
