"""Noticing a draw from MLX's random state."""

import mlx.core as mx

from mlx_xent.compat.random_state import random_key


def test_a_draw_replaces_the_random_key():
    key = random_key()
    mx.random.normal(key=mx.random.key(1))
    assert random_key() is key
    mx.random.normal()
    assert random_key() is not key
