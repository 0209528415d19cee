"""Running one of mlx-lm's commands with some of its names replaced, if its insides are as known."""

import ast
import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest.mock import patch

from .machine import version

_KNOWN = "mlx-lm>=0.32,<=0.32.2"
# The functions that a command replaces or reaches into, each with the `fingerprint` that it has in
# the known versions. Before you record another, read what changed and run tests/package/test_lm_*.
_INSIDES = {
    "lora": {"tuner.trainer.default_loss": "f31d218555d8"},
    "dwq": {
        "quant.dwq.compute_dwq_targets": "a911cef59205",
        "quant.dwq.dwq_quantize": "86468c1b5701",
        "quant.dwq.kl_div_loss": "bc264c14a23d",
    },
    "perplexity": {"perplexity.eval_ppl": "71f1a0ad94e9"},
}


class Changed(Exception):
    """Says which part of mlx-lm is not as known."""


def run(
    command: str, home: str, flags: list[str], replace: Callable[[ModuleType], dict[str, Any]]
) -> int:
    """`mlx_lm.<home>.main()`, in which the names that `replace` gives for that module are ours."""
    try:
        importlib.import_module("mlx_lm")
    except ModuleNotFoundError as error:
        return _stop(f"{command} needs mlx-lm, from the `lm` extra: {error}")
    try:
        for path, known in _INSIDES[command].items():
            if fingerprint(find(path)) != known:
                raise Changed(f"mlx_lm.{path} has other code")
        main = find(f"{home}.main")
        module = sys.modules[f"mlx_lm.{home}"]
        ours, tree = replace(module), ast.parse(inspect.getsource(module))
        for name in ours.keys() - {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}:
            raise Changed(f"mlx_lm.{home} no longer uses {name}")

        print("mlx_xent: the logit-free loss is on.", file=sys.stderr)
        argv = [f"python -m mlx_xent {command}", *flags]
        with patch.multiple(module, **ours), patch.object(sys, "argv", argv):
            main()
    except Changed as what:
        return _stop(
            f"{command} does not support mlx-lm {version('mlx-lm')}, whose insides have changed: "
            f"{what}. Run `pip install '{_KNOWN}'`, or use mlx_lm.{command} itself."
        )
    except ModuleNotFoundError as error:
        if error.name != "datasets":
            raise
        return _stop(f"{command} reads this data with `datasets`: run `pip install datasets`.")
    return 0


def find(path: str) -> Any:
    """`mlx_lm.<path>`, a member of one of its modules."""
    home, _, name = f"mlx_lm.{path}".rpartition(".")
    try:
        return getattr(importlib.import_module(home), name)
    except (ImportError, AttributeError) as error:
        raise Changed(f"{home}.{name} cannot be imported ({error})") from error


def fingerprint(function: Callable[..., Any]) -> str:
    """A hash of the source, without its comments and white space."""
    code = re.sub(r"#.*|\s", "", inspect.getsource(function))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _stop(message: str) -> int:
    print(f"mlx_xent: {message}", file=sys.stderr)
    return 2
