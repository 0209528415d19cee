"""The heads that `enable` has seen, and what became of their outputs."""

import sys
import warnings
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

import mlx.nn as nn

Place = tuple[CodeType, int]  # and its line

_LIBRARIES = tuple(f"{Path(file).parents[1]}/" for file in (__file__, nn.__file__))


@dataclass
class Sighting:
    is_read: bool = False


_all: list[Sighting] = []
_alive: dict[int, Sighting] = {}  # by the layer's id
_warned: set[tuple[str, int]] = set()


def count() -> tuple[int, int]:
    """How many heads have been seen, and how many of them were read by chunks."""
    return len(_all), sum(head.is_read for head in _all)


def seen(layer: nn.Module) -> Sighting:
    if _alive.setdefault(id(layer), new := Sighting()) is new:
        _all.append(new)
        weakref.finalize(layer, _alive.pop, id(layer), None)
    return _alive[id(layer)]


class Output:
    """That of one call of a head."""

    def __init__(self, head: Sighting) -> None:
        self.head, self.stack = head, list[Place]()  # the innermost first
        frame = sys._getframe()
        while frame := frame.f_back:  # type: ignore[assignment]
            self.stack.append((frame.f_code, frame.f_lineno))

    def was_read(self) -> None:
        self.head.is_read = True

    def was_stored(self) -> None:
        code, line = _caller_of_model(self.stack)
        if (code.co_filename, line) not in _warned:
            _warned.add((code.co_filename, line))
            message = (
                "mlx_xent is storing the logits of the model that is called here: an op that it "
                "does not know has taken them, and a gradient flows through them. The result is "
                "not affected."
            )
            warnings.warn_explicit(message, RuntimeWarning, code.co_filename, line)


def _caller_of_model(stack: list[Place]) -> Place:
    """The first place beyond the outermost module's `__call__` that is not MLX's or ours."""
    classes, calls = [nn.Module], set()
    for cls in classes:
        classes += cls.__subclasses__()
        calls.add(getattr(vars(cls).get("__call__"), "__code__", None))
    theirs = [place for place in stack if not place[0].co_filename.startswith(_LIBRARIES)]
    last = max((i for i, (code, _) in enumerate(theirs) if code in calls), default=-1)
    return (theirs[last + 1 :] or stack[-1:])[0]
