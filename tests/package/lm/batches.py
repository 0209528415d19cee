"""These say which tokens of `toy_lm.BATCH` count, in the form that mlx-lm's trainer uses."""

import mlx.core as mx

LENGTHS = mx.array([[0, 9], [3, 6], [2, 4]])


def counted(lengths):
    """Return the mask of the targets that lie between each first and last position."""
    return mx.array([[low <= i <= high for i in range(1, 9)] for low, high in lengths.tolist()])
