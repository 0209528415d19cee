"""A function of each row of some `Logits`, as one differentiable op."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from . import arguments, autodiff
from .arithmetic import accurate_sum, nan_where
from .autodiff import Named, constants, floats, not_differentiable
from .chunks import FN, OUTPUT, Arrays, Key, Loop, RowFunction, keyed, owned
from .closures import frozen
from .heads import PER_ROW, Head, largest
from .logits import Logits, as_logits

_FIRST_ORDER_ONLY = (
    "Logits and linear_cross_entropy support first derivatives only. For jvp, vmap or second "
    "order, store the logits: logits.array(), or cross_entropy(head(hidden), ...)."
)


def map_logits(fn: Callable[..., Any], logits: Logits | mx.array, *rows: Logits | mx.array) -> Any:
    """`fn(logits, *rows)` for any function that treats each row on its own, a chunk at a time.

    Args:
        fn: Gets logits shaped `(n, classes)` and the matching `n` rows of each of `rows`. It
            returns one array or a tuple or list of them, each with `n` rows. The backward pass
            may call it again. If it then gives another result, the gradients are NaN.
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
    given = [as_logits("logits", logits), *rows]
    sides = {i: x for i, x in enumerate(given) if isinstance(x, Logits)}
    leading = given[0].shape[:-1]
    for i, x in enumerate(given):
        name = f"rows[{i - 1}]" if i else "logits"
        shape = x.shape[:-1] if i in sides else arguments.array(name, x).shape[: len(leading)]
        if shape != leading:
            arguments.reject(name, f"has shape {x.shape}", f"one that starts with {leading}")
        if i in sides:
            whole_logits(name, x)
    container: list[type] = []

    def forward(chunks: Arrays, arrays: Named) -> Named:
        ready = {i: x._finished(z) for (i, x), z in zip(sides.items(), chunks, strict=True)}
        result = fn(*(ready[i] if i in ready else arrays[f"row {i}"] for i in range(len(given))))
        outputs = result if isinstance(result, (tuple, list)) else [result]
        container.append(type(result))
        for y in outputs or [None]:
            if arguments.array("fn's result", y).shape[:1] != (n := len(chunks[0]),):
                arguments.reject(
                    "fn's result", f"has shape {y.shape}", f"({n}, ...), a row per row"
                )
        return {"value": outputs[0]} | {f"output {i}": y for i, y in enumerate(outputs[1:])}

    arrays = {f"row {i}": x for i, x in enumerate(given) if not isinstance(x, Logits)}
    row_function = RowFunction(forward, may_change=True)
    outputs = _through_loop(row_function, list(sides.values()), arrays).values()
    fn = frozen(fn)  # for the backward pass, by when a loop's variable may have moved on
    if not issubclass(kind := container[0], (tuple, list)):
        return next(iter(outputs))
    return getattr(kind, "_make", kind)(outputs)


def whole_logits(name: str, x: Any) -> Logits:
    """An argument as a `Logits` whose classes are all on this rank."""
    if (logits := as_logits(name, x)).group is not None:
        arguments.reject(name, "is split over a group", "whole: only cross_entropy takes a group")
    return logits


def map_rows(
    fn: RowFunction,
    sides: Sequence[Logits],
    rows: Named,
    shared: Named | None = None,
    *,
    counts: mx.array | None = None,
    max_rows: int | None = None,
    total: bool = False,
) -> Named:
    """The outputs of `fn`, each shaped `(*leading, ...)`. If `total`, "value" is summed.

    If all logits are stored, `fn` gets them whole and as they are, under any transform.

    Args:
        sides: Logits with the same leading shape.
        rows: `fn`'s arrays shaped `(*leading, ...)`.
        shared: Those that it gets whole.
        counts: Bool, shaped `leading`. `fn` has to give the other rows 0 and no gradient.
        max_rows: A bound on the rows that count, beyond which floats are NaN and integers -1.
    """
    leading = sides[0].shape[:-1]
    if max_rows is not None and max_rows >= math.prod(leading):
        max_rows = None
    if any(side.head is not None for side in sides):
        outputs = _through_loop(fn, sides, rows, shared, counts, max_rows, total)
    else:
        outputs = fn.forward([side.hidden for side in sides], rows | (shared or {}))
        outputs |= {"value": accurate_sum(outputs["value"].flatten())} if total else {}
    if max_rows is None:
        return outputs
    too_many = mx.array(True) if counts is None else counts.sum() > max_rows
    # A factor, so that the gradients are NaN too.
    spoiled = {k: outputs[k] * (1 + nan_where(too_many, outputs[k].dtype)) for k in floats(outputs)}
    return {
        k: spoiled[k] if k in spoiled else mx.where(too_many, -1, y) for k, y in outputs.items()
    }


