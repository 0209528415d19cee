"""Run mlx_lm.lora, with its flags and config files, on the logit-free loss."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import lm
from . import upstream


def run(flags: list[str]) -> int:
    return upstream.run("lora", flags, _replacements)


def _replacements(module: ModuleType) -> dict[str, Any]:
    """Our loss and batches skip the rows that do not count, which `enable()` cannot know."""
    return {name: _on_ours(getattr(module, name)) for name in ("train", "evaluate")}


def _on_ours(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """mlx-lm has no flag for the loss and the batches, and binds its own as default arguments."""
    ours = {"loss": lm.loss, "iterate_batches": lm.iterate_batches}

    def call(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(theirs).bind(*args, **kwargs).arguments
        if taken := " and ".join(name for name in ours if name in given):
            upstream.fall_back("lora", f"mlx_lm.lora gives {theirs.__name__} its own {taken}")
            return theirs(*args, **kwargs)
        return theirs(*args, **kwargs, **ours)

    return call
