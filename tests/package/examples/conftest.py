"""The tests of the examples share a tiny model, and a way to run an example as a program."""

import re
import sys

import pytest

from ..support import tiny_lm


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return str(tiny_lm.save(tmp_path_factory.mktemp("examples") / "model"))


@pytest.fixture
def printed(monkeypatch, capsys):
    """A function that runs an example, and returns each figure that it prints after `name`."""

    def printed(example, name, *arguments):
        monkeypatch.setattr(sys, "argv", ["example.py", *map(str, arguments)])
        example.main()
        return [float(x) for x in re.findall(rf"{name} (-?[\d.]+)", capsys.readouterr().out)]

    return printed
