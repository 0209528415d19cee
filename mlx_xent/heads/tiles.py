"""Cuts rows or classes into pieces of a size that suits a matmul."""

from ..compat.arithmetic import ceildiv

TILE = 64  # Matmuls work in whole tiles of this many rows or classes.


def round_up_to_tiles(n: int) -> int:
    return TILE * ceildiv(n, TILE)


def slices_of(length: int, size: int) -> list[slice]:
    """Return consecutive slices of `size` that cover `length`. The last may reach past its end."""
    return [slice(start, start + size) for start in range(0, length, size)]
