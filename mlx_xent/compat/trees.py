"""Nested tuples, lists and dicts, handled as MLX's transforms handle them.

Where a hook takes a `Logits` past a transform, it has to do the transform's work on the containers
around it. MLX does not document which containers a function shares with its caller, so these
follow what it is seen to do. See `test_an_edit_in_place_reaches_what_it_reaches_on_stock_mlx`.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn


def leaves_of(tree: Any) -> Iterator[Any]:
    """Yield all that is inside the containers of `tree`, those of modules included."""
    if isinstance(tree, dict | tuple | list):
        for part in dict.values(tree) if isinstance(tree, dict) else tree:
            yield from leaves_of(part)
    else:
        yield tree


def replace_parts(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Return `tree`, with what `change` gives for its parts. Modules are not entered.

    Only a container that changes is copied. A list or dict of the user's own type then becomes a
    plain one, as in a transform's result, so none of that type's methods has to accept the change.
    """
    changed = change(tree)
    if changed is not tree or isinstance(tree, nn.Module):
        return changed
    if isinstance(tree, dict):
        entries = {key: replace_parts(part, change) for key, part in dict.items(tree)}
        is_same = all(entries[key] is part for key, part in dict.items(tree))
        return tree if is_same else {key: entries[key] for key in tree}
    if isinstance(tree, tuple | list):
        items = [replace_parts(part, change) for part in tree]
        is_same = all(item is part for item, part in zip(items, tree, strict=True))
        return tree if is_same else sequence_like(tree, items)
    return tree


def as_compile_passes(tree: Any) -> Any:
    """Return an argument as a compiled function gets it: in new containers, with its own arrays."""
    if isinstance(tree, dict):
        return {key: as_compile_passes(part) for key, part in dict.items(tree)}
    if isinstance(tree, tuple | list):
        return sequence_like(tree, [as_compile_passes(part) for part in tree])
    return copy.copy(tree) if isinstance(tree, mx.array) else tree


def as_grad_passes(tree: Any) -> Any:
    """Return an argument as a differentiated function gets it, with its own arrays.

    Tuples are new. Lists and dicts are the caller's, into which MLX puts the new arrays.
    """
    if isinstance(tree, tuple):
        return sequence_like(tree, [as_grad_passes(part) for part in tree])
    if isinstance(tree, dict):
        dict.update(tree, {key: as_grad_passes(part) for key, part in dict.items(tree)})
    elif isinstance(tree, list):
        list.__setitem__(tree, slice(None), [as_grad_passes(part) for part in tree])
    return copy.copy(tree) if isinstance(tree, mx.array) else tree


def sequence_like(old: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    """Return the items in a tuple of the old one's type, named or not, or in a plain list."""
    if isinstance(old, list):
        return items
    make = getattr(type(old), "_make", type(old))
    return make(items)
