"""The commands stop with a message if mlx-lm is missing or has changed."""

# ruff: noqa: F811 (the fixtures of lm_commands)

import importlib.util
import sys
from pathlib import Path

import pytest

from mlx_xent import __main__

from . import tiny_lm
from .lm_commands import run, texts  # noqa: F401

mlx_lm = pytest.importorskip("mlx_lm")

FLAGS = {
    "lora": "--model model --data examples --test --adapter-path=",
    "dwq": "--model model --data-path data --num-samples 8",
    "perplexity": "--model model --data-path data --num-samples 2 --sequence-length 8",
}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Puts an edited copy in place of one of mlx-lm's modules."""

    def edit(name, old, new):
        source = Path(importlib.import_module(f"mlx_lm.{name}").__file__).read_text()
        assert old in source
        (copy := tmp_path / "edited.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location(f"mlx_lm.{name}", copy)
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])

    return edit


@pytest.fixture
def command(run, texts):
    tiny_lm.save(Path("model"))
    tiny_lm.save_data(Path("examples"))
    return lambda name, status: run(__main__.main, f"{name} {FLAGS[name]}", status)


@pytest.mark.parametrize(
    ("name", "module", "old", "new", "cause"),
    [
        ("lora", "tuner.trainer", "steps <=", "steps <", "default_loss has other code"),
        ("lora", "lora", "= evaluate(", "= other(", "no longer uses evaluate"),
        ("lora", "lora", "= evaluate(", "= evaluate(loss=0,", "no longer leaves loss"),
        ("dwq", "quant.dwq", "< lengths", "<= lengths", "dwq_quantize has other code"),
        ("dwq", "quant.dwq", "1024", "512", "compute_dwq_targets has other code"),
        ("dwq", "quant.dwq", "dwq_quantize", "other", "dwq_quantize cannot be imported"),
        ("dwq", "quant.dwq", "return model(batch)", "return batch", "calls its teacher in another"),
        ("perplexity", "perplexity", "ddof=1", "ddof=0", "eval_ppl has other code"),
        ("perplexity", "perplexity", "= eval_ppl(", "= other(", "no longer uses eval_ppl"),
    ],
)
def test_a_changed_mlx_lm(command, edit, name, module, old, new, cause):
    edit(module, old, new)
    message = command(name, status=2).err
    assert f"{name} does not support mlx-lm {mlx_lm.__version__}, whose insides" in message
    assert cause in message and "pip install 'mlx-lm" in message
    assert not Path("mlx_model").exists()


@pytest.mark.parametrize(("old", "new"), [("    # ", "    # other "), ("default=123", "default=1")])
def test_a_change_that_does_not_matter(command, edit, old, new):
    edit("perplexity", old, new)
    assert "Perplexity" in command("perplexity", status=0).out


@pytest.mark.parametrize("name", FLAGS)
def test_without_mlx_lm(run, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert f"{name} needs mlx-lm" in run(__main__.main, name, status=2).err


def test_without_datasets(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install datasets" in command("perplexity", status=2).err
