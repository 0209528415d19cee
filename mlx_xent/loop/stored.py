"""A head's whole output, for the ops that cannot go by chunks. logits/storage.py says when."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.autodiff import Named, floats, fused
from ..heads.head import Head
from .chunks import logits_of_chunks


class Chunking(NamedTuple):
    """The most that a chunk holds."""

    rows: int
    bytes: int


@dataclass(eq=False)
class StoredOutput:
    """The one array that all `Logits` of the same rows are made from."""

    array: mx.array | None = None  # (..., V), and not evaluated until it is needed
    is_taken: bool = False  # whether an unknown op has it, or it has been evaluated
    leases: list[Any] = field(default_factory=list)  # weak references


@dataclass(eq=False)
class Storage:
    """How the outputs of one call of a head are stored."""

    chunking: Chunking | None = None  # if they have to agree with a pass
    is_fixed: bool = False  # whether they have to stay what the layer's own call gave
    projections: list[Any] = field(default_factory=list)  # weak references


def whole_output(head: Head, chunking: Chunking | None) -> mx.array:
    """The logits (N, V), from one matmul or from those of a pass. The gradient takes one."""
    if chunking is None:
        return head.forward()[0]

    def by_chunks(arrays: Named) -> tuple[Named, Any]:
        return {"logits": logits_of_chunks(head.updated(arrays), *chunking)}, ()

    def at_once(arrays: Named) -> Named:
        return {"logits": head.updated(arrays).forward()[0]}

    return fused(by_chunks, at_once, head.arrays, tapped=floats(head.arrays))["logits"]
