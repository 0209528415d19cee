"""Counts the heads that `enable()` has found, and warns when their logits are stored after all."""

import sys
import warnings
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

import mlx.nn as nn

Place = tuple[CodeType, int]  # a function's code and a line

# These are the folders of mlx_xent and of MLX.
_LIBRARY_FOLDERS = tuple(f"{Path(file).parents[1]}/" for file in (__file__, nn.__file__))


@dataclass
class HeadStats:
    """What has become of one head's outputs."""

    is_read_by_chunks: bool = False


_every_head: list[HeadStats] = []
_by_layer_id: dict[int, HeadStats] = {}  # while the layer is alive
_warned: set[tuple[str, int]] = set()  # files and lines


def count_heads() -> tuple[int, int]:
    """Return how many heads have been seen, and how many of them were read by chunks."""
    return len(_every_head), sum(stats.is_read_by_chunks for stats in _every_head)


def stats_of(layer: nn.Module) -> HeadStats:
    """Return a head's stats. The first call for a layer counts it as seen."""
    new = HeadStats()
    stats = _by_layer_id.setdefault(id(layer), new)
    if stats is new:
        _every_head.append(stats)
        weakref.finalize(layer, _by_layer_id.pop, id(layer), None)
    return stats


class CallObserver:
    """The `Observer` of one call of a head. It remembers where that call was made."""

    def __init__(self, stats: HeadStats) -> None:
        self.stats = stats
        self.stack: list[Place] = []  # with the innermost call first
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            self.stack.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back

    def was_read(self) -> None:
        self.stats.is_read_by_chunks = True

    def was_stored(self) -> None:
        code, line = _caller_of_model(self.stack)
        if (code.co_filename, line) in _warned:
            return
        _warned.add((code.co_filename, line))
        message = (
            "mlx_xent is storing the logits of the model that is called here: an op that it does "
            "not know has taken them, and a gradient flows through them. The result is not "
            "affected."
        )
        warnings.warn_explicit(message, RuntimeWarning, code.co_filename, line)


def _caller_of_model(stack: list[Place]) -> Place:
    """Return the first place outside every module's `__call__` that is not in MLX or mlx_xent."""
    module_calls = _code_of_module_calls()
    places = [place for place in stack if not place[0].co_filename.startswith(_LIBRARY_FOLDERS)]
    outermost = max((i for i, (code, _) in enumerate(places) if code in module_calls), default=-1)
    callers = places[outermost + 1 :]
    return callers[0] if callers else stack[-1]


def _code_of_module_calls() -> set[CodeType | None]:
    classes = [nn.Module]
    for cls in classes:  # The list grows as the loop goes.
        classes += cls.__subclasses__()
    return {getattr(vars(cls).get("__call__"), "__code__", None) for cls in classes}