def _through_loop(
    fn: RowFunction,
    sides: Sequence[Logits],
    rows: Named,
    shared: Named | None = None,
    counts: mx.array | None = None,
    max_rows: int | None = None,
    total: bool = False,
) -> Named:
    """Flatten the rows, gather those that count, run the loop, and put its results back."""
    leading = sides[0].shape[:-1]
    n_rows = math.prod(leading)
    rows = rows if counts is None else rows | {"counts": mx.stop_gradient(counts)}
    rows = {name: x.reshape(n_rows, *x.shape[len(leading) :]) for name, x in rows.items()}
    hiddens = [side._rows() for side in sides]  # (n_rows, H)
    index = None
    if max_rows is not None and counts is not None:
        index = mx.stop_gradient(mx.argsort((~rows["counts"]).astype(mx.int32))[:max_rows])
        rows, *hiddens = ({k: x[index] for k, x in arrays.items()} for arrays in (rows, *hiddens))

    heads = [side._head(x, rows.get("counts")) for side, x in zip(sides, hiddens, strict=True)]
    loop = Loop(fn, heads, rows, [side._chunk_bytes(len(sides)) for side in sides])
    inputs = keyed(rows | (shared or {}), FN)
    for i, head in enumerate(heads):
        inputs |= keyed(head.arrays, i)
    outputs = _differentiable(loop, inputs, _ahead(fn, sides, heads, total), total)

    for name, y in outputs.items():
        if y.ndim and index is not None:
            y = mx.zeros((n_rows, *y.shape[1:]), y.dtype).at[index].add(y)
        outputs[name] = y.reshape(leading + y.shape[1:]) if y.ndim else y
    return outputs


def _ahead(fn: RowFunction, sides: Sequence[Logits], heads: list[Head], total: bool) -> list[Key]:
    """The gradients to precompute. A head's own are sums over rows, so they need a total."""
    keys: list[Key] = []
    for i, (side, head) in enumerate(zip(sides, heads, strict=True)):
        # Only the first head in training mode is taken for the student.
        level = side.precompute or ("all" if side._is_training and not keys else "none")
        has_slope = i < len(fn.slopes) and fn.slopes[i] is not None
        is_safe = has_slope or head.arrays["x"].dtype != mx.float16
        if level != "none" and side.head is not None and is_safe:
            names = [*PER_ROW, *(head.trained if level == "all" and total else ())]
            keys += [(i, name) for name in floats(head.arrays) if name in names]
    return keys


def _differentiable(loop: Loop, inputs: Named, ahead: list[Key], total: bool) -> Named:
    """The loop's outputs. Autodiff never enters the chunks: `backward` hands it the gradients."""
    n_rows = len(inputs[0, "x"])
    fixed = not_differentiable(constants(inputs), [], _FIRST_ORDER_ONLY)

    def gradients(
        inputs: Named, wanted: list[Key], cotangents: Named, after: Arrays
    ) -> tuple[Named, dict[Key, Arrays], mx.array]:
        """A pass, and the factor that its gradients still need."""
        scale = loop.float16_scale(inputs, wanted, cotangents)
        if scale is not None:
            cotangents = {name: c * scale for name, c in cotangents.items()}
        outputs, grads = loop.sweep(inputs, wanted, cotangents, after)
        return outputs, grads, mx.array(1.0) if scale is None else 1 / scale

    ones = loop.unit_cotangent(fixed) if ahead else {}
    outputs, ready, unscale = gradients(fixed, ahead if ones else [], ones, [])
    if total:
        outputs["value"] = accurate_sum(outputs["value"])

    def backward(arrays: Named, saved: Any, cotangents: Named, wanted: set[Key]) -> Named:
        ready, unscale = saved
        given, grads = constants(cotangents), {}
        inputs = constants({k: x for k, x in arrays.items() if k[0] != OUTPUT})
        keys = [k for k in floats(inputs) if k in wanted]
        if (counts := inputs.get((FN, "counts"))) is not None:  # the others' may be anything
            given = {k: mx.where(counts, c, 0) if c.ndim == 1 else c for k, c in given.items()}
        if list(given) == ["value"]:  # the same gradient, but for a factor on each row or on all
            factor = given["value"] * unscale
            grads = {k: loop.finished(k, ready[k], factor, inputs) for k in keys if k in ready}
        if missing := [k for k in keys if k not in grads]:
            given = {k: c if c.ndim else mx.broadcast_to(c, (n_rows,)) for k, c in given.items()}
            first = constants(owned(arrays, OUTPUT))
            again, parts, factor = gradients(inputs, missing, given, list(first.values()))
            for name in floats(again):
                factor = factor + nan_where(~_is_close(again[name], first[name]), mx.float32)
            grads |= {k: loop.finished(k, parts[k], factor, inputs) for k in missing}
        # The outputs pass theirs on, to whatever `fn` has captured.
        grads |= keyed(cotangents, OUTPUT)
        return not_differentiable(grads, arrays.values(), _FIRST_ORDER_ONLY)

    return autodiff.fused(
        lambda arrays: (owned(arrays, OUTPUT), (ready, unscale)),
        autodiff.unsupported(_FIRST_ORDER_ONLY),
        inputs | keyed(outputs, OUTPUT),
        backward,
        tapped=floats(inputs),
    )


def _is_close(a: mx.array, b: mx.array) -> mx.array:
    """But for rounding, which `mx.compile` may do in another order in each pass."""
    tolerance = max(1e-4, 4 * mx.finfo(b.dtype).eps)
    error = mx.where(mx.logical_or(a == b, mx.isnan(b)), 0, mx.abs(a - b))
    return largest(error) <= tolerance * largest(mx.where(mx.isfinite(b), b, 0))
