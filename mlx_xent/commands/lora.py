"""The `lora` command: it runs mlx-lm's, and passes `lm.loss` and our batches to its trainer.

Our batches say how many rows count, so each step gets the bound that it needs from one trace.
`enable()` has to trace several bounds ahead, so the command has a special route (see `routes`).
"""

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from .. import lm
from . import loss_options, routes

HELP = "Run mlx_lm.lora, with its flags and config files, on the logit-free loss."


def run(flags: list[str]) -> int:
    parser = argparse.ArgumentParser("mlx_xent lora", add_help=False, allow_abbrev=False)
    loss_options.add_arguments(parser)
    args, mlx_lm_flags = parser.parse_known_args(flags)
    options = loss_options.from_args(parser, args)
    if "-h" in mlx_lm_flags or "--help" in mlx_lm_flags:
        print(f"{parser.format_help()}\nAll else is mlx-lm's:\n")
    return routes.run_mlx_lm("lora", mlx_lm_flags, partial(_replacements, options), **options)


def _replacements(options: dict[str, Any], module: ModuleType) -> dict[str, Any]:
    """Return the functions to put in `module`, which is `mlx_lm.lora`."""
    return {
        "train": _with_our_loss(module.train, options),
        "evaluate": _with_our_loss(module.evaluate, options),
    }


def _with_our_loss(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Wrap mlx-lm's `train` or `evaluate`, so that it is called with our loss and batches.

    mlx-lm has no flag for them. It binds its own as default arguments, so it would not notice if
    they were replaced in their module.
    """
    our_keywords = {"loss": partial(lm.loss, **options), "iterate_batches": lm.iterate_batches}

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        passed = inspect.signature(function).bind(*args, **kwargs).arguments
        conflicts = [name for name in our_keywords if name in passed]
        if conflicts:
            change = f"mlx_lm.lora gives {function.__name__} its own {' and '.join(conflicts)}"
            routes.fall_back("lora", change, **options)
            return function(*args, **kwargs)
        return function(*args, **kwargs, **our_keywords)

    return wrapper
