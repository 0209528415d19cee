"""A user's function of each row of the logits."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from . import arguments
from .compat.autodiff import Arrays, Named
from .compat.objects import frozen, handle
from .logits.array import Logits, whole_recipe
from .logits.reading import map_rows
from .loop.chunks import RowFunction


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
    sides, arrays = {0: whole_recipe("logits", logits).unfused()}, {}
    leading = logits.shape[:-1]
    for i, x in enumerate(rows, 1):
        name = f"rows[{i - 1}]"
        if arguments.array(name, x).shape[: len(leading)] != leading:
            arguments.reject(name, f"has shape {x.shape}", f"one that starts with {leading}")
        if isinstance(x, Logits) and x.ndim == logits.ndim:
            sides[i] = whole_recipe(name, x).unfused()
        else:
            arrays[f"row {i}"] = handle(x)
    container: list[type] = []
    dtypes, positions = {i: side.dtype for i, side in sides.items()}, range(len(rows) + 1)

    def forward(chunks: Arrays, arrays: Named) -> Named:
        ready = {i: z.astype(dtype) for (i, dtype), z in zip(dtypes.items(), chunks, strict=True)}
        result = fn(*(ready[i] if i in ready else handle(arrays[f"row {i}"]) for i in positions))
        outputs = result if isinstance(result, (tuple, list)) else [result]
        container.append(type(result))
        for y in outputs or [None]:
            if arguments.array("fn's result", y).shape[:1] != (n := len(chunks[0]),):
                needs = f"({n}, ...), a row per row"
                arguments.reject("fn's result", f"has shape {y.shape}", needs)
        first, *rest = map(mx.contiguous, outputs)  # a view would keep its whole chunk
        return {"value": first} | {f"output {i}": y for i, y in enumerate(rest)}

    outputs = map_rows(RowFunction(forward, is_users=True), list(sides.values()), arrays).values()
    fn = frozen(fn)  # for the backward pass, by when a loop's variable may have moved on
    if not issubclass(kind := container[0], (tuple, list)):
        return next(iter(outputs))
    return getattr(kind, "_make", kind)(outputs)
