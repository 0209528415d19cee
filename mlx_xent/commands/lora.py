"""Run mlx_lm.lora, with its flags and config files, on the logit-free loss."""

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from .. import lm
from . import upstream
from .run import add_options, options


def run(flags: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m mlx_xent lora", add_help=False, allow_abbrev=False)
    add_options(parser)
    args, flags = parser.parse_known_args(flags)
    chosen = options(parser, args)
    if {"-h", "--help"} & set(flags):
        print(f"{parser.format_help()}\nAll else is mlx-lm's:\n")
    return upstream.run("lora", flags, partial(_replacements, chosen), **chosen)


def _replacements(chosen: dict[str, Any], module: ModuleType) -> dict[str, Any]:
    """Our loss and batches skip the rows that do not count, which `enable()` cannot know."""
    return {name: _on_ours(getattr(module, name), chosen) for name in ("train", "evaluate")}


def _on_ours(theirs: Callable[..., Any], chosen: dict[str, Any]) -> Callable[..., Any]:
    """mlx-lm has no flag for the loss and the batches, and binds its own as default arguments."""
    ours = {"loss": partial(lm.loss, **chosen), "iterate_batches": lm.iterate_batches}

    def call(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(theirs).bind(*args, **kwargs).arguments
        if taken := " and ".join(name for name in ours if name in given):
            change = f"mlx_lm.lora gives {theirs.__name__} its own {taken}"
            upstream.fall_back("lora", change, **chosen)
            return theirs(*args, **kwargs)
        return theirs(*args, **kwargs, **ours)

    return call
