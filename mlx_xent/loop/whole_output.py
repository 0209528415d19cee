"""A head's whole output, for the ops that cannot go by chunks. logits/storage.py says when."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ..accounting.observer import FindGradients
from ..compat.autodiff import NamedArrays, float_names
from ..compat.custom_op import custom_op
from ..compat.pacing import Pacer
from ..heads.head import Head
from .chunking import ChunkSize, chunk_slices, cut_into_chunks


@dataclass(eq=False)
class WholeOutput:
    """The one lazy array from which all `Logits` of the same rows of a head are made."""

    array: mx.array | None = None  # (..., V), and not evaluated unless it is needed
    is_taken: bool = False  # whether an unknown op has it, or it has been evaluated
    has_given_logits: bool = False  # whether a pass over these very rows may have handed some out
    leases: list[Any] = field(default_factory=list)  # weak references to those of its `Logits`


@dataclass(eq=False)
class Storage:
    """How the outputs of one call of a head are computed if they have to be stored.

    Attributes:
        chunk_size: If given, they agree with a pass by such chunks.
        is_fixed: Whether they have to stay what the layer's own call gave.
        layer_output: What that call gave, if there was one.
        projections: Weak references to those that have a whole output.
        reads: Weak references to the call's recorded reads.
        has_unrecorded_reads: Whether it may have others, such as those inside a transform.
        find_gradients: It tells the observer which matmuls a gradient through them takes.
    """

    chunk_size: ChunkSize | None = None
    is_fixed: bool = False
    layer_output: mx.array | None = None
    projections: list[Any] = field(default_factory=list)
    reads: list[Any] = field(default_factory=list)
    has_unrecorded_reads: bool = False
    find_gradients: FindGradients = lambda: None


def build_whole_output(head: Head, chunk_size: ChunkSize | None) -> mx.array:
    """Return the logits (N, V) from one matmul, or bit for bit as a pass by these chunks has them.

    Either way their gradient is that of one matmul.
    """
    if chunk_size is None:
        return head.logits()

    def by_chunks(arrays: NamedArrays) -> tuple[NamedArrays, Any]:
        whole = head.with_arrays(arrays)
        chunks = chunk_slices(len(arrays["x"]), chunk_size.rows)
        whole = whole.prepared_for_pass(chunks[0].stop, chunk_size.bytes, Pacer(arrays["weight"]))
        hidden_chunks = cut_into_chunks([whole.per_row], chunks)
        parts = [whole.with_arrays(hidden).logits() for (hidden,) in hidden_chunks]
        return {"logits": mx.concatenate(parts)}, ()

    def at_once(arrays: NamedArrays) -> NamedArrays:
        return {"logits": head.with_arrays(arrays).logits()}

    return custom_op(by_chunks, at_once, head.arrays, tapped=float_names(head.arrays))["logits"]
