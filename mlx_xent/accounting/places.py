"""Finds the lines of the user's program that a report or a warning should name."""

import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import mlx.nn as nn

Stack = list[tuple[CodeType, int]]  # each function's code and line, with the innermost first

# These are the folders of mlx_xent and of MLX.
_LIBRARY_FOLDERS = tuple(f"{Path(file).parents[1]}/" for file in (__file__, nn.__file__))


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def current_stack() -> Stack:
    """It keeps no frame, and so none of the program's variables."""
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return stack


def innermost_place(stack: Stack) -> Place:
    """Return the first place that is not in MLX or mlx_xent."""
    code, line = (_outside_libraries(stack) or stack[-1:])[0]
    return Place(code.co_filename, line)


def caller_of_model(stack: Stack) -> Place:
    """Return the first such place outside every module's `__call__`."""
    module_calls = _code_of_module_calls()
    places = _outside_libraries(stack)
    outermost = max((i for i, (code, _) in enumerate(places) if code in module_calls), default=-1)
    return innermost_place(places[outermost + 1 :] or stack[-1:])


def _outside_libraries(stack: Stack) -> Stack:
    return [place for place in stack if not place[0].co_filename.startswith(_LIBRARY_FOLDERS)]


def _code_of_module_calls() -> set[CodeType | None]:
    classes = [nn.Module]
    for cls in classes:  # The list grows as the loop goes.
        classes += cls.__subclasses__()
    return {getattr(vars(cls).get("__call__"), "__code__", None) for cls in classes}
