"""The flags with which `run` and `lora` set the options of the logit-free loss."""

import argparse
from typing import Any

from ..logits.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-logit-bytes", type=int, metavar="N", help="the size of a chunk of logits"
    )
    parser.add_argument(
        "--sparse-gradient",
        type=float,
        metavar="S",
        help="the share of the classes that the gradient takes exactly, such as 0.125",
    )


def from_args(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that the user set, as keywords for `enable` or `lm.loss`.

    An invalid value exits with `parser`'s usage message.
    """
    try:
        settings = Settings(
            max_logit_bytes=args.max_logit_bytes, sparse_gradient=args.sparse_gradient
        ).checked()
    except ValueError as error:
        parser.error(str(error))
    return settings.given()
