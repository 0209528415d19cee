"""Divergences between the softmaxes of two models' logits, for distillation."""

import math
from typing import Any

import mlx.core as mx

from . import arguments, backends
from .backends.interface import Pair, Side
from .compat.autodiff import Arrays, Named, apart
from .logits.array import whole_recipe
from .logits.reading import map_rows
from .loop.chunks import Kernel, RowFunction
from .rows.divergence import differentiable_divergence
from .rows.options import Options, Reduction


def kl_div(
    student: mx.array,
    teacher: mx.array,
    *,
    mask: mx.array | None = None,
    reduction: Reduction = "none",
    max_rows: int | None = None,
) -> mx.array:
    """KL(teacher || student), from one read of both. It equals::

        log_q, log_p = nn.log_softmax(student), nn.log_softmax(teacher)
        kl = (mx.exp(log_p) * (log_p - log_q)).sum(-1)

    Both sides are differentiable, so `kl_div(teacher, student)` is the reverse KL.

    Args:
        student: Logits shaped `(..., classes)`.
        teacher: Logits of the same shape.
        mask: Booleans or integers shaped `(...)`. Where it is 0, a row gives 0 and no gradient.
        reduction: "mean" divides by the number of rows that count, and is 0 when that is 0.
        max_rows: As in `cross_entropy`.

    Returns:
        The divergence in float32, or in float64 if either side is.

    Example:
        >>> loss = kl_div(student / 2, teacher / 2, mask=is_completion, reduction="mean")
    """
    return _divergence(student, teacher, None, mask, reduction, max_rows)


def js_div(
    student: mx.array,
    teacher: mx.array,
    *,
    beta: float = 0.5,
    mask: mx.array | None = None,
    reduction: Reduction = "none",
    max_rows: int | None = None,
) -> mx.array:
    """The Jensen-Shannon divergence. With the softmaxes of `student` and `teacher`, it equals::

        m = beta * teacher + (1 - beta) * student
        js = beta * KL(teacher || m) + (1 - beta) * KL(student || m)

    `beta` is from 0 to 1. The formula is 0 at the ends, so, as in TRL's GKD, 0 gives
    `kl_div(student, teacher)` and 1 the reverse. The other arguments are as in `kl_div`.

    Example:
        >>> loss = js_div(student, teacher, beta=0.1, reduction="mean")
    """
    if arguments.number("beta", beta) != 0 and not 1 / arguments.LARGEST <= beta <= 1:
        arguments.reject("beta", f"is {beta}", f"0, or from {1 / arguments.LARGEST:.0e} to 1")
    return _divergence(student, teacher, float(beta), mask, reduction, max_rows)


def _divergence(
    student: Any, teacher: Any, beta: float | None, mask: Any, reduction: Reduction, max_rows: Any
) -> mx.array:
    max_rows = Options(reduction=reduction, max_rows=max_rows).max_rows
    sides = [whole_recipe("student", student), whole_recipe("teacher", teacher)]
    if (shape := sides[0].shape) != sides[1].shape:
        arguments.reject("teacher", f"has shape {sides[1].shape}", f"{shape}, as the student's is")
    if mask is not None:
        arguments.array("mask", mask, shape[:-1], "one for each row")
        if mx.issubdtype(mask.dtype, mx.floating):
            needs = "bool or integer, as `mask != 0` is"
            arguments.reject("mask", f"has dtype {mask.dtype}", needs)
        mask = mx.stop_gradient((mask if max_rows is None else apart(mask)) != 0)
    rows = {} if mask is None else {"mask": mask}
    # For the reverse KL, the kernels' student is the teacher. Ours stays the loop's first head.
    ours = int(beta == 1)
    beta = None if beta in (0, 1) else beta
    transforms = [(side.scale, side.softcap) for side in (sides[ours], sides[1 - ours])]

    def pair(a: Named) -> Pair:
        q, p = Side(a["student"], *transforms[0]), Side(a["teacher"], *transforms[1])
        return Pair(q, p, a.get("mask"), beta)

    def inputs(chunks: Arrays, a: Named) -> Named:
        return {"student": chunks[ours], "teacher": chunks[1 - ours]} | {k: a[k] for k in rows}

    def forward(chunks: Arrays, a: Named) -> Named:
        return differentiable_divergence(pair, inputs(chunks, a))

    def read(chunks: Arrays, a: Named, cotangent: mx.array | None) -> tuple[Named, Any]:
        given = pair(inputs(chunks, a))
        backend = backends.select(given.student)
        if cotangent is None:
            return {"value": backend.divergence(given).value}, None
        found, grads = backend.divergence_and_gradient(given, cotangent, (ours == 0, ours == 1))
        return {"value": found.value}, grads[ours]

    # KL's gradient in the teacher has no bound.
    slopes = [2 * side.scale if beta or i == ours else None for i, side in enumerate(sides)]
    fn, total = RowFunction(forward, Kernel(read), slopes), reduction != "none"
    value = map_rows(fn, sides, rows, counts=mask, max_rows=max_rows, total=total)["value"]
    if reduction != "mean":
        return value
    return value / mx.maximum(math.prod(shape[:-1]) if mask is None else mask.sum(), 1)
