"""All the scaling that keeps float16 gradients inside the dtype's range.

float16 holds 6e-8 to 65504. The gradient of a mean over 8192 rows, at a class of probability 1e-5,
is 1e-9 and would be flushed to 0. So the gradient of the logits is computed for cotangents that
have been multiplied by a large power of two, and the results are divided by it after the matmuls.
A power of two rounds nothing.

The factor has to leave room for the largest result. For each row,

    abs(dx) <= sum(abs(dlogits)) * amplification(head)

So a row function declares a *dlogits bound* in `RowFunction.dlogits_bounds`: the most that a row's
`sum(abs(dlogits))` can be for a cotangent of 1. It is about the gradient of the recipe's base, and
so includes the recipe's scale if the function applies that. Without a bound, as for a user's
function, nothing is scaled or precomputed in float16. bfloat16 has float32's range and needs none.
"""

import math
from typing import Any

import mlx.core as mx

from ..compat.autodiff import NamedArrays

Bound = mx.array | float

_ROOM = 2.0**15  # half of the range
_LARGEST = 65504

# A mean of the weight's rows is taken with shares that add up to this, so that none underflows.
MEAN_SCALE = 256


def cross_entropy_bound(
    coefficients: NamedArrays, arrays: NamedArrays, scale: float, softcap: float | None
) -> Bound:
    """Return the dlogits bound of a loss that has these coefficients for its `Terms`.

    `arrays` may have its "class_weights" and "probabilities".
    """
    spread_weight = largest(arrays["class_weights"]) if "class_weights" in arrays else 1
    if "probabilities" in arrays:
        row_sums = mx.abs(arrays["probabilities"]).astype(mx.float32).sum(-1)
        spread_weight *= 1 + largest(row_sums)
    largest_lse = min(softcap or math.inf, _LARGEST * scale) + 32
    term_bounds = {"nll": 1, "spread": spread_weight, "lse_squared": largest_lse}
    return 2 * scale * sum(largest(c) * term_bounds[term] for term, c in coefficients.items())


def statistics_bound(scale: float, classes: int, n_targets: int = 1) -> Bound:
    """Return the dlogits bound of `token_stats`: the entropy's, unless there are many targets."""
    return 2 * scale * max(math.log(classes + 3), n_targets)


def gather_bound(scale: float, n_indices: int) -> Bound:
    """Return the dlogits bound of gathering so many logits from each row."""
    return scale * n_indices


def softmax_difference_bound(scale: float) -> Bound:
    """Return the dlogits bound of a difference of two distributions, as in KL and JS."""
    return 2 * scale


def can_precompute(dtype: mx.Dtype, dlogits_bound: Bound | None) -> bool:
    """Whether a gradient may be taken for a cotangent of 1, and multiplied by the real one later.

    Without a bound it might overflow in float16 where the real gradient would not.
    """
    return dtype != mx.float16 or dlogits_bound is not None


def cotangent_scale(
    cotangents: NamedArrays, dlogits_bound: Bound, amplification: mx.array, chunk_rows: int
) -> mx.array:
    """Return the power of two that takes a chunk's gradients to the top of the range."""
    finite_cotangents = [mx.where(mx.isfinite(c), c, 0) for c in cotangents.values()]
    bound = amplification * dlogits_bound * sum(map(largest, finite_cotangents))
    # In a long chunk, this leaves `sum_over_rows` room to scale its other factor.
    room = min(_ROOM, 2.0**29 / chunk_rows)
    return mx.stop_gradient(_power_of_two(room / bound.astype(mx.float32)))


def amplification(arrays: NamedArrays, quantization: dict[str, Any] | None) -> mx.array:
    """Bound each element of a row's gradient in a `Head`, for `sum(abs(dlogits)) = 1`."""
    if quantization is None:
        bound = largest(arrays["weight"])
    elif "biases" in arrays:
        bound = largest(arrays["biases"]) + largest(arrays["scales"]) * 2 ** quantization["bits"]
    else:
        # A row of ones gets a code within a factor of 2 of the largest.
        codes = mx.quantize(mx.ones((1, 32)), **quantization)[0]
        scales = mx.broadcast_to(arrays["scales"].max(), (1, 32 // quantization["group_size"]))
        bound = 2 * largest(mx.dequantize(codes, scales, **quantization, dtype=mx.float32))
    if "up" in arrays:
        rank = len(arrays["up"])
        bound += largest(arrays["up"]) * largest(arrays["down"]) * rank
    bound = mx.maximum(bound, 1)
    if "norms" in arrays:
        bound *= mx.maximum(largest(arrays["magnitude"] / arrays["norms"]), 1)
    return bound


def sum_over_rows(dz: mx.array, x: mx.array) -> mx.array:
    """Return `dz.T @ x` in at least float32, for dz (n, V) and x (n, columns).

    A matmul sums in float32, which `mx.sum` does not on the CPU.
    """
    if dz.dtype != mx.float16:
        return (dz.T @ x.astype(dz.dtype)).astype(mx.result_type(dz.dtype, mx.float32))
    # Each column of x is scaled so that the result just fits float16.
    bounds = mx.maximum(largest(dz), 1) * mx.abs(x).astype(mx.float32).sum(0)  # (columns,)
    scales = _power_of_two(_ROOM / bounds)
    return (dz.T @ (x * scales).astype(mx.float16)) / scales


def unit_above(bound: mx.array) -> mx.array:
    """Return a power of two by which values up to `bound` can be divided to come just below 1."""
    return 2 * _power_of_two(bound)


def largest(x: mx.array) -> mx.array:
    """Return `abs(x).max()` in float32, without a copy of `x`."""
    return mx.maximum(x.max(), -x.min()).astype(mx.float32) if x.size else mx.array(0.0)


def _power_of_two(x: mx.array) -> mx.array:
    """Return the largest one up to a float32 `x`, within 2**±60, by clearing the mantissa."""
    bits = mx.clip(x, 2.0**-60, 2.0**60).view(mx.int32)
    return (bits & 0x7F800000).view(mx.float32)
