"""Keeps a `Logits` to one computation of its head: the chunks, or the stored array.

A matmul rounds by its shape, so the two differ in their last bits. A comparison amplifies that: the
fifth largest logit of a stored row may lie just above the same logit in a chunk, and a top-k mask
then drops it. So whichever computation the program takes values from first serves all later uses.

- Once an op that we do not know has taken the array, it is stored anyway. Every `Logits` of those
  rows then gives up its recipe, and later reads use the array.
- Once a pass may have handed out some of the logits, as `max` or `topk` does, the arrays that
  nobody has taken yet are made again, from the very chunks of that pass.

Where the hooks see the op that stores the logits, fallback.py can often drop the passes instead.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from ..compat.arrays import LiveArrays, keep_until_evaluated, overwrite
from ..compat.graph_state import is_evaluated
from ..loop.head_call import Projection
from .recipe import Recipe

live_logits = LiveArrays()  # those that have been granted a lease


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


def grant_lease(
    owner: Any, recipe: Recipe, array: mx.array, on_gradient: Callable[[Lease], None]
) -> "weakref.ref[Lease]":
    """Make `owner` the `array`, behind a node that holds a new lease."""
    lease = Lease(recipe, array, weakref.ref(owner))
    leased, reference = keep_until_evaluated(array, lease, on_gradient)
    overwrite(owner, leased)
    live_logits.add(owner)
    if not recipe.is_narrow:  # A few classes come from a pass, and so store no head's output.
        for projection in recipe.projections:
            projection.output.leases.append(reference)
    return reference


def is_stored(projection: Projection) -> bool:
    """Whether the program has taken the head's output for these rows as an array."""
    output = projection.output
    if not output.is_taken and output.array is not None:
        leases = list(output.leases)  # Checking them adds new ones.
        output.is_taken = is_evaluated(output.array) or any(map(_is_held_elsewhere, leases))
        output.leases = [reference for reference in output.leases if reference()]
    return output.is_taken


def agree_with_chunks(recipe: Recipe, n_logits: int = 1) -> None:
    """Give its heads' arrays the bits of its chunks, before a pass that may hand out logits."""
    if recipe.settings.group is not None:  # A shard's array is never used.
        return
    for call in (projection.call for projection in recipe.projections):
        if call.storage.chunk_size is not None or call.storage.is_fixed:
            continue
        alive = [reference() for reference in call.storage.projections]
        free = [p for p in alive if p is not None and not is_stored(p)]
        owners = {id(owner): owner for projection in free for owner in _owners(projection)}
        call.storage.chunk_size = recipe.chunk_size(n_logits)
        for projection in free:
            projection.output.array = None
        for owner in owners.values():
            owner._rebuild()


def agree_with_thresholds(recipe: Recipe) -> None:
    """Call this before a comparison stores its rows, as in `z[i] >= kth[i]`.

    If only a pass over more rows has handed out logits, they have to be cut from that one's output.
    """
    for projection in recipe.projections:
        source: Projection | None = projection
        while source is not None and not source.output.has_given_logits:
            source = source.parent
        if source is None or source is projection or is_stored(projection):
            continue
        logits = source.whole_output()
        for selection in projection.selections[len(source.selections) :]:
            logits = selection(logits)
        projection.output.array = logits
        for owner in _owners(projection):
            owner._rebuild()
        source.output.is_taken = True


def can_agree_with_chunks(recipe: Recipe) -> bool:
    """Whether none of its heads' arrays is tied to a computation of another shape yet."""
    chunk_rows = recipe.chunk_size().rows
    for call in (projection.call for projection in recipe.projections):
        tied_to = call.storage.chunk_size
        if call.storage.is_fixed or (tied_to is not None and tied_to.rows != chunk_rows):
            return False
    return True


def _is_held_elsewhere(reference: "weakref.ref[Lease]") -> bool:
    """Whether the lease outlives its owner's use of it."""
    owner = _owner(reference)
    if owner is not None:
        owner._renew_lease()
    return reference() is not None


def _owner(reference: "weakref.ref[Lease]") -> Owner | None:
    lease = reference()
    return None if lease is None else lease.owner()


def _owners(projection: Projection) -> list[Owner]:
    return [owner for owner in map(_owner, projection.output.leases) if owner is not None]
