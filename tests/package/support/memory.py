"""Measures the memory that is in use, and the peak that a function adds to it."""

import gc

import mlx.core as mx

from mlx_xent.commands.measure import peak_bytes
from mlx_xent.compat.pacing import ballast_bytes

CLASSES, SIZE, CHUNK = 16384, 4, 8 << 20  # a head that is nothing beside its chunks


def settled_memory():
    """The bytes in use, once garbage and finished work have let go of theirs."""
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def extra_bytes(function, *inputs, ballasts=1, needs_warm_up=True):
    """The peak beyond the inputs, and up to so many ballasts, which pace small heads on a GPU.

    A first call compiles, so it is not measured. On a GPU it also sets up workspaces, so only
    the CPU can do without it.
    """
    mx.eval(inputs)
    if needs_warm_up or mx.default_device() == mx.gpu:
        mx.eval(function(*inputs))
    before = settled_memory()
    extra, ballast = peak_bytes(lambda: function(*inputs)) - before, ballast_bytes()
    return extra - ballast * min(ballasts, extra // ballast) if ballast else extra
