"""Run mlx_lm.perplexity, with its flags, without storing the logits."""

from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.nn as nn

from .. import lm, losses
from . import upstream


def run(flags: list[str]) -> int:
    return upstream.run("perplexity", "perplexity", flags, _replacements)


def _replacements(module: ModuleType) -> dict[str, Any]:
    theirs = module.eval_ppl

    def eval_ppl(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return theirs(partial(lm.logits, model), *args, **kwargs)

    return {"eval_ppl": eval_ppl, "nn": SimpleNamespace(losses=losses)}
