"""Chooses how a pass takes its gradient while each chunk is at hand."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from ..compat.autodiff import NamedArrays
from ..heads import float16
from .groups import Group
from .needs import Needs
from .nodes import Value
from .row_loss import RowLoss, find_row_loss
from .terms import Terms


class Gradient(NamedTuple):
    """How a pass takes the gradient of a series.

    Attributes:
        terms: Those of each group.
        losses: Each group's loss of those terms, and its arrays.
        root: The scalar that is their weighted sum, or None if each group has one term, with one
            value a row, whose cotangent comes later.
    """

    terms: list[list[Value]]
    losses: list[tuple[RowLoss, NamedArrays]]
    root: Value | None


def find_gradient(
    series: list[Group], terms: Terms, needs: Needs, value_of: Callable[[Value], mx.array]
) -> Gradient | None:
    """Return the first of these ways that works. Without any, the gradient takes another pass.

    1. A weighted sum of terms gives every row's cotangent, and so all gradients.
    2. One output a row needs no cotangent for the gradient of the hidden states.
    3. Nor does one term a row.

    A frozen head takes the second way if it can, which always keeps the fused kernel.
    """
    if not series[0].expected.names:
        return None
    sources: list[list[Value]] = [list(group.differentiated) for group in series]
    its_terms = [terms.of_group[group] for group in series]
    roots = [*{root for each in its_terms for term in each for root in terms.roots[term]}]
    is_weighted_sum = len(roots) == 1 and math.prod(roots[0].shape) == 1 and all(its_terms)
    has_one_source = _is_one_value_a_row(series, sources)

    ways: list[tuple[list[list[Value]], Value | None]] = []
    if is_weighted_sum and (series[0].is_trained or not has_one_source):
        ways.append((its_terms, roots[0]))
    if has_one_source:
        ways.append((sources, None))
    if _is_one_value_a_row(series, its_terms):
        ways.append((its_terms, None))

    is_varying = terms.varying.__contains__
    for chosen, root in ways:
        losses = [
            find_row_loss(group, each, is_varying, needs, value_of, root is not None)
            for group, each in zip(series, chosen, strict=True)
        ]
        gradient = Gradient(chosen, losses, root)
        if root is not None:
            all_terms = [term for each in chosen for term in each]
            _add_coefficients(series, gradient, terms.coefficients(root, all_terms, value_of))
        if _are_alike(losses):
            return gradient
    return None


def normalize_coefficients(per_row: NamedArrays) -> mx.array:
    """Divide the coefficients by the power of two that brings them below 1, and return that."""
    names = [name for name in per_row if name[0] == "coefficient"]
    finite = [mx.where(mx.isfinite(per_row[name]), per_row[name], 0) for name in names]
    unit = float16.unit_above(functools.reduce(mx.maximum, map(float16.largest, finite)))
    per_row |= {name: per_row[name] / unit for name in names}
    return unit


def _add_coefficients(series: list[Group], gradient: Gradient, coefficients: NamedArrays) -> None:
    for group, terms, (_, arrays) in zip(series, gradient.terms, gradient.losses, strict=True):
        dtype = group.reads[0].flat.value_dtype
        for i, term in enumerate(terms):
            coefficient = mx.stop_gradient(coefficients[term]).astype(dtype)
            arrays["coefficient", i] = coefficient.reshape(group.n_rows, -1)  # (N, k)


def _are_alike(losses: list[tuple[RowLoss, NamedArrays]]) -> bool:
    """Whether the first group's loss can serve the whole series."""
    formulas = {
        (loss.formula(), *((x.shape[1], x.dtype) for x in arrays.values()))
        for loss, arrays in losses
    }
    return len(formulas) == 1


def _is_one_value_a_row(series: list[Group], nodes: list[list[Value]]) -> bool:
    pairs = zip(series, nodes, strict=True)
    return all(len(each) == 1 and math.prod(each[0].shape) == g.n_rows for g, each in pairs)
