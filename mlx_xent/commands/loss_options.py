"""The flags with which `run` and `lora` set the options of the logit-free loss."""

import argparse
import re
from fractions import Fraction
from typing import Any

from ..logits.settings import Settings

_SIZE = re.compile(r"\s*(\d+|\d*\.\d+)\s*(?:([KMGT])(?:i?B)?|B)?\s*", re.IGNORECASE | re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-logit-bytes",
        type=parse_size,
        metavar="SIZE",
        help="the size of a chunk of logits, in bytes or with a unit, such as 32M or 1.5G",
    )
    parser.add_argument(
        "--sparse-gradient",
        type=float,
        metavar="S",
        help="the share of the classes that the gradient takes exactly, such as 0.125",
    )


def parse_size(text: str) -> int:
    """Return the bytes of a size such as "32M". Every unit is a power of 1024."""
    match = _SIZE.fullmatch(text)
    if match is None or ("." in match[1] and not match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 1048576, 32M or 1.5G")
    number, unit = match.groups()
    return int(Fraction(number) * 1024 ** " KMGT".index((unit or " ").upper()))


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
