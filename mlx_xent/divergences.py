"""Divergences between the softmaxes of two models' logits, for distillation."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from . import arguments, backends
from .autodiff import Named, fused
from .backends.interface import Backend, Divergence, Pair, Side
from .chunks import Arrays, RowFunction
from .logits import Logits
from .mapping import map_rows, whole_logits
from .options import Options, Reduction

_SIDES = "student", "teacher"


def kl_div(
    student: mx.array | Logits,
    teacher: mx.array | Logits,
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
    return _divergence(
        student, teacher, None, mask, Options(reduction=reduction, max_rows=max_rows)
    )


def js_div(
    student: mx.array | Logits,
    teacher: mx.array | Logits,
    *,
    beta: float = 0.5,
    mask: mx.array | None = None,
    reduction: Reduction = "none",
    max_rows: int | None = None,
) -> mx.array:
    """The Jensen-Shannon divergence. With the softmaxes of `student` and `teacher`, it equals::

        m = beta * teacher + (1 - beta) * student
        js = beta * KL(teacher || m) + (1 - beta) * KL(student || m)

    `beta` is strictly between 0 and 1. The other arguments and the result are as in `kl_div`.

    Example:
        >>> loss = js_div(student, teacher, beta=0.1, reduction="mean")
    """
    if not 1 / arguments.LARGEST <= arguments.number("beta", beta) < 1:
        needs = "between 0 and 1. At either end JS is 0, and kl_div is the limit that others use"
        arguments.reject("beta", f"is {beta}", needs)
    options = Options(reduction=reduction, max_rows=max_rows)
    return _divergence(student, teacher, float(beta), mask, options)


def _divergence(
    student: Any, teacher: Any, beta: float | None, mask: mx.array | None, options: Options
) -> mx.array:
    sides = [whole_logits("student", student), whole_logits("teacher", teacher)]
    if (shape := sides[0].shape) != sides[1].shape:
        arguments.reject("teacher", f"has shape {sides[1].shape}", f"{shape}, as the student's is")
    if mask is not None:
        arguments.array("mask", mask, shape[:-1], "one for each row")
        if mx.issubdtype(mask.dtype, mx.floating):
            arguments.reject(
                "mask", f"has dtype {mask.dtype}", "bool or integer, as `mask != 0` is"
            )
        mask = mx.stop_gradient(mask != 0)
    transforms = [(side.scale, side.softcap) for side in sides]

    def pair(a: Named) -> Pair:
        q, p = Side(a["student"], *transforms[0]), Side(a["teacher"], *transforms[1])
        return Pair(q, p, a.get("mask"), beta)

    def inputs(chunks: Arrays, a: Named) -> Named:
        return dict(zip(_SIDES, chunks, strict=True)) | (
            {} if mask is None else {"mask": a["mask"]}
        )

    def forward(chunks: Arrays, a: Named) -> Named:
        return _differentiable(pair, inputs(chunks, a))

    def with_gradient(chunks: Arrays, a: Named, cotangent: mx.array) -> tuple[Named, mx.array]:
        given = pair(inputs(chunks, a))
        backend = backends.select(given.student)
        found, (dlogits, _) = backend.divergence_and_gradient(given, cotangent, (True, False))
        assert dlogits is not None
        return {"value": found.value}, dlogits

    # KL's gradient in the teacher has no bound.
    slopes = [2 * sides[0].scale, None if beta is None else 2 * sides[1].scale]
    value = map_rows(
        RowFunction(forward, with_gradient, slopes),
        sides,
        {} if mask is None else {"mask": mask},
        counts=mask,
        max_rows=options.max_rows,
        total=options.reduction != "none",
    )["value"]
    if options.reduction != "mean":
        return value
    return value / mx.maximum(math.prod(shape[:-1]) if mask is None else mask.sum(), 1)


def _differentiable(pair: Callable[[Named], Pair], inputs: Named) -> Named:
    """The divergence of stored rows. Only a side that is differentiated gets a gradient."""
    backend = backends.select(pair(inputs).student)

    def forward(a: Named) -> tuple[Named, Named]:
        found = backend.divergence(pair(a))
        return {"value": found.value}, found._asdict()

    def reference(a: Named) -> Named:
        return {"value": backends.reference.divergence(pair(a)).value}

    def backward(inputs: Named, saved: Named, cotangent: Named, wanted: set[str]) -> Named:
        def gradients(backend: Backend, a: Named, found: Divergence) -> Named:
            which = "student" in wanted, "teacher" in wanted
            grads = backend.divergence_gradient(pair(a), found, a["cotangent"], which)
            return {name: g for name, g in zip(_SIDES, grads, strict=True) if g is not None}

        def fast(a: Named) -> tuple[Named, Any]:
            return gradients(backend, a, Divergence(*(a[k] for k in Divergence._fields))), ()

        # The divergence is taken afresh, so that a second derivative sees it move.
        def exact(a: Named) -> Named:
            return gradients(backends.reference, a, backends.reference.divergence(pair(a)))

        return fused(fast, exact, inputs | saved | {"cotangent": cotangent["value"]})

    return fused(forward, reference, inputs, backward, _SIDES)
