"""The step between statistics and gradient: targets, the loss of each row, and its reduction."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from .. import arguments
from ..backends.interface import (
    ABSENT,
    IGNORED,
    INVALID,
    Formula,
    Rows,
    Statistics,
    Terms,
    accumulator,
)
from ..backends.merge import argmax_with_target, entropy_parts
from ..compat.arithmetic import accurate_sum, constant, logaddexp, weigh
from ..compat.autodiff import Named, apart
from ..compat.objects import handle
from .options import Options


@dataclass(frozen=True)
class Objective:
    """All that a loss is given but the logits."""

    options: Options
    # "targets" (*shape) or "probabilities" (as the logits), and any of "weights" (*shape) and
    # "class_weights" (classes,)
    arrays: Named
    shape: tuple[int, ...]  # of the logits without `axis`
    axis: int
    classes: int | mx.array  # on all shards; with a group, known only once it is evaluated
    dtype: mx.Dtype  # of the loss

    @staticmethod
    def checked(
        shape: tuple[int, ...],
        dtype: mx.Dtype,
        axis: int,
        classes: int | mx.array,
        options: Options,
        targets: mx.array,
        weights: mx.array | None = None,
        class_weights: mx.array | None = None,
    ) -> "Objective":
        """For logits of this shape and dtype. Later edits of the arrays do not reach it."""
        targets, weights, class_weights = map(handle, (targets, weights, class_weights))
        rows, wide = shape[:axis] + shape[axis + 1 :], accumulator(dtype)
        if arguments.array("targets", targets).shape == shape:
            is_float = mx.issubdtype(targets.dtype, mx.floating)
            arrays = {"probabilities": targets.astype(targets.dtype if is_float else dtype)}
        else:
            arguments.array("targets", targets, rows, f"or {shape} for probabilities")
            if not mx.issubdtype(targets.dtype, mx.integer):
                arguments.reject("targets", f"has dtype {targets.dtype}", "integer class indices")
            limits, ignored = mx.iinfo(targets.dtype), options.ignore_index
            if ignored is not None and not limits.min <= ignored <= limits.max:
                options = replace(options, ignore_index=None)
            arrays = {"targets": mx.stop_gradient(targets)}
        if weights is not None:
            arguments.array("weights", weights, rows, "one for each row")
            arrays["weights"] = weights.astype(wide)
        if class_weights is not None:
            length = classes if isinstance(classes, int) else getattr(class_weights, "size", 0)
            arguments.array("class_weights", class_weights, (length,), "one per class")
            arrays["class_weights"] = class_weights.astype(wide)
        return Objective(options, arrays, rows, axis, classes, wide)

    @property
    def has_spread(self) -> bool:
        """Whether classes other than the target carry weight."""
        return "probabilities" in self.arrays or self.options.label_smoothing > 0

    @cached_property
    def labels(self) -> mx.array:
        """Targets are compared in their own range, and only then narrowed to 32 bits."""
        if (targets := self.arrays.get("targets")) is None:
            return mx.broadcast_to(mx.array(ABSENT), self.shape)
        if self.options.max_rows is not None:  # other reads may pick the same rows
            targets = apart(targets)
        targets = targets.astype(mx.int32) if targets.itemsize < 4 else targets
        valid = mx.logical_and(targets >= 0, targets < mx.array(self.classes, targets.dtype))
        otherwise = IGNORED if self.options.on_invalid == "ignore" else INVALID
        labels = mx.where(valid, targets.astype(mx.int32), otherwise)
        if self.options.ignore_index is not None:
            # Through NumPy, because MLX takes no Python integer from 2**63 up.
            ignored = mx.array(np.array(self.options.ignore_index), targets.dtype)
            labels = mx.where(targets == ignored, IGNORED, labels)
        return mx.stop_gradient(labels)

    def rows(self, logits: mx.array, raw_targets: bool = False) -> Rows:
        """What a back end needs to know to read `logits`."""
        options, arrays = self.options, self.arrays
        labels = arrays["targets"] if raw_targets and "targets" in arrays else self.labels
        rows = Rows(logits, labels, self.axis, options.logit_scale, options.softcap)
        if not self.has_spread:
            return rows
        if isinstance(self.classes, int):
            mix = constant((1 - options.label_smoothing, self._uniform()), self.dtype)
        else:
            mix = mx.stack([mx.array(1 - options.label_smoothing, self.dtype), self._uniform()])
        probabilities, class_weights = arrays.get("probabilities"), arrays.get("class_weights")
        return rows._replace(mix=mix, probabilities=probabilities, class_weights=class_weights)

    def formula(self) -> Formula:
        options = self.options
        return Formula(
            options.reduction,
            options.ignore_index,
            options.on_invalid == "ignore",
            1 - options.label_smoothing + self._uniform(),
            options.z_loss,
            self.arrays.get("weights"),
            self.arrays.get("class_weights"),
        )

    def _uniform(self) -> Any:
        """What smoothing gives each class."""
        if isinstance(self.classes, int):
            return self.options.label_smoothing / max(self.classes, 1)
        return self.options.label_smoothing / self.classes.astype(self.dtype)

    @cached_property
    def _target_weights(self) -> mx.array | None:
        """The class weight of each row's target; 0 where there is none."""
        weights = self.arrays.get("class_weights")
        if weights is None or "targets" not in self.arrays or weights.size == 0:
            return None
        return mx.where(self.labels >= 0, weights[mx.clip(self.labels, 0, weights.size - 1)], 0)

    def coefficients(self) -> Named:
        """A row's loss is linear in its `Terms`: the factor of each one in use, per row."""
        options, weights = self.options, self.arrays.get("weights")
        if weights is None:
            weights = mx.broadcast_to(mx.array(1, self.dtype), self.shape)
        else:
            weights = mx.where(self.labels == IGNORED, 0, weights)
        factors = {}
        if "targets" in self.arrays:
            nll = weights if self._target_weights is None else weights * self._target_weights
            smoothing = options.label_smoothing
            factors["nll"] = nll * (1 - smoothing + self._uniform()) if smoothing else nll
        if self.has_spread:
            factors["spread"] = weights
        if options.z_loss:
            factors["lse_squared"] = options.z_loss * weights
        return factors

    def loss(self, terms: Named, coefficients: Named) -> mx.array:
        losses = row_losses(terms, coefficients)
        is_summed = self.options.reduction != "none"
        return self.divided(accurate_sum(losses.flatten())) if is_summed else losses

    def divided(self, total: mx.array) -> mx.array:
        """The mean, if that is the reduction, from the sum of the rows' losses."""
        if self.options.reduction != "mean":
            return total
        if "targets" not in self.arrays:
            return total / max(self.labels.size, 1)
        if self._target_weights is None:
            return total / mx.maximum((self.labels >= 0).sum(), 1)
        count = accurate_sum(self._target_weights.flatten())
        return weigh(count != 0, total) / mx.where(count == 0, 1, count)


