"""Run a Python program, unedited, under mlx_xent.enable()."""

import argparse
import atexit
import builtins
import contextlib
import functools
import os
import pkgutil
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Callable
from importlib import machinery
from types import ModuleType, TracebackType
from typing import Any

import mlx.core as mx

from ..hooks import sightings, switch
from ..logits.array import checked

# What the interpreter itself calls for `-m`. Unlike run_module, it runs in the lasting `__main__`.
_run_module = runpy._run_module_as_main  # type: ignore[attr-defined]


def run(words: list[str]) -> int:
    parser, n_ours = _parser(), _count_ours(words)
    args = parser.parse_args(words[:n_ours])
    switch.enable(**options(parser, args))
    # Handlers run last to first, after the program's threads have ended.
    atexit.register(_close, os.getpid(), _lasting_peak())

    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):  # Later interpreters make the annotations on demand.
        vars(main).update(__annotations__={})
    sys.argv[:] = ["-m" if args.script is None else args.script, *words[n_ours:]]
    try:
        if args.script is None:
            _run_module(args.module)
        else:
            _run_script(args.script, main)
    except SystemExit:
        raise
    except BaseException as error:
        # The interpreter reports it, so that the exit status is its own, also after Ctrl-C.
        _hide_our_frames(error)
        sys.excepthook = functools.partial(_report, sys.excepthook, error.__traceback__)
        raise
    return 0


def summary(peak: int) -> str:
    seen, chunked = sightings.count()
    heads = f"{seen} head{'' if seen == 1 else 's'} seen, {chunked} read by chunks"
    return f"{heads}; {peak_memory(peak)}"


def peak_memory(peak: int) -> str:
    size = f"{peak / 2**30:.2f} GiB" if peak >= 2**30 else f"{peak / 2**20:.1f} MiB"
    return f"peak memory {size}."


def add_options(parser: argparse.ArgumentParser) -> None:
    meaning = "the size of a chunk of logits"
    parser.add_argument("--max-logit-bytes", type=int, metavar="N", help=meaning)
    meaning = "the share of the classes that the gradient takes exactly, such as 0.125"
    parser.add_argument("--sparse-gradient", type=float, metavar="S", help=meaning)


def options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Any]:
    """Those of `add_options` that were given, for `enable` or `lm.loss`."""
    try:
        return checked(None, args.max_logit_bytes, None, args.sparse_gradient).given()
    except ValueError as error:
        parser.error(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mlx_xent run",
        usage="%(prog)s [--max-logit-bytes N] [--sparse-gradient S] (SCRIPT | -m MODULE) [ARGS...]",
        description=__doc__,
        epilog="All that follows SCRIPT or MODULE goes to the program.",
    )
    add_options(parser)
    program = parser.add_mutually_exclusive_group(required=True)
    program.add_argument(
        "script", nargs="?", metavar="SCRIPT", help="a file, folder or zip, or a console script"
    )
    program.add_argument("-m", dest="module", help="a module or package, as for `python -m`")
    return parser


def _count_ours(words: list[str]) -> int:
    """The words up to the program's name. argparse would also look at those after it."""
    n = 0
    while n < len(words) and words[n].startswith("-"):
        if words[n] in ("-m", "--"):
            return n + 2
        if words[n].startswith("-m"):
            break
        n += 1 if "=" in words[n] else 2
    return n + 1


def _run_script(script: str, main: ModuleType) -> None:
    if not os.path.exists(script) and not os.path.dirname(script):
        script = sys.argv[0] = _console_script(script) or script
    path = os.getcwd() if script == "." else os.path.join(os.getcwd(), script)  # not normalized
    has_first_entry = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    if pkgutil.get_importer(path):  # a folder or a zip
        sys.path[:has_first_entry] = [path]
        _run_module("__main__", alter_argv=False)
        return
    if has_first_entry:
        sys.path[0] = os.path.dirname(os.path.realpath(path))

    is_compiled = path.endswith(".pyc")
    kind = machinery.SourcelessFileLoader if is_compiled else machinery.SourceFileLoader
    loader = kind("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        why = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {why}", file=sys.stderr)
        sys.exit(2)
    code: Any = loader.get_code("__main__") if is_compiled else compile(source, path, "exec")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    try:
        exec(code, vars(main))
    finally:
        _flush()  # as Python does after a script, so that its output precedes a traceback


def _console_script(name: str) -> str | None:
    """This Python's own come first: its environment need not be activated."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if path := shutil.which(name, path=folders):
        with open(path, "rb") as file:
            # If Python's path is long, pip names it in the second line.
            start = file.readline(4096) + file.readline(4096)
        if not (start.startswith(b"#!") and b"python" in start):
            _parser().error(f"{path} is not a Python script")
    return path


def _hide_our_frames(error: BaseException | None) -> None:
    """Those that stock MLX would not have, also in the exceptions that led to `error`."""
    package, seen = os.path.dirname(os.path.dirname(__file__)), set()
    ours = (__file__, *(os.path.join(package, folder, "") for folder in ("hooks", "logits")))
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        kept, entry = [], error.__traceback__
        while entry:
            if not entry.tb_frame.f_code.co_filename.startswith(ours):
                kept.append(entry)
            entry = entry.tb_next
        error.__traceback__ = None
        for entry in reversed(kept):
            entry.tb_next, error.__traceback__ = error.__traceback__, entry
        error = error.__cause__ or error.__context__


def _report(
    hook: Callable[..., Any], frames: TracebackType | None, kind: type, error: BaseException, _: Any
) -> None:
    """The program's `sys.excepthook`, without the frames that were added on the way out."""
    sys.excepthook, sys.last_traceback = hook, frames
    hook(kind, error.with_traceback(frames), frames)


def _lasting_peak() -> Callable[[], int]:
    """`mx.get_peak_memory`, but over the whole run, however often the program resets it."""
    highest, get_peak = 0, mx.get_peak_memory

    def peak() -> int:
        nonlocal highest
        return (highest := max(highest, get_peak()))

    def noting(reset: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(reset)
        def hook(*args: Any, **options: Any) -> None:
            peak()
            reset(*args, **options)

        return hook

    for owner in mx, mx.metal:
        if reset := vars(owner).get("reset_peak_memory"):
            vars(owner)["reset_peak_memory"] = noting(reset)
    return peak


def _close(pid: int, peak: Callable[[], int]) -> None:
    if os.getpid() == pid:  # a forked child inherits this handler
        _flush()
        with contextlib.suppress(OSError):  # sys.stderr may be replaced or closed
            os.write(2, f"mlx_xent: {summary(peak())}\n".encode())


def _flush() -> None:
    for stream in sys.stderr, sys.stdout:
        with contextlib.suppress(Exception):  # Python reports a broken one when it exits
            stream.flush()
