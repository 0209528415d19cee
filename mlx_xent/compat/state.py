"""Saves and restores what a run of a compiled function's Python may change.

That is the `inputs` and `outputs` of `mx.compile`, into whose lists and dicts MLX puts new arrays,
and the random generators that belong to the process.
"""

import random
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from .arrays import overwrite, plain_array
from .random_state import random_key
from .trees import sequence_like

Restore = Callable[[], Any]


def save_tree(tree: Any) -> Restore:
    """Return a function that puts the containers of `tree` back as they are now, and returns it."""
    if tree is mx.random.state:
        return save_random_key()
    if isinstance(tree, mx.array):
        saved = plain_array(tree)
        return lambda: plain_array(saved)
    if isinstance(tree, dict):
        of_entries = {key: save_tree(part) for key, part in dict.items(tree)}
        return lambda: _refill(tree, {key: restore() for key, restore in of_entries.items()})
    if isinstance(tree, list | tuple):
        of_items = [save_tree(part) for part in tree]
        return lambda: _refill(tree, [restore() for restore in of_items])
    return lambda: tree


def save_random_key() -> Restore:
    """MLX has no setter for its key, but uses the array object that `mx.random.state` shows.

    See `test_a_restored_key_gives_the_same_draws`.
    """
    saved = plain_array(random_key())

    def restore() -> Any:
        overwrite(random_key(), saved)
        return mx.random.state

    return restore


def save_generators() -> Restore:
    """Save the random states of Python and of NumPy, from which a trace may take constants."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()

    def restore() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    return restore


def _refill(container: Any, parts: Any) -> Any:
    """A subclass, such as `nn.Module`, may have given its own methods another meaning."""
    if isinstance(container, tuple):
        return sequence_like(container, parts)
    if isinstance(container, list):
        list.__setitem__(container, slice(None), parts)
        return container
    for key in [key for key in dict.keys(container) if key not in parts]:
        del container[key]
    dict.update(container, parts)
    return container
