"""A baseline for measuring memory."""

import gc

import mlx.core as mx


def settled_memory():
    """The bytes in use, once garbage and finished work have let go of theirs."""
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()
