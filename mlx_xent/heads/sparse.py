"""An approximate gradient of the hidden states, for a fraction of its matmul.

Once a model has learned, nearly all of a chunk's gradient lies in few classes. Those are taken
exactly. The others share one mean row of the weight, so that their sum still counts.
"""

import math

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from .float16 import MEAN_SCALE
from .tiles import round_up_to_tiles, slices_of
from .weight import Weight

_MIN_TILED_CLASSES = 1024  # From this many exact classes on, they are rounded up to whole tiles.
_MAX_GROUP_ROWS = 512  # The rows of a group share their exact classes. The error grows with them.


def matmul(dz: mx.array, weight: Weight, share: float) -> mx.array:
    """Return about `dz @ weight` (n, H), with this share of the classes of dz (n, V) exact."""
    n_rows, classes = dz.shape
    n_exact = math.ceil(share * classes)
    if n_exact >= _MIN_TILED_CLASSES:
        n_exact = round_up_to_tiles(n_exact)
    if n_exact >= classes or not n_rows:
        return weight.matmul(dz, transpose=False)
    group_rows = ceildiv(n_rows, ceildiv(n_rows, _MAX_GROUP_ROWS))
    groups = [dz[rows] for rows in slices_of(n_rows, group_rows)]
    return mx.concatenate([_matmul_of_group(group, weight, n_exact) for group in groups])


def _matmul_of_group(dz: mx.array, weight: Weight, n_exact: int) -> mx.array:
    # This is abs(dz).max(0), without a copy of dz.
    magnitudes = mx.maximum(dz.max(0), -dz.min(0)).astype(mx.float32)  # (V,)
    exact_classes = mx.sort(mx.argpartition(-magnitudes, n_exact - 1)[:n_exact])  # (k,)
    exact_dz = mx.take_along_axis(dz, exact_classes[None], axis=1)  # (n, k)
    exact = weight.of_classes(exact_classes).matmul(exact_dz, transpose=False)  # (n, H)

    is_rest = mx.ones(len(weight)).at[exact_classes].add(-1)  # (V,)
    magnitudes = magnitudes * is_rest
    shares = magnitudes * (MEAN_SCALE / mx.maximum(magnitudes.sum(), 1e-30))  # (V,)
    mean_row = weight.matmul(shares.astype(dz.dtype)[None], transpose=False) / MEAN_SCALE  # (1, H)
    rest = dz @ is_rest.astype(dz.dtype)[:, None]  # (n, 1), and a matmul sums it in float32
    return exact + rest * mean_row
