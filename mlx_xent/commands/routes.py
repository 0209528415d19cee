"""Runs one of mlx-lm's commands on the logit-free loss, by one of two routes.

The general route runs the command under `enable()`, and works on any version of mlx-lm.

A special route, which `lora` and `dwq` have, replaces some functions in the command's module. It
saves `lora` its extra traces and `dwq` its stored logits, but it relies on mlx-lm's code. So that
code is checked against fingerprints first, and the general route is taken if it has changed.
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

from ..accounting.report import report
from ..hooks.enable import disable, enable
from . import messages
from .machine import version

# Given the module of an mlx-lm command, this returns the functions to put in it, by name.
MakeReplacements = Callable[[ModuleType], dict[str, Any]]

_COMMAND_MODULES = {"lora": "mlx_lm.lora", "dwq": "mlx_lm.quant.dwq"}
# These are the functions that each special route replaces or relies on, with the `fingerprint` that
# they have in mlx-lm 0.32.0 to 0.32.2. Before you record another, read what has changed, and run
# the tests of `lm` and of these commands.
_KNOWN_FINGERPRINTS = {
    "lora": {
        "mlx_lm.lora.evaluate": "cbe37b859894",
        "mlx_lm.lora.train": "d966d6613969",
        "mlx_lm.tuner.trainer.default_loss": "f31d218555d8",
        "mlx_lm.tuner.trainer.iterate_batches": "00f72d6cf4db",
    },
    "dwq": {
        "mlx_lm.quant.dwq.compute_dwq_targets": "a911cef59205",
        "mlx_lm.quant.dwq.dwq_quantize": "86468c1b5701",
        "mlx_lm.quant.dwq.kl_div_loss": "bc264c14a23d",
    },
}


class _MlxLmChanged(Exception):
    """A special route is not safe on this mlx-lm. The message says what has changed."""


def mlx_lm_commands() -> list[str]:
    """Return the commands of the installed mlx-lm without importing it, which takes seconds."""
    scripts = metadata.entry_points(group="console_scripts").names
    return sorted(name.removeprefix("mlx_lm.") for name in scripts if name.startswith("mlx_lm."))


def run_mlx_lm(
    command: str,
    flags: list[str],
    make_replacements: MakeReplacements | None = None,
    **options: Any,
) -> int:
    """Run `python -m mlx_lm command flags`, and return the exit status.

    Args:
        make_replacements: The command's special route, if it has one.
        options: Keywords for `enable`, in case the special route has to fall back.
    """
    try:
        importlib.import_module("mlx_lm")
    except ModuleNotFoundError as error:
        return messages.fail(f"{command} needs mlx-lm, from the `lm` extra: {error}")

    with contextlib.ExitStack() as stack:
        stack.callback(disable)
        argv = [f"mlx_xent {command}", command, *flags]
        stack.enter_context(patch.object(sys, "argv", argv))

        is_special_route = False
        if make_replacements is not None:
            try:
                stack.enter_context(_special_route(command, make_replacements))
                is_special_route = True
            except _MlxLmChanged as change:
                fall_back(command, str(change), **options)
        enable()  # A special route needs the hooks only for its report.
        route = "" if is_special_route else ", by the general route"
        messages.say(f"the logit-free loss is on{route}.")

        try:
            runpy.run_module("mlx_lm", run_name="__main__")
        except ModuleNotFoundError as error:
            if error.name != "datasets":
                raise
            return messages.fail(
                f"{command} reads this data with `datasets`: run `pip install datasets`."
            )

    print(report(), file=sys.stderr)
    return 0


def fall_back(command: str, change: str, **options: Any) -> None:
    """Take the general route from here on, and tell the user of the `change` that forces it.

    A special route may call this midway, since some changes only show while the command runs.
    """
    messages.say(
        f"mlx-lm {version('mlx-lm')} has changed, so {command} takes the general route: {change}."
    )
    enable(**options)


def fingerprint(function: Callable[..., Any]) -> str:
    """Return a hash of the function's source, without its comments and white space."""
    code = re.sub(r"#.*|\s", "", inspect.getsource(function))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _special_route(
    command: str, make_replacements: MakeReplacements
) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the replacements are in place, or raise `_MlxLmChanged`."""
    _check_fingerprints(command)
    module = sys.modules[_COMMAND_MODULES[command]]
    replacements = make_replacements(module)
    used_names = _names_used_in(module)
    for name in replacements:
        if name not in used_names:
            raise _MlxLmChanged(f"{module.__name__} no longer uses {name}")
    return patch.multiple(module, **replacements)


def _check_fingerprints(command: str) -> None:
    for full_name, known in _KNOWN_FINGERPRINTS[command].items():
        module_name, _, function_name = full_name.rpartition(".")
        try:
            module = importlib.import_module(module_name)
            installed = fingerprint(getattr(module, function_name))
        except (ImportError, AttributeError, OSError, TypeError) as error:
            raise _MlxLmChanged(f"{full_name} cannot be read ({error})") from error
        if installed != known:
            raise _MlxLmChanged(f"{full_name} has other code")


def _names_used_in(module: ModuleType) -> set[str]:
    """Return the names in the module's expressions. Importing or defining a name is not a use."""
    tree = ast.parse(inspect.getsource(module))
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
