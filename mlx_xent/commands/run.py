"""The `run` command: it calls `enable()`, runs the user's program, and prints the report."""

import argparse
import atexit
import contextlib
import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..accounting import report
from ..hooks.enable import enable
from . import interpreter, loss_options

HELP = "Run a Python program, unedited, under mlx_xent.enable()."
_USAGE = (
    "%(prog)s [--off] [--classes N] [--max-logit-bytes SIZE] [--sparse-gradient S] "
    "(SCRIPT | -m MODULE) [ARGS...]"
)


def run(words: list[str]) -> int:
    """Run the command. `words` are our flags, the program's name, and the program's arguments."""
    parser = _make_parser()
    start = _start_of_program_arguments(words)
    args = parser.parse_args(words[:start])
    options = loss_options.from_args(parser, args)
    if not args.off:
        enable(**options, classes=args.classes)
    has_failed = False
    main_pid, get_peak_bytes = os.getpid(), _track_peak_memory()
    # Exit handlers run last to first, after the program's threads have ended, so this one is last.
    atexit.register(lambda: _print_report(main_pid, get_peak_bytes, args.off, has_failed))

    try:
        if args.script is None:
            interpreter.run_module(args.module, words[start:])
        else:
            interpreter.run_script(_find_script(args.script, parser), words[start:])
    except BaseException as error:
        has_failed = not isinstance(error, SystemExit) or error.code not in (0, None)
        raise
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx_xent run",
        usage=_USAGE,
        description=HELP,
        epilog="All that follows SCRIPT or MODULE goes to the program.",
    )
    parser.add_argument(
        "--off", action="store_true", help="run on stock MLX and print the peak, for comparison"
    )
    parser.add_argument(
        "--classes",
        type=_widths,
        action="extend",
        metavar="N",
        help="the width of a head that is not found otherwise; several may be given, as 1024,2048",
    )
    loss_options.add_arguments(parser)
    program = parser.add_mutually_exclusive_group(required=True)
    program.add_argument(
        "script", nargs="?", metavar="SCRIPT", help="a file, folder or zip, or a console script"
    )
    program.add_argument("-m", dest="module", help="a module or package, as for `python -m`")
    return parser


def _widths(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer, or a list of them")
    return [int(word) for word in words]


def _start_of_program_arguments(words: list[str]) -> int:
    """Return the index after the program's name. argparse would parse the words beyond it too."""
    index = 0
    while index < len(words) and words[index].startswith("-"):
        flag = words[index]
        if flag in ("-m", "--"):  # The next word is the name.
            return index + 2
        if flag.startswith("-m"):  # The name is attached, as in `-mmodule`.
            return index + 1
        # Each of our other flags takes a value, after "=" or as the next word.
        is_off = len(flag) > 2 and "--off".startswith(flag)
        index += 1 if is_off or "=" in flag else 2
    return index + 1


def _find_script(name: str, parser: argparse.ArgumentParser) -> str:
    """Return the path of the console script `name`, or else `name` as it is."""
    is_path = os.path.exists(name) or os.path.dirname(name) != ""
    if is_path:
        return name
    # This Python's scripts come before PATH's, since its environment need not be activated.
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        return name
    if not _is_python_script(path):
        parser.error(f"{path} is not a Python script")
    return path


def _is_python_script(path: str) -> bool:
    with open(path, "rb") as file:
        # If Python's path is long, pip names it in the second line.
        first_lines = file.readline(4096) + file.readline(4096)
    return first_lines.startswith(b"#!") and b"python" in first_lines


def _track_peak_memory() -> Callable[[], int]:
    """Return a function that gives the peak bytes of the whole run.

    The program may reset MLX's peak, so `mx.reset_peak_memory` is wrapped to save the peak first.
    """
    get_peak_memory = mx.get_peak_memory
    highest = 0

    def update_peak() -> int:
        nonlocal highest
        highest = max(highest, get_peak_memory())
        return highest

    def wrap_reset(reset: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(reset)
        def save_peak_and_reset(*args: Any, **kwargs: Any) -> None:
            update_peak()
            reset(*args, **kwargs)

        return save_peak_and_reset

    for module in mx, mx.metal:
        reset = vars(module).get("reset_peak_memory")
        if reset is not None:
            vars(module)["reset_peak_memory"] = wrap_reset(reset)
    return update_peak


def _print_report(
    main_pid: int, get_peak_bytes: Callable[[], int], is_off: bool, has_failed: bool
) -> None:
    if os.getpid() != main_pid:  # A forked child inherits the exit handlers.
        return
    interpreter.flush_output()
    peak = report.peak_memory(get_peak_bytes())
    lines = [f"off; {peak}"] if is_off else [*report.lines_of_heads(has_failed), peak]
    # It goes to the file descriptor, since the program may replace or close `sys.stderr`.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(report.as_text(lines) + "\n"))
