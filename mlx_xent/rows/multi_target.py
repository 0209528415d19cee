"""The log-probabilities of K targets in each row, and the row's other statistics, as one op.

A kernel knows at most one target in a row. So here it gets none, and reduces all V classes. The K
targets are gathered with MLX's ops, and their gradient is scattered over the kernel's.
"""

import mlx.core as mx

from .. import backends
from ..backends.composed import Slope, scale_and_cap
from ..backends.interface import (
    ABSENT,
    IGNORED,
    INVALID,
    Backend,
    Rows,
    Statistics,
    Terms,
    accumulator,
)
from ..compat.arithmetic import exp, nan_where, sort_positions, weighted
from ..compat.autodiff import NamedArrays, array_fields, named_vjp
from .backend_op import TRANSFORM_BACKEND, apply_backend_op
from .terms import terms_from_statistics


def row_labels(target_labels: mx.array) -> mx.array:
    """Return each row's label (...) for the kernels, from the labels of its targets (..., K).

    A row is INVALID if any target is, IGNORED if all are, and otherwise ABSENT.
    """
    all_ignored = (target_labels == IGNORED).all(-1)
    any_invalid = (target_labels == INVALID).any(-1)
    labels = mx.where(all_ignored, IGNORED, ABSENT)
    labels = mx.where(any_invalid, INVALID, labels)
    return mx.stop_gradient(labels)


def multi_target_stats(
    logits: mx.array, target_labels: mx.array, scale: float, softcap: float | None
) -> NamedArrays:
    """Return the "logprob" (..., K) of the targets, and each row's "lse", "entropy" and "argmax".

    The logits are (..., V), and `target_labels` (..., K) may repeat a class within a row.
    """

    def rows_from(inputs: NamedArrays) -> Rows:
        logits = inputs["logits"]
        labels = row_labels(inputs["target_labels"])
        last_axis = logits.ndim - 1
        return Rows(logits, labels, last_axis, scale, softcap, with_entropy=True, with_argmax=True)

    def forward(backend: Backend, inputs: NamedArrays) -> tuple[NamedArrays, NamedArrays]:
        rows = rows_from(inputs)
        target_labels = inputs["target_labels"]
        statistics = backend.statistics(rows)
        log_p, _ = _gather_log_p(rows, statistics, _classes_to_gather(target_labels))
        logprob = mx.where(target_labels == IGNORED, 0, log_p)
        row_outputs = terms_from_statistics(statistics, ["lse", "entropy"], rows.labels)
        return {"logprob": logprob} | row_outputs, array_fields(statistics)

    def plain_forward(inputs: NamedArrays) -> NamedArrays:
        outputs, _ = forward(TRANSFORM_BACKEND, inputs)
        return outputs

    def gradient(
        backend: Backend,
        inputs: NamedArrays,
        saved: NamedArrays,
        cotangents: NamedArrays,
        wanted: list[str],
    ) -> NamedArrays:
        if backend is TRANSFORM_BACKEND:
            return named_vjp(plain_forward, inputs, wanted, cotangents)
        dlogits = _logits_gradient(
            backend, rows_from(inputs), Statistics(**saved), inputs["target_labels"], cotangents
        )
        return {"logits": dlogits}

    inputs = {"logits": logits, "target_labels": target_labels}
    backend = backends.select(rows_from(inputs))
    return apply_backend_op(backend, inputs, forward, {("logits",): gradient}, tapped=["logits"])


def multi_target_logprob(
    logits: mx.array, target_labels: mx.array, scale: float, softcap: float | None
) -> mx.array:
    """Return only the log-probabilities (..., K), since a step of a recipe gives one array."""
    return multi_target_stats(logits, target_labels, scale, softcap)["logprob"]


def _classes_to_gather(target_labels: mx.array) -> mx.array:
    """Return a valid index for each target. One that is ignored or invalid stands at class 0."""
    return mx.maximum(target_labels, 0)


def _gather_log_p(rows: Rows, statistics: Statistics, classes: mx.array) -> tuple[mx.array, Slope]:
    """Return log(p) (..., K) at these classes, and dz / dlogits there."""
    logits = mx.take_along_axis(rows.logits, mx.stop_gradient(classes), -1)  # (..., K)
    is_valid_row = rows.labels[..., None] != IGNORED  # (..., 1)
    logits = mx.where(is_valid_row, logits, 0).astype(accumulator(logits.dtype))
    z, slope = scale_and_cap(logits, rows.scale, rows.softcap)
    log_p = (z - statistics.max[..., None]) - statistics.log_sum[..., None]
    nan_if_invalid_target = nan_where(mx.isnan(statistics.score), z.dtype)  # (...)
    return mx.where(is_valid_row, log_p, 0) + nan_if_invalid_target[..., None], slope


def _logits_gradient(
    backend: Backend,
    rows: Rows,
    statistics: Statistics,
    target_labels: mx.array,
    cotangents: NamedArrays,
) -> mx.array:
    """Return dlogits (..., V), given the cotangents of any of "logprob", "lse" and "entropy"."""
    d_logprob = cotangents.get("logprob", mx.array(0, statistics.max.dtype))
    d_logprob = mx.where(target_labels == IGNORED, 0, d_logprob)  # (..., K)
    d_entropy = cotangents.get("entropy")  # (...)
    # A log-probability is z - lse, so away from the targets it acts only through lse.
    d_lse = cotangents.get("lse", 0) - d_logprob.sum(-1)  # (...)
    coefficients = Terms(nll=None, spread=None, lse_squared=None, lse=d_lse, entropy=d_entropy)
    dlogits = backend.gradient(rows, statistics, coefficients)

    # At the targets, the gradient through z all but cancels that through lse. So those elements
    # are computed again in the accumulator's dtype, and rounded only once.
    classes = _classes_to_gather(target_labels)
    log_p, slope = _gather_log_p(rows, statistics, classes)
    p = exp(log_p)
    dz = _sum_over_equal_classes(d_logprob, classes) + p * d_lse[..., None]  # (..., K)
    if d_entropy is not None:
        entropy = terms_from_statistics(statistics, ["entropy"])["entropy"]
        dz -= d_entropy[..., None] * weighted(p, log_p + entropy[..., None])
    at_targets = mx.where(rows.labels[..., None] == IGNORED, 0, dz * slope)
    return mx.put_along_axis(dlogits, classes, at_targets.astype(dlogits.dtype), -1)


def _sum_over_equal_classes(values: mx.array, classes: mx.array) -> mx.array:
    """Replace each of the values (..., K) by the sum of all in its row that have its class.

    For example, values [1, 2, 4] with classes [7, 3, 7] give [5, 2, 5].
    """
    k = values.shape[-1]
    flat_values = values.reshape(-1, k)  # (n, K)
    # Equal classes share a slot: the place of the first of them in the sorted row.
    _, slots_in_row = sort_positions(classes.reshape(-1, k))
    row_starts = k * mx.arange(len(flat_values))[:, None]
    slots = slots_in_row + row_starts  # (n, K)
    sums = mx.zeros(flat_values.size, values.dtype).at[slots].add(flat_values)
    return sums[slots].reshape(values.shape)
