"""Run mlx_lm.perplexity, with its flags, without storing the logits."""

from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import lm, losses
from . import upstream


def run(flags: list[str]) -> int:
    return upstream.run("perplexity", "perplexity", flags, _replacements)


def _replacements(module: ModuleType) -> dict[str, Any]:
    theirs = module.eval_ppl

    def eval_ppl(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        def call(tokens: mx.array) -> SimpleNamespace:
            """mlx-lm casts the logits to float32, which our loss does as it reads them."""
            return SimpleNamespace(astype=lambda _: lm.logits(model, tokens))

        return theirs(call, *args, **kwargs)

    return {"eval_ppl": eval_ppl, "nn": SimpleNamespace(losses=losses)}
