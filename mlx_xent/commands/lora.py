"""Run mlx_lm.lora, with its flags and config files, on the logit-free loss."""

import inspect
from collections.abc import Callable
from typing import Any

from .. import lm
from . import upstream


def run(flags: list[str]) -> int:
    names = "train", "evaluate"
    return upstream.run("lora", "lora", flags, lambda _: {name: _on_ours(name) for name in names})


def _on_ours(name: str) -> Callable[..., Any]:
    """mlx-lm has no flag for the loss and the batches, and binds its own as default arguments."""
    theirs = upstream.find(f"lora.{name}")
    ours: dict[str, Any] = {"loss": lm.loss, "iterate_batches": lm.iterate_batches}

    def call(*args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(theirs)
        free = signature.parameters.keys() - signature.bind(*args, **kwargs).arguments.keys()
        for argument in ours.keys() - free:
            raise upstream.Changed(f"mlx_lm.lora.{name} no longer leaves {argument} to be chosen")
        return theirs(*args, **kwargs, **ours)

    return call
