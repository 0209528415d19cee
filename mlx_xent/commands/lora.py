"""Run mlx_lm.lora, with its flags and config files, on the logit-free loss."""

import sys
from functools import partial
from unittest.mock import patch

from .. import lm


def run(flags: list[str]) -> int:
    try:
        from mlx_lm import lora
    except ModuleNotFoundError as error:
        print(f"lora needs mlx-lm, from the `lm` extra: {error}", file=sys.stderr)
        return 2

    # mlx-lm has no flag for the loss, and binds its own as a default argument.
    with (
        patch.object(lora, "train", partial(lora.train, loss=lm.loss)),
        patch.object(lora, "evaluate", partial(lora.evaluate, loss=lm.loss)),
        patch.object(sys, "argv", ["python -m mlx_xent lora", *flags]),
    ):
        lora.main()
    return 0
