"""The transforms that this thread is inside, as far as the hooks have seen."""

from contextvars import ContextVar
from typing import NamedTuple

import mlx.nn as nn


class Scope(NamedTuple):
    # Whether no recipe may be made or followed, since the loop has only a first derivative.
    is_plain: bool = False
    # Inside a derivative, the modules that it has updated: those that it is probably taken of.
    updated: list[nn.Module] | None = None
    # Whether `mx.checkpoint` will run this again for its gradient.
    will_repeat: bool = False

    def in_derivative(self) -> "Scope":
        return Scope(self.is_plain or self.updated is not None, [])


PLAIN = Scope(is_plain=True)
scope: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039
