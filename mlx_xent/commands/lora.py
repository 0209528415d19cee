"""Run mlx_lm.lora, with its flags and config files, on the logit-free loss."""

import sys
from functools import partial
from typing import Any
from unittest.mock import patch

from .. import lm


def run(flags: list[str]) -> int:
    try:
        from mlx_lm import lora
    except ModuleNotFoundError as error:
        print(f"lora needs mlx-lm, from the `lm` extra: {error}", file=sys.stderr)
        return 2

    # mlx-lm has no flag for these, and binds its own as default arguments.
    ours: dict[str, Any] = {"loss": lm.loss, "iterate_batches": lm.iterate_batches}
    print("mlx_xent: the logit-free loss is on.", file=sys.stderr)
    with (
        patch.object(lora, "train", partial(lora.train, **ours)),
        patch.object(lora, "evaluate", partial(lora.evaluate, **ours)),
        patch.object(sys, "argv", ["python -m mlx_xent lora", *flags]),
    ):
        lora.main()
    return 0
