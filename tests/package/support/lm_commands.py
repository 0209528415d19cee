"""These fixtures run our commands beside mlx-lm's, on a tiny model with local data."""

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_xent.commands import routes

from .graphs import matmuls


def read_split(path, split):
    return [json.loads(line) for line in Path(path, "train.jsonl").read_text().splitlines()]


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command's `main` in an empty folder, and returns what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # to undo what mlx-lm sets
    # The general route would leave so small a head alone.
    monkeypatch.setattr(routes, "enable", partial(routes.enable, max_logit_bytes=1024))

    def run(main, flags, status=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["program", *flags.split()])
        try:
            assert (main() or 0) == status
        except SystemExit as stop:
            assert stop.code == status
        return capfd.readouterr()

    mx.disable_compile()  # on the CPU it takes many seconds
    yield run
    mx.enable_compile()


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """Writes 12 lines of several lengths. ci/install.sh reads such with the real `datasets`."""
    pytest.importorskip("transformers")  # which looks for `datasets` when it is imported
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=read_split))
    rows = [{"text": f"{n} squared is {n * n}" + "!" * (n % 7)} for n in range(0, 100, 9)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def stored(monkeypatch):
    """A function that says, for each call of a model since it was last asked, whether the
    model's output has been computed."""
    from mlx_lm.models import gemma2, granite

    outputs = []

    def spy(call):
        def wrapper(model, *args, **kwargs):
            y = call(model, *args, **kwargs)
            outputs.extend([y] if matmuls(y) else [])  # the probe for a soft-cap has no head
            return y

        return wrapper

    for module in gemma2, granite:
        monkeypatch.setattr(module.Model, "__call__", spy(module.Model.__call__))

    def stored():
        found = [matmuls(y) == 0 for y in outputs]
        outputs.clear()
        return found

    return stored
