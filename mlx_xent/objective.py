"""The options, and the step between statistics and gradient: the loss formula."""

import copy
import functools
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from . import arguments
from .arithmetic import accurate_sum, constant, logaddexp, weigh
from .backends.interface import (
    ABSENT,
    IGNORED,
    INVALID,
    Formula,
    Rows,
    Statistics,
    Terms,
    accumulator,
)

Reduction = Literal["none", "mean", "sum"]
OnInvalid = Literal["nan", "ignore"]

_LARGEST = 2.0**100  # for an option; the kernels hold it and its inverse in float32


class Objective:
    """Checked targets and options for logits of a given shape and dtype.

    `classes` is the size of the whole class axis, of which `shape[axis]` may be a
    shard. Across a group it is an array, known only once it is evaluated.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: mx.Dtype,
        axis: int,
        classes: int | mx.array,
        targets: mx.array,
        weights: mx.array | None = None,
        *,
        label_smoothing: float = 0.0,
        reduction: Reduction = "none",
        ignore_index: int | None = -100,
        class_weights: mx.array | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        on_invalid: OnInvalid = "nan",
    ) -> None:
        self.dtype, self.axis, self.classes = accumulator(dtype), axis, classes
        self.smoothing = arguments.number("label_smoothing", label_smoothing, 0, 1)
        self.reduction = arguments.choice("reduction", reduction, get_args(Reduction))
        self.scale = arguments.number("logit_scale", logit_scale, -_LARGEST, _LARGEST)
        self.z_loss = arguments.number("z_loss", z_loss, 0, _LARGEST)
        if softcap is not None:
            if arguments.number("softcap", softcap) <= 0:
                arguments.reject("softcap", f"is {softcap}", "positive, or None for no cap")
            softcap = arguments.number("softcap", softcap, 1 / _LARGEST, _LARGEST)
        self.softcap = softcap
        if ignore_index is not None:
            ignore_index = arguments.integer("ignore_index", ignore_index)
        arguments.choice("on_invalid", on_invalid, get_args(OnInvalid))

        self.shape = shape[:axis] + shape[axis + 1 :]
        self.is_soft = arguments.array("targets", targets).shape == shape
        if not self.is_soft:
            arguments.array("targets", targets, self.shape, f"or {shape} for probabilities")
            if not mx.issubdtype(targets.dtype, mx.integer):
                arguments.reject("targets", f"has dtype {targets.dtype}", "integer class indices")
            limits = mx.iinfo(targets.dtype)
            if ignore_index is not None and not limits.min <= ignore_index <= limits.max:
                ignore_index = None
        elif not mx.issubdtype(targets.dtype, mx.floating):
            targets = targets.astype(dtype)
        self.targets, self.ignore_index = targets, ignore_index
        self.ignore_invalid = on_invalid == "ignore"

        self.weights = self._factors("weights", weights, self.shape, "one for each row")
        length = (classes if isinstance(classes, int) else getattr(class_weights, "size", 0),)
        self.class_weights = self._factors("class_weights", class_weights, length, "one per class")

    def _factors(self, name: str, x: Any, shape: tuple[int, ...], why: str) -> mx.array | None:
        return None if x is None else arguments.array(name, x, shape, why).astype(self.dtype)

    def arrays(self) -> dict[str, mx.array]:
        names = "targets", "weights", "class_weights"
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def replace(self, **arrays: mx.array) -> "Objective":
        """The same, with other `arrays` of the same kind."""
        other = copy.copy(self)
        other.__dict__.pop("labels", None)
        other.__dict__.update(arrays)
        return other

    @functools.cached_property
    def labels(self) -> mx.array:
        """Targets are compared in their own range, and only then narrowed to 32 bits."""
        if self.is_soft:
            return mx.broadcast_to(mx.array(ABSENT), self.shape)
        targets = self.targets.astype(mx.int32) if self.targets.itemsize < 4 else self.targets
        valid = mx.logical_and(targets >= 0, targets < mx.array(self.classes, targets.dtype))
        otherwise = IGNORED if self.ignore_invalid else INVALID
        labels = mx.where(valid, targets.astype(mx.int32), otherwise)
        if self.ignore_index is None:
            return labels
        # Through NumPy, because MLX takes no Python integer from 2**63 up.
        ignored = mx.array(np.array(self.ignore_index), targets.dtype)
        return mx.where(targets == ignored, IGNORED, labels)

    @property
    def has_spread(self) -> bool:
        """Whether classes other than the target carry weight."""
        return self.is_soft or self.smoothing > 0

    def rows(self, logits: mx.array, raw_targets: bool = False) -> Rows:
        """What a back end needs to know to read `logits`."""
        labels = self.targets if raw_targets and not self.is_soft else self.labels
        rows = Rows(logits, labels, self.axis, self.scale, self.softcap)
        if not self.has_spread:
            return rows
        if isinstance(self.classes, int):
            mix = constant((1 - self.smoothing, self._uniform()), self.dtype)
        else:
            mix = mx.stack([mx.array(1 - self.smoothing, self.dtype), self._uniform()])
        probabilities = self.targets if self.is_soft else None
        return rows._replace(mix=mix, probabilities=probabilities, class_weights=self.class_weights)

    def formula(self) -> Formula:
        return Formula(
            self.reduction,
            self.ignore_index,
            self.ignore_invalid,
            self._nll_factor(),
            self.z_loss,
            self.weights,
            self.class_weights,
        )

    def _nll_factor(self) -> Any:
        return 1 - self.smoothing + self._uniform()

    def _uniform(self) -> Any:
        """What smoothing gives each class."""
        if isinstance(self.classes, int):
            return self.smoothing / max(self.classes, 1)
        return self.smoothing / self.classes.astype(self.dtype)

    def terms(self, s: Statistics) -> Terms:
        nll = spread = lse_squared = None
        if not self.is_soft:
            # Subtract first: added to a large maximum, log_sum would be rounded away.
            nll = logaddexp((s.max - s.score) + s.log_sum, 0)
        if s.qz_sum is not None:
            spread = spread_term(s, s)
        if self.z_loss:
            lse_squared = mx.square(logaddexp(s.max + s.log_sum, s.score))
        return Terms(nll, spread, lse_squared)

    def loss(self, terms: Terms) -> mx.array:
        """The reduced loss. It is linear in the terms."""
        target_weights = self._target_weights()
        summands = []
        if (nll := terms.nll) is not None:
            if self.smoothing:
                nll = nll * self._nll_factor()
            summands.append(nll if target_weights is None else weigh(target_weights, nll))
        if terms.spread is not None:
            summands.append(terms.spread)
        if terms.lse_squared is not None:
            summands.append(self.z_loss * terms.lse_squared)
        loss = sum(summands[1:], summands[0])
        if self.weights is not None:
            loss = weigh(mx.where(self.labels == IGNORED, 0, self.weights), loss)

        if self.reduction == "none":
            return loss
        total = accurate_sum(loss.flatten())
        if self.reduction == "sum":
            return total
        if self.is_soft:
            return total / max(loss.size, 1)
        if target_weights is None:
            return total / mx.maximum((self.labels >= 0).sum(), 1)
        count = accurate_sum(target_weights.flatten())
        return weigh(count != 0, total) / mx.where(count == 0, 1, count)

    def _target_weights(self) -> mx.array | None:
        """The class weight of each row's target; 0 where there is none."""
        weights = self.class_weights
        if weights is None or self.is_soft or weights.size == 0:
            return None
        return mx.where(self.labels >= 0, weights[mx.clip(self.labels, 0, weights.size - 1)], 0)


def spread_term(part: Statistics, whole: Statistics) -> mx.array:
    """`sum(q * (lse - z))` over a part of the row."""
    assert part.qz_sum is not None and part.q_sum is not None
    above_max = logaddexp(whole.log_sum, whole.score - whole.max)
    if part is not whole:
        above_max = above_max + (whole.max - part.max)
    # With no classes this is huge, and the gradient of the mass would overflow.
    is_empty = mx.logical_and(part.q_sum == 0, part.log_sum == -mx.inf)
    return part.qz_sum + part.q_sum * mx.where(is_empty, 0, above_max)
