"""The formula of cross-entropy: everything between a user's arguments and the kernels.

A row's loss is linear in a few `Terms`, which `terms.py` computes from the row's statistics:

    loss = a * nll + b * spread + c * lse_squared

This module turns targets into labels, works out the coefficients a, b and c from the weights and
the options, and reduces the rows' losses. `backends/gpu/formula.h` repeats it for the kernels.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from .. import arguments
from ..backends.interface import ABSENT, IGNORED, INVALID, Formula, Rows, accumulator
from ..compat.arithmetic import accurate_sum, constant, weighted
from ..compat.arrays import plain_array
from ..compat.autodiff import NamedArrays, opaque_identity
from .options import Options
from .terms import row_losses


@dataclass(frozen=True)
class Objective:
    """One cross-entropy call without its logits: the checked targets, weights and options.

    It leaves the logits out so that it can serve stored logits, a chunk and a shard alike.
    """

    options: Options
    # There are either "targets" (*shape) or "probabilities", which are shaped like the logits.
    # There may be "weights" (*shape) and "class_weights" (classes,).
    arrays: NamedArrays
    shape: tuple[int, ...]  # the logits' shape without `axis`
    axis: int  # the class axis; not negative
    classes: int | mx.array  # on all shards; with a group, an array that is not yet evaluated
    dtype: mx.Dtype  # the loss's dtype

    @staticmethod
    def from_arguments(
        logits_shape: tuple[int, ...],
        logits_dtype: mx.Dtype,
        axis: int,
        classes: int | mx.array,
        options: Options,
        targets: mx.array,
        weights: mx.array | None = None,
        class_weights: mx.array | None = None,
    ) -> "Objective":
        """Check a user's arrays against the logits, and return their objective.

        The objective keeps its own handles, so later assignments to the arrays do not reach it.
        """
        targets, weights, class_weights = map(plain_array, (targets, weights, class_weights))
        leading_shape = logits_shape[:axis] + logits_shape[axis + 1 :]
        loss_dtype = accumulator(logits_dtype)

        arguments.array("targets", targets)
        if targets.shape == logits_shape:
            if not mx.issubdtype(targets.dtype, mx.floating):
                targets = targets.astype(logits_dtype)
            arrays = {"probabilities": targets}
        else:
            arguments.array(
                "targets", targets, leading_shape, f"or {logits_shape} for probabilities"
            )
            if not mx.issubdtype(targets.dtype, mx.integer):
                arguments.reject("targets", f"has dtype {targets.dtype}", "integer class indices")
            options = _without_unreachable_ignore_index(options, targets.dtype)
            arrays = {"targets": mx.stop_gradient(targets)}

        if weights is not None:
            arguments.array("weights", weights, leading_shape, "one for each row")
            arrays["weights"] = weights.astype(loss_dtype)
        if class_weights is not None:
            # With a group the number of classes is not known yet, so `find_shard` checks the size.
            length = classes if isinstance(classes, int) else getattr(class_weights, "size", 0)
            arguments.array("class_weights", class_weights, (length,), "one per class")
            arrays["class_weights"] = class_weights.astype(loss_dtype)
        return Objective(options, arrays, leading_shape, axis, classes, loss_dtype)

    @property
    def has_spread(self) -> bool:
        """Whether classes other than the target carry weight."""
        return "probabilities" in self.arrays or self.options.label_smoothing > 0

    @property
    def can_ignore(self) -> bool:
        """Whether any label may be IGNORED."""
        has_rule = self.options.ignore_index is not None or self.options.on_invalid == "ignore"
        return has_rule and "targets" in self.arrays

    def masks(self) -> list[mx.array]:
        """Return the weights (*shape), if it has any, but with 1 where a bad target gives NaN."""
        weights = self.arrays.get("weights")
        return [] if weights is None else [mx.where(self.labels == INVALID, 1, weights)]

    @cached_property
    def labels(self) -> mx.array:
        """Each row's label (*shape), in int32: its target, or ABSENT, IGNORED or INVALID."""
        targets = self.arrays.get("targets")
        if targets is None:
            return mx.broadcast_to(mx.array(ABSENT), self.shape)
        # Other reads may have the same targets, and mx.compile can fail to merge equal chains.
        targets = opaque_identity(targets)
        if targets.itemsize < 4:
            targets = targets.astype(mx.int32)

        # Targets are compared in their own range, and only then narrowed to 32 bits.
        classes = mx.array(self.classes, targets.dtype)
        is_in_range = mx.logical_and(targets >= 0, targets < classes)
        out_of_range_label = IGNORED if self.options.on_invalid == "ignore" else INVALID
        labels = mx.where(is_in_range, targets.astype(mx.int32), out_of_range_label)
        if self.options.ignore_index is not None:
            # The index goes through NumPy, because MLX takes no Python integer from 2**63 up.
            ignore_index = mx.array(np.array(self.options.ignore_index), targets.dtype)
            labels = mx.where(targets == ignore_index, IGNORED, labels)
        return mx.stop_gradient(labels)

    def rows(self, logits: mx.array, raw_targets: bool = False) -> Rows:
        """Return these logits as the `Rows` that a back end takes.

        With `raw_targets`, the targets stand in for the labels, as `Backend.loss` expects.
        """
        options, arrays = self.options, self.arrays
        labels = arrays["targets"] if raw_targets and "targets" in arrays else self.labels
        rows = Rows(logits, labels, self.axis, options.logit_scale, options.softcap)
        if not self.has_spread:
            return rows
        return rows._replace(
            mix=self._smoothing_mix(),
            probabilities=arrays.get("probabilities"),
            class_weights=arrays.get("class_weights"),
        )

    def formula(self) -> Formula:
        """Return what a back end needs to compute the reduced loss in its own kernels."""
        return Formula(
            reduction=self.options.reduction,
            ignore_index=self.options.ignore_index,
            ignore_invalid=self.options.on_invalid == "ignore",
            nll_factor=self._target_share(),
            z_loss=self.options.z_loss,
            weights=self.arrays.get("weights"),
            class_weights=self.arrays.get("class_weights"),
        )

    def coefficients(self) -> NamedArrays:
        """Return the coefficient (*shape) of each of the `Terms` that this loss uses."""
        weights = self.arrays.get("weights")
        if weights is None:
            weights = mx.broadcast_to(mx.array(1, self.dtype), self.shape)
        else:
            # An ignored row's weight may be anything, even NaN.
            weights = mx.where(self.labels == IGNORED, 0, weights)

        coefficients = {}
        if "targets" in self.arrays:
            nll_coefficient = weights
            if self._target_class_weights is not None:
                nll_coefficient = nll_coefficient * self._target_class_weights
            if self.options.label_smoothing:
                nll_coefficient = nll_coefficient * self._target_share()
            coefficients["nll"] = nll_coefficient
        if self.has_spread:
            coefficients["spread"] = weights
        if self.options.z_loss:
            coefficients["lse_squared"] = self.options.z_loss * weights
        return coefficients

    def loss(self, terms: NamedArrays, coefficients: NamedArrays) -> mx.array:
        """Return the reduced loss from each row's terms and their coefficients."""
        losses = row_losses(terms, coefficients)
        if self.options.reduction == "none":
            return losses
        return self.divide_if_mean(accurate_sum(losses.flatten()))

    def divide_if_mean(self, total: mx.array) -> mx.array:
        """Turn the sum of the rows' losses into their mean, if that is the reduction.

        The denominator is the number of rows that count, or the sum of their targets' class
        weights. If it is 0, so is the mean.
        """
        if self.options.reduction != "mean":
            return total
        if "targets" not in self.arrays:
            return total / max(self.labels.size, 1)
        if self._target_class_weights is None:
            n_targets = (self.labels >= 0).sum()
            return total / mx.maximum(n_targets, 1)
        weight_sum = accurate_sum(self._target_class_weights.flatten())
        return weighted(weight_sum != 0, total) / mx.where(weight_sum == 0, 1, weight_sum)

    def _uniform_share(self) -> Any:
        """Return the weight that smoothing gives every class. It is an array with a group."""
        if isinstance(self.classes, int):
            return self.options.label_smoothing / max(self.classes, 1)
        return self.options.label_smoothing / self.classes.astype(self.dtype)

    def _target_share(self) -> Any:
        """Return the weight that smoothing leaves on the target, with its uniform share."""
        return 1 - self.options.label_smoothing + self._uniform_share()

    def _smoothing_mix(self) -> mx.array:
        """Return `[keep, uniform]`, which is the `mix` of `Rows`."""
        keep = 1 - self.options.label_smoothing
        if isinstance(self.classes, int):
            return constant((keep, self._uniform_share()), self.dtype)
        return mx.stack([mx.array(keep, self.dtype), self._uniform_share()])

    @cached_property
    def _target_class_weights(self) -> mx.array | None:
        """The class weight of each row's target (*shape), or 0 in a row that has no target."""
        class_weights = self.arrays.get("class_weights")
        if class_weights is None or "targets" not in self.arrays or class_weights.size == 0:
            return None
        indices = mx.clip(self.labels, 0, class_weights.size - 1)
        return mx.where(self.labels >= 0, class_weights[indices], 0)


def _without_unreachable_ignore_index(options: Options, targets_dtype: mx.Dtype) -> Options:
    """Drop an `ignore_index` that this dtype cannot hold. A cast would wrap it onto a target."""
    limits = mx.iinfo(targets_dtype)
    if options.ignore_index is None or limits.min <= options.ignore_index <= limits.max:
        return options
    return replace(options, ignore_index=None)
