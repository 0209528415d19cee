"""What the hooks know: the transforms that this thread is inside, and the recipes alive."""

import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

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

recipes = set[Any]()  # weak references to those with a head, on any thread
until_a_recipe: list[dict[Any, Any]] = []  # caches that hold only while there is none


def note_recipe(recipe: Any) -> None:
    recipes.add(weakref.ref(recipe, recipes.discard))  # a WeakSet's callback can swallow Ctrl-C
    for cache in until_a_recipe:
        cache.clear()
