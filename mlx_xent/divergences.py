"""Divergences between the softmaxes of two models' logits, for distillation."""

import math
from typing import Any

import mlx.core as mx

from . import arguments, backends
from .backends.interface import Pair, Side
from .compat.autodiff import Arrays, NamedArrays, opaque_identity
from .heads import float16
from .logits.array import unsharded_recipe_of
from .logits.map_rows import map_rows
from .logits.recipe import Recipe
from .loop.row_function import FusedKernel, RowFunction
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
    """KL(teacher || student), from one scan of both. It equals::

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
    """Return KL if `beta` is None or 0, the reverse KL if it is 1, and otherwise JS."""
    max_rows = Options(reduction=reduction, max_rows=max_rows).max_rows
    recipes = [unsharded_recipe_of("student", student), unsharded_recipe_of("teacher", teacher)]
    shape = recipes[0].shape
    if recipes[1].shape != shape:
        needs = f"{shape}, as the student's is"
        arguments.reject("teacher", f"has shape {recipes[1].shape}", needs)
    per_row = {}
    if mask is not None:
        mask = per_row["mask"] = _checked_mask(mask, shape[:-1])

    fn = _row_function(recipes, beta, list(per_row))
    total = reduction != "none"
    value = map_rows(fn, recipes, per_row, valid_rows=mask, max_rows=max_rows, total=total)["value"]
    if reduction != "mean":
        return value
    n_valid = math.prod(shape[:-1]) if mask is None else mask.sum()
    return value / mx.maximum(n_valid, 1)


def _checked_mask(mask: Any, leading: tuple[int, ...]) -> mx.array:
    arguments.array("mask", mask, leading, "one for each row")
    if mx.issubdtype(mask.dtype, mx.floating):
        arguments.reject("mask", f"has dtype {mask.dtype}", "bool or integer, as `mask != 0` is")
    # Other reads may select the same rows, and mx.compile can fail to merge equal chains.
    return mx.stop_gradient(opaque_identity(mask) != 0)


def _row_function(recipes: list[Recipe], beta: float | None, mask_names: list[str]) -> RowFunction:
    """Return the function of the student's and the teacher's chunks, in that order.

    The kernels have only KL(p || q). For the reverse, the user's student is their p. It still comes
    first in the loop, which precomputes the gradient of its first head.
    """
    is_reversed = beta == 1
    q_index, p_index = (1, 0) if is_reversed else (0, 1)
    js_beta = None if beta in (0, 1) else beta
    q_options = recipes[q_index].scale, recipes[q_index].softcap
    p_options = recipes[p_index].scale, recipes[p_index].softcap

    def pair_of(inputs: NamedArrays) -> Pair:
        q = Side(inputs["student"], *q_options)
        p = Side(inputs["teacher"], *p_options)
        return Pair(q, p, inputs.get("mask"), js_beta)

    def inputs_of(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        masks = {name: arrays[name] for name in mask_names}
        return {"student": chunks[q_index], "teacher": chunks[p_index]} | masks

    def forward(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        return differentiable_divergence(pair_of, inputs_of(chunks, arrays))

    def run_kernel(
        chunks: Arrays, arrays: NamedArrays, cotangent: mx.array | None
    ) -> tuple[NamedArrays, Any]:
        pair = pair_of(inputs_of(chunks, arrays))
        backend = backends.select(pair.student)
        if cotangent is None:
            return {"value": backend.divergence(pair).value}, None
        wanted = (not is_reversed, is_reversed)
        divergence, (dq, dp) = backend.divergence_and_gradient(pair, cotangent, wanted)
        return {"value": divergence.value}, dp if is_reversed else dq

    bounds: list[Any] = [float16.softmax_difference_bound(recipe.scale) for recipe in recipes]
    if js_beta is None:  # KL's gradient in p has no bound.
        bounds[p_index] = None
    formula = ("divergence", beta, *q_options, *p_options)
    return RowFunction(forward, FusedKernel(run_kernel), bounds, formula=formula)
