"""Running one of mlx-lm's commands.

The general route is `enable()`, and works on any version. A special route replaces some of the
command's names, and so needs insides that are as known.
"""

import ast
import contextlib
import hashlib
import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable
from importlib import metadata
from types import ModuleType
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from ..hooks import switch
from .machine import version
from .run import peak_memory, summary

Replace = Callable[[ModuleType], dict[str, Any]]

_HOMES = {"lora": "lora", "dwq": "quant.dwq"}
# What a special route replaces or reaches into, each with the `fingerprint` that it has in mlx-lm
# 0.32.0 to 0.32.2. Before you record another, read what changed and run tests/package/test_lm_*.
_INSIDES = {
    "lora": {
        "lora.evaluate": "cbe37b859894",
        "lora.train": "d966d6613969",
        "tuner.trainer.default_loss": "f31d218555d8",
        "tuner.trainer.iterate_batches": "00f72d6cf4db",
    },
    "dwq": {
        "quant.dwq.compute_dwq_targets": "a911cef59205",
        "quant.dwq.dwq_quantize": "86468c1b5701",
        "quant.dwq.kl_div_loss": "bc264c14a23d",
    },
}


class _Changed(Exception):
    """Says which part of mlx-lm is not as known."""


def commands() -> list[str]:
    """Those of the installed mlx-lm, which takes seconds to import."""
    scripts = metadata.entry_points(group="console_scripts").names
    return sorted(name.removeprefix("mlx_lm.") for name in scripts if name.startswith("mlx_lm."))


def run(command: str, flags: list[str], replace: Replace | None = None, **options: Any) -> int:
    """`python -m mlx_lm <command>`. `replace` gives a special route's names for its module."""
    try:
        importlib.import_module("mlx_lm")
    except ModuleNotFoundError as error:
        return stop(f"{command} needs mlx-lm, from the `lm` extra: {error}")

    with contextlib.ExitStack() as stack:
        stack.callback(switch.disable)
        stack.enter_context(patch.object(sys, "argv", [f"python -m mlx_xent {command}"]))
        sys.argv += [command, *flags]
        special = None
        try:
            special = replace and _special_route(command, replace)
        except _Changed as what:
            fall_back(command, str(what), **options)
        if special:
            stack.enter_context(special)
        else:
            switch.enable()
        _say(f"the logit-free loss is on{'' if special else ', by the general route'}.")
        try:
            runpy.run_module("mlx_lm", run_name="__main__")
        except ModuleNotFoundError as error:
            if error.name != "datasets":
                raise
            return stop(f"{command} reads this data with `datasets`: run `pip install datasets`.")
    _say((peak_memory if special else summary)(mx.get_peak_memory()))
    return 0


def fall_back(command: str, change: str, **options: Any) -> None:
    """Takes the general route from here on. A special route calls it if it cannot go on."""
    _say(f"mlx-lm {version('mlx-lm')} has changed, so {command} takes the general route: {change}.")
    switch.enable(**options)


def fingerprint(function: Callable[..., Any]) -> str:
    """A hash of the source, without its comments and white space."""
    code = re.sub(r"#.*|\s", "", inspect.getsource(function))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _special_route(command: str, replace: Replace) -> contextlib.AbstractContextManager[Any]:
    for path, known in _INSIDES[command].items():
        home, _, name = f"mlx_lm.{path}".rpartition(".")
        try:
            found = fingerprint(getattr(importlib.import_module(home), name))
        except (ImportError, AttributeError, OSError, TypeError) as error:
            raise _Changed(f"{home}.{name} cannot be read ({error})") from error
        if found != known:
            raise _Changed(f"{home}.{name} has other code")
    module = sys.modules[f"mlx_lm.{_HOMES[command]}"]
    ours, tree = replace(module), ast.parse(inspect.getsource(module))
    for name in ours.keys() - {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}:
        raise _Changed(f"{module.__name__} no longer uses {name}")
    return patch.multiple(module, **ours)


def _say(message: str) -> None:
    print(f"mlx_xent: {message}", file=sys.stderr)


def stop(message: str) -> int:
    _say(message)
    return 2
