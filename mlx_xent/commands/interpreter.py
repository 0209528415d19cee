"""Runs a program in this process as `python SCRIPT` or `python -m MODULE` would.

The program has to see the usual `sys.argv`, `sys.path` and `__main__`, and its user the usual
traceback and exit status. `runpy`'s public functions differ from the interpreter in those.
"""

import builtins
import contextlib
import functools
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib import machinery
from types import ModuleType, TracebackType
from typing import Any

# The interpreter calls this function for `-m`. It runs the code in `sys.modules["__main__"]`,
# whereas the module that `runpy.run_module` makes is gone when the code returns.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]

# A traceback on stock MLX would have no frames from the files that start with these paths.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_HIDDEN_PATHS = (
    __file__,
    os.path.join(_PACKAGE, "commands", "run.py"),
    os.path.join(_PACKAGE, "hooks", ""),
    os.path.join(_PACKAGE, "logits", ""),
)


def run_module(module: str, arguments: list[str]) -> None:
    """Do what `python -m module arguments` does."""
    sys.argv[:] = ["-m", *arguments]  # runpy puts the module's path in place of "-m".
    _start_path_with(os.getcwd())
    _run_in_new_main(functools.partial(_run_module_as_main, module))


def run_script(script: str, arguments: list[str]) -> None:
    """Do what `python script arguments` does, for a file, a folder or a zip."""
    sys.argv[:] = [script, *arguments]
    _run_in_new_main(functools.partial(_run_path, script))


def flush_output() -> None:
    for stream in sys.stderr, sys.stdout:
        with contextlib.suppress(Exception):  # Python reports a broken stream when it exits.
            stream.flush()


def _run_in_new_main(run_program: Callable[[], None]) -> None:
    """Give the program an empty `__main__`, and keep our frames out of its traceback."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):  # Later interpreters make the annotations on demand.
        vars(main).update(__annotations__={})
    sys.modules["__main__"] = main
    try:
        run_program()
    except SystemExit:
        raise
    except BaseException as error:
        # The error goes on to the interpreter, so that the exit status is the usual one, also
        # after Ctrl-C. It gains frames on the way, so the hook reports the traceback as of now.
        _hide_our_frames(error)
        sys.excepthook = functools.partial(_report_error, sys.excepthook, error.__traceback__)
        raise


def _run_path(script: str) -> None:
    # The interpreter makes the path absolute, but does not normalize it.
    path = os.getcwd() if script == "." else os.path.join(os.getcwd(), script)
    is_folder_or_zip = pkgutil.get_importer(path) is not None
    if is_folder_or_zip:
        if not _start_path_with(path):
            sys.path.insert(0, path)
        _run_module_as_main("__main__", alter_argv=False)
    else:
        _start_path_with(os.path.dirname(os.path.realpath(path)))
        _run_file(path)


def _start_path_with(folder: str) -> bool:
    """Replace the entry that Python has put first in `sys.path` for us. Return whether it had.

    That is the current folder, or the folder of the `mlx_xent` command, unless -P or -I forbade it.
    """
    has_entry = not getattr(sys.flags, "safe_path", sys.flags.isolated)  # Python 3.10 has no -P.
    if has_entry:
        sys.path[0] = folder
    return has_entry


def _run_file(path: str) -> None:
    """Run a file of source or of bytecode in `__main__`."""
    is_bytecode = path.endswith(".pyc")
    loader_class = machinery.SourcelessFileLoader if is_bytecode else machinery.SourceFileLoader
    loader = loader_class("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        sys.exit(2)
    code: Any = loader.get_code("__main__") if is_bytecode else compile(source, path, "exec")
    main_globals = vars(sys.modules["__main__"])
    main_globals.update(__file__=path, __cached__=None, __loader__=loader)
    try:
        exec(code, main_globals)
    finally:
        flush_output()  # Python does so after a script, so that its output precedes a traceback.


def _hide_our_frames(error: BaseException | None) -> None:
    """Take our frames out of the traceback of `error`, and of the exceptions that led to it."""
    visited = set()  # A chain of exceptions can be a cycle.
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        error.__traceback__ = _without_our_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Relink the entries of `traceback` that are not hidden, and return the first."""
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(_HIDDEN_PATHS):
            kept.append(traceback)
        traceback = traceback.tb_next
    first = None
    for entry in reversed(kept):
        entry.tb_next = first
        first = entry
    return first


def _report_error(
    program_hook: Callable[..., Any],
    traceback: TracebackType | None,
    error_type: type,
    error: BaseException,
    _full_traceback: TracebackType | None,
) -> None:
    """Restore the program's `sys.excepthook`, and call it with the shortened `traceback`."""
    sys.excepthook = program_hook
    sys.last_traceback = traceback
    program_hook(error_type, error.with_traceback(traceback), traceback)
