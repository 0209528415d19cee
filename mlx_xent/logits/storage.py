"""Keeps a `Logits` to one computation of its head: the chunks, or the stored array.

A matmul rounds by its shape, so the two differ in their last bits. A comparison amplifies that: the
fifth largest logit of a stored row may lie just above the same logit in a chunk, and a top-k mask
then drops it. So whichever computation the program takes values from first serves all later uses.

- Once an op that we do not know has taken the array, it is stored anyway. Every `Logits` of those
  rows then gives up its recipe, and later reads use the array.
- Once a pass may have handed out some of the logits, as `max` or `topk` does, the arrays that
  nobody has taken yet are made again, from the very chunks of that pass.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from ..compat.objects import is_evaluated, overwrite, until_evaluated
from ..loop.read import Projection, Source
from ..loop.stored import Chunking
from .recipe import Recipe


class Owner(Protocol):
    """The `Logits` that a lease is for."""

    def _renew_lease(self) -> None: ...

    def _rebuild(self) -> None: ...


@dataclass(eq=False)
class Lease:
    """What a `Logits` knows until it is evaluated. Only the graph of its array keeps this alive.

    MLX does not tell us when an unknown op takes that array. But the op's result then keeps the
    lease alive, even after the `Logits` has been given a new one. Known ops use `array` instead.
    """

    recipe: Recipe
    array: mx.array  # the same values, without the node that holds the lease
    owner: "weakref.ref[Owner]"


def lease(
    owner: Any, recipe: Recipe, array: mx.array, on_gradient: Callable[[Lease], None]
) -> "weakref.ref[Lease]":
    """Make `owner` the `array`, behind a node that holds a new lease."""
    leased, reference = until_evaluated(
        array, Lease(recipe, array, weakref.ref(owner)), on_gradient
    )
    overwrite(owner, leased)
    if not recipe.is_narrow:  # A few classes come from a pass, and so store no head's output.
        for projection in recipe.projections:
            projection.stored.leases.append(reference)
    return reference


def is_stored(projection: Projection) -> bool:
    """Whether the program has taken the head's output for these rows as an array."""
    stored = projection.stored
    if not stored.is_taken and stored.array is not None:
        stored.is_taken = is_evaluated(stored.array) or any(map(_is_taken, list(stored.leases)))
        stored.leases[:] = [reference for reference in stored.leases if reference()]
    return stored.is_taken


def store_as_chunks(source: Source, chunking: Chunking) -> None:
    """From now on, the arrays of this call of a head have the bits of these chunks."""
    if source.storage.chunking is not None or source.storage.is_fixed:
        return
    alive = [p for reference in source.storage.projections if (p := reference())]
    free = [p for p in alive if not is_stored(p)]
    owners = {id(owner): owner for p in free for owner in _owners(p)}
    source.storage.chunking = chunking
    for projection in free:
        projection.stored.array = None
    for owner in owners.values():
        owner._rebuild()


def _is_taken(reference: "weakref.ref[Lease]") -> bool:
    """Whether anything but its owner holds this lease."""
    if (owner := _owner(reference)) is not None:
        owner._renew_lease()
    return reference() is not None


def _owner(reference: "weakref.ref[Lease]") -> Owner | None:
    held = reference()
    return None if held is None else held.owner()


def _owners(projection: Projection) -> list[Owner]:
    return [owner for owner in map(_owner, projection.stored.leases) if owner is not None]
