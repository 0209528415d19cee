"""How many rows a chunk has, and cutting arrays into chunks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compat.arithmetic import ceildiv
from ..compat.autodiff import NamedArrays
from ..compat.pacing import platform
from ..heads.tiles import TILE, slices_of

DEFAULT_ROWS = {"cpu": 512, "metal": 512, "cuda": 2048}
_FEWEST_DEFAULT_ROWS = 512

_CHUNKS_PER_GROUP = 32
# A pass in float32 has several arrays for each chunk, so it takes this many times fewer rows.
_FLOAT32_SHRINKAGE = 4


class ChunkSize(NamedTuple):
    """The most that one chunk of logits holds."""

    rows: int
    bytes: int
    is_default: bool = False  # whether the user has left the choice to us

    @staticmethod
    def smallest(sizes: Sequence["ChunkSize"]) -> "ChunkSize":
        rows, n_bytes, are_default = zip(*sizes, strict=True)
        return ChunkSize(min(rows), min(n_bytes), all(are_default))

    def fixed(self) -> "ChunkSize":
        """Return the same size, which does not grow for a weight's gradient."""
        return self._replace(is_default=False)

    def for_weight_gradient(self, hidden_size: int) -> "ChunkSize":
        """Return the size for a pass that sums the gradient of a weight (V, hidden_size).

        Each chunk reads and writes that whole sum, so a chunk that is much smaller than the weight
        is bound by memory traffic, and saves little memory.
        """
        if not self.is_default or self.rows >= hidden_size:
            return self
        return ChunkSize(hidden_size, self.bytes * hidden_size // self.rows)

    def for_float32(self) -> "ChunkSize":
        """Return the size for a pass that widens half-precision logits."""
        return ChunkSize(max(self.rows // _FLOAT32_SHRINKAGE, 1), self.bytes)


def default_chunk_bytes(row_bytes: int, n_logits: int = 1) -> int:
    """Return a size at which the matmuls outweigh loading the weight, in a pass over `n_logits`."""
    rows = max(DEFAULT_ROWS[platform()] // n_logits, _FEWEST_DEFAULT_ROWS)
    return max(128 << 20, rows * row_bytes)


def chunk_slices(n_rows: int, most_rows: int) -> list[slice]:
    """Return as few chunks as fit, of about the same size. There is always one."""
    tile = TILE if most_rows >= TILE else 1
    n_tiles = max(ceildiv(n_rows, tile), 1)
    n_chunks = 1 if n_rows <= most_rows else ceildiv(n_tiles, most_rows // tile)
    size = ceildiv(n_tiles, n_chunks) * tile
    return slices_of(max(n_rows, 1), size)


def cut_into_chunks(per_row: list[NamedArrays], chunks: list[slice]) -> Iterator[list[NamedArrays]]:
    """Yield the same dicts for each chunk, with only its rows.

    `mx.compile` compares all slices of one array with each other. So many chunks are cut in two
    stages, first into groups.
    """

    def cut(dicts: list[NamedArrays], start: int, stop: int) -> list[NamedArrays]:
        return [{name: x[start:stop] for name, x in arrays.items()} for arrays in dicts]

    for first in range(0, len(chunks), _CHUNKS_PER_GROUP):
        group = chunks[first : first + _CHUNKS_PER_GROUP]
        offset = group[0].start
        of_group = per_row if len(group) == len(chunks) else cut(per_row, offset, group[-1].stop)
        for chunk in group:
            yield cut(of_group, chunk.start - offset, chunk.stop - offset)
