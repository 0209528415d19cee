"""`map_logits`: a user's own function of each row. loop/user_checks.py keeps it safe."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from . import arguments
from .compat.arrays import plain_array
from .compat.autodiff import Arrays, NamedArrays
from .compat.functions import with_frozen_closure
from .logits.array import Logits, unsharded_recipe_of
from .logits.map_rows import map_rows
from .loop.row_function import RowFunction


def map_logits(fn: Callable[..., Any], logits: mx.array, *rows: mx.array) -> Any:
    """`fn(logits, *rows)` for any function that treats each row on its own, a chunk at a time.

    Args:
        fn: Gets logits shaped `(n, classes)` and the matching `n` rows of each of `rows`. It
            returns one array or a tuple or list of them, each with `n` rows. The backward pass
            may call it again. It raises if `fn` drew from MLX's random state. If `fn` now gives
            another result for any other reason, that pass's gradients are NaN.
        logits: Shaped `(*leading, classes)`.
        rows: Arrays or `Logits` whose shapes start with `leading`.

    Returns:
        What `fn` returns, with `leading` in place of `n`. It is differentiable in the logits and
        in floating-point rows. Put first the output whose gradient you need: see `precompute`.

    Example:
        >>> margin = map_logits(lambda z, t: z.max(-1) - z[mx.arange(len(t)), t], logits, targets)
    """
    if not callable(fn):
        arguments.reject("fn", f"is a {type(fn).__name__}", "a function")
    # Each argument of `fn` goes by its position, either among the recipes or among the arrays.
    recipes = {0: unsharded_recipe_of("logits", logits).with_scale_and_cap_applied()}
    per_row = {}
    leading = logits.shape[:-1]
    for position, x in enumerate(rows, 1):
        name = f"rows[{position - 1}]"
        if arguments.array(name, x).shape[: len(leading)] != leading:
            arguments.reject(name, f"has shape {x.shape}", f"one that starts with {leading}")
        if isinstance(x, Logits) and x.ndim == logits.ndim:
            recipes[position] = unsharded_recipe_of(name, x).with_scale_and_cap_applied()
        else:
            per_row[f"row {position}"] = plain_array(x)
    dtypes = {position: recipe.dtype for position, recipe in recipes.items()}
    n_arguments = 1 + len(rows)
    result_types: list[type] = []

    def forward(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        chunk_at = dict(zip(dtypes, chunks, strict=True))
        args = [
            chunk_at[i].astype(dtypes[i]) if i in dtypes else plain_array(arrays[f"row {i}"])
            for i in range(n_arguments)
        ]
        result = fn(*args)
        result_types.append(type(result))
        return _named_outputs(result, n_rows=len(chunks[0]))

    row_function = RowFunction(forward, has_kinks=True, is_user_function=True)
    outputs = map_rows(row_function, list(recipes.values()), per_row)
    # `forward` sees this in the backward pass, by when a loop's variable may have moved on.
    fn = with_frozen_closure(fn)
    result_type = result_types[0]
    if not issubclass(result_type, tuple | list):
        return outputs["value"]
    make = getattr(result_type, "_make", result_type)
    return make(outputs.values())


def _named_outputs(result: Any, n_rows: int) -> NamedArrays:
    """Check what `fn` has returned for a chunk, and name its first array "value"."""
    outputs = result if isinstance(result, tuple | list) else [result]
    for y in outputs or [None]:
        if arguments.array("fn's result", y).shape[:1] != (n_rows,):
            needs = f"({n_rows}, ...), a row per row"
            arguments.reject("fn's result", f"has shape {y.shape}", needs)
    first, *others = map(mx.contiguous, outputs)  # A view would keep its whole chunk.
    return {"value": first} | {f"output {i}": y for i, y in enumerate(others)}
