"""Chooses the bounds to trace a compiled function for, from the counts of its calls so far.

A count or a bound is given in eighths of the rows, rounded up, with one number for each pass.
"""

from collections import deque

from ..plan.counting import PARTS

Parts = tuple[int, ...]

_REMEMBERED_CALLS = 32
# If this many of the last calls had new shapes, a trace is made only for the call at hand.
_MOST_CALLS, _LAST_CALLS = 10, 12
_QUANTILES = (0.25, 0.6, 0.9)
# After this many counted calls in a row have dropped no row, counting pauses.
_PATIENCE = 4
# A pause lasts this many calls at first, and twice as many as the last if that brought nothing.
_SHORTEST_PAUSE = 8
_LONGEST_PAUSE = 64


class History:
    """The recent counts of one function, and whether counting has been paying."""

    def __init__(self) -> None:
        self._counts: deque[Parts] = deque(maxlen=_REMEMBERED_CALLS)
        self._were_new: deque[bool] = deque(maxlen=_LAST_CALLS)
        self._calls_in_vain = 0
        self._calls_to_skip = 0
        self._next_pause = _SHORTEST_PAUSE

    def note_call(self, is_new_signature: bool) -> None:
        self._were_new.append(is_new_signature)

    def add(self, counts: Parts) -> None:
        self._counts.append(counts)

    def choose_bounds(self) -> list[Parts]:
        """Return up to three bounds for the shapes of the last call, with the lowest first."""
        last = self._counts[-1]
        if sum(self._were_new) >= _MOST_CALLS:  # This one may never come again either.
            return [last] if min(last) < PARTS else []
        seen = [counts for counts in self._counts if len(counts) == len(last)]
        # The last call says most about its own shapes, and the next may have a few more rows.
        samples = [*seen, last, *(tuple(min(n + 1, PARTS) for n in counts) for counts in seen)]
        of_each_pass = [sorted(column) for column in zip(*samples, strict=True)]
        positions = [int(quantile * len(samples)) for quantile in _QUANTILES]
        bounds = {tuple(column[i] for column in of_each_pass) for i in positions}
        return sorted(each for each in bounds if min(each) < PARTS)

    def should_count(self) -> bool:
        """Whether to count in this call. It is asked once for each."""
        self._calls_to_skip = max(self._calls_to_skip - 1, -1)
        return self._calls_to_skip < 0

    def note_outcome(self, has_dropped_rows: bool) -> None:
        if has_dropped_rows:
            self._calls_in_vain = 0
            self._next_pause = _SHORTEST_PAUSE
            return
        self._calls_in_vain += 1
        if self._calls_in_vain == _PATIENCE:
            self._calls_in_vain = 0
            self._calls_to_skip = self._next_pause
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