def row_losses(terms: Named, coefficients: Named) -> mx.array:
    first, *rest = (weigh(factor, terms[name]) for name, factor in coefficients.items())
    return sum(rest, first)


def terms_of(s: Statistics, names: Collection[str], labels: mx.array | None = None) -> Named:
    """The named `Terms` of whole rows, and their "argmax" if the statistics have one."""
    terms = {}
    if "nll" in names:
        # Subtract first: added to a large maximum, log_sum would be rounded away.
        terms["nll"] = logaddexp((s.max - s.score) + s.log_sum, 0)
    if "spread" in names:
        terms["spread"] = spread_term(s, s)
    if "lse_squared" in names:
        terms["lse_squared"] = mx.square(logaddexp(s.max + s.log_sum, s.score))
    if "lse" in names:
        terms["lse"] = logaddexp(s.max + s.log_sum, s.score)
    if "entropy" in names:
        log_sum, mean_distance = entropy_parts(s)
        terms["entropy"] = log_sum + mean_distance
    if s.argmax is not None and labels is not None:
        terms["argmax"] = argmax_with_target(s, labels)
    return terms


def as_terms(arrays: Named) -> Terms:
    return Terms(*(arrays.get(name) for name in Terms._fields))


def spread_term(part: Statistics, whole: Statistics) -> mx.array:
    """`sum(q * (lse - z))` over a part of the row."""
    assert part.qz_sum is not None and part.q_sum is not None
    above_max = logaddexp(whole.log_sum, whole.score - whole.max)
    if part is not whole:
        above_max = above_max + (whole.max - part.max)
    # With no classes this is huge, and the gradient of q_sum would overflow.
    is_empty = mx.logical_and(part.q_sum == 0, part.log_sum == -mx.inf)
    return part.qz_sum + part.q_sum * mx.where(is_empty, 0, above_max)
