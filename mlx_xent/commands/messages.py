"""The lines that a command adds to the stderr of the program that it runs."""

import sys

from ..accounting.report import PREFIX


def say(message: str) -> None:
    print(f"{PREFIX}{message}", file=sys.stderr)


def fail(message: str) -> int:
    """Say why the command cannot go on, and return its exit status, which is argparse's."""
    say(message)
    return 2
