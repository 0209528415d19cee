"""Finds out whether the left side of `total += x` has any other name."""

import sys
from types import FrameType
from typing import Any


class _Probe:
    def __iadd__(self, _: Any) -> Any:
        return sys.getrefcount(self)


def _references_of_a_lone_variable() -> int:
    total: Any = _Probe()
    total += None
    return int(total)


_LONE_VARIABLE = _references_of_a_lone_variable()


def has_no_other_name(x: object, n_references: int, caller: FrameType) -> bool:
    """Whether an in-place operator may return another object than `x`, and nobody can tell.

    The variable on the left is bound to whatever the operator returns. Any other name of `x` would
    miss later edits. Python shows names only as a count, which the operator has to take by its own
    `sys.getrefcount(self)`. See `test_a_sum_in_place_reaches_every_name_of_its_array`.
    """
    if n_references > _LONE_VARIABLE:
        return False
    if sys.version_info < (3, 14):
        return True
    # From then on, an argument may borrow the reference of its caller, and is not counted.
    code = caller.f_code
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return all(caller.f_locals.get(name) is not x for name in arguments)
