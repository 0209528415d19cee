"""A sparse gradient of the hidden states, for a fraction of its matmul.

Once a model has learned, nearly all of a chunk's gradient lies in few classes. Those are taken
exactly. Each of the others stands in with their mean row of the weight, so that their sum counts.
"""

import math

import mlx.core as mx

from ..compat.arithmetic import ceildiv
from .weight import Weight

_ALIGNED = 1024  # from this many classes on, whole tiles of 64 are kept
_MAX_ROWS = 512  # that share their classes. The error grows with them.
_MEAN_SCALE = 256  # the weights of the mean add up to this, which float16 can hold


def times(dz: mx.array, weight: Weight, share: float) -> mx.array:
    """About `dz @ weight` (n, H), with that share of the classes of dz (n, V) taken exactly."""
    n, classes = dz.shape
    k = math.ceil(share * classes)
    k = k if k < _ALIGNED else 64 * ceildiv(k, 64)
    if k >= classes or not n:
        return weight.times(dz, transpose=False)
    rows = ceildiv(n, ceildiv(n, _MAX_ROWS))
    return mx.concatenate([_times(dz[i : i + rows], weight, k) for i in range(0, n, rows)])


def _times(dz: mx.array, weight: Weight, k: int) -> mx.array:
    size = mx.maximum(dz.max(0), -dz.min(0)).astype(mx.float32)  # (V,), without a copy of dz
    kept = mx.sort(mx.argpartition(-size, k - 1)[:k])  # (k,)
    is_rest = mx.ones(len(weight)).at[kept].add(-1)  # (V,)
    size = size * is_rest
    shares = size * (_MEAN_SCALE / mx.maximum(size.sum(), 1e-30))
    mean = weight.times(shares.astype(dz.dtype)[None], transpose=False) / _MEAN_SCALE  # (1, H)
    rest = dz @ is_rest.astype(dz.dtype)[:, None]  # (n, 1); a matmul sums in float32
    exact = weight.of(kept).times(mx.take_along_axis(dz, kept[None], axis=1), transpose=False)
    return exact + rest * mean
