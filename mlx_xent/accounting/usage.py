"""The totals of each head that `enable()` has seen."""

import enum
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .places import Place, Stack, caller_of_model


class StoringOp(NamedTuple):
    name: str
    place: Place


class Usage(NamedTuple):
    """What some calls of a head have cost. Work is counted in rows times matmuls.

    Attributes:
        rows: Those that were projected, apart from those that a backward pass projected again.
        whole_bytes: The size of the largest call's logits.
        chunk_bytes: The size of the largest chunk.
        stored_bytes: The most that one call has stored.
        storing_op: The op that did so, if it was seen.
        result_bytes: The most that the reads of one call have given, at several values a row.
        has_unknown_work: Whether some work could not be counted.
    """

    rows: int = 0
    work: int = 0
    stock_rows: int = 0
    stock_work: int = 0
    whole_bytes: int = 0
    chunk_bytes: int = 0
    stored_bytes: int = 0
    storing_op: StoringOp | None = None
    result_bytes: int = 0
    has_unknown_work: bool = False

    def plus(self, other: "Usage") -> "Usage":
        more_stored = other if other.stored_bytes > self.stored_bytes else self
        return Usage(
            rows=self.rows + other.rows,
            work=self.work + other.work,
            stock_rows=self.stock_rows + other.stock_rows,
            stock_work=self.stock_work + other.stock_work,
            whole_bytes=max(self.whole_bytes, other.whole_bytes),
            chunk_bytes=max(self.chunk_bytes, other.chunk_bytes),
            stored_bytes=more_stored.stored_bytes,
            storing_op=more_stored.storing_op,
            result_bytes=max(self.result_bytes, other.result_bytes),
            has_unknown_work=self.has_unknown_work or other.has_unknown_work,
        )


class Omission(enum.Enum):
    """Why some calls of a head are not in its usage."""

    SMALL = "Their logits were too few to gain anything."
    PLAIN = "They were inside a transform in which logits are plain arrays."
    UNSEEN = "They were inside a compiled function whose calls the hooks cannot see."


@dataclass(eq=False)
class HeadStats:
    """One head.

    Attributes:
        place: Where the model was first called, or first called to any effect if that came later.
        omitted: For each reason, the size of the largest logits among those calls.
    """

    hidden_size: int
    classes: int
    place: Place | None = None
    is_followed: bool = False
    usage: Usage = Usage()
    omitted: dict[Omission, int] = field(default_factory=dict)

    def note_followed(self, stack: Stack) -> None:
        if not self.is_followed:
            self.is_followed = True
            self.place = caller_of_model(stack)

    def note_omitted(self, why: Omission, n_bytes: int, stack: Stack) -> None:
        self.place = self.place or caller_of_model(stack)
        self.omitted[why] = max(self.omitted.get(why, 0), n_bytes)


every_head: list[HeadStats] = []
_by_key: dict[tuple[int, int, int], HeadStats] = {}  # while the owner is alive


def stats_of(owner: Any, hidden_size: int, classes: int) -> HeadStats:
    """Return a head's stats. `owner` is a module that stands for it, or None if it has none."""
    key = id(owner), hidden_size, classes
    new = HeadStats(hidden_size, classes)
    stats = _by_key.setdefault(key, new)
    if stats is new:
        every_head.append(stats)
        if owner is not None:
            weakref.finalize(owner, _by_key.pop, key, None)
    return stats
