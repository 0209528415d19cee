"""The tests of `check` and `bench` share this fixture."""

import sys

import pytest

from mlx_xent.__main__ import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs `python -m mlx_xent` in this process, and gives status and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mlx_xent", *arguments])
        return main(), capsys.readouterr().out

    return run
