"""A rank's shard of the class axis, and all that the ranks send each other.

The ranks exchange their sizes, then a few statistics for each row. In the backward pass they sum
the gradients of the arrays that they all hold. Logits never leave their rank.

Nothing here is evaluated, so a disagreement between ranks cannot raise. It makes the loss NaN.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backends.interface import ABSENT, Rows, Statistics
from ..backends.merge import merge_statistics
from ..compat.arithmetic import nan_where
from ..compat.autodiff import array_fields, with_vjp
from .options import Options

_NO_CLASS_WEIGHTS = -1  # A rank without class weights sends this as their number.


@dataclass(frozen=True)
class Shard:
    """The range of classes that this rank holds. Logits that are not split are one whole shard.

    With a group, `classes` and `start` are arrays, since they come from the other ranks.
    """

    width: int  # the number of classes on this rank
    classes: int | mx.array  # the number on all ranks together
    start: int | mx.array = 0  # this rank's first class
    group: mx.distributed.Group | None = None  # None if the caller communicates, or nobody does
    sizes_agree: mx.array | None = None  # with a group, whether sizes and options fit together

    @property
    def is_whole(self) -> bool:
        """Whether this rank is known to hold every class."""
        return isinstance(self.classes, int) and self.width == self.classes

    def localize(self, rows: Rows) -> Rows:
        """Return `rows` with its labels and class weights relative to this shard.

        A row whose target is on another rank gets the label ABSENT.
        """
        if self.is_whole:
            return rows
        local_targets = rows.labels - self.start
        is_in_shard = (local_targets >= 0) & (local_targets < self.width)
        local_labels = mx.where(is_in_shard, local_targets, ABSENT)
        has_no_target = rows.labels < 0
        rows = rows._replace(labels=mx.where(has_no_target, rows.labels, local_labels))
        if rows.class_weights is None:
            return rows
        # The class weights may be too few, which shows only on evaluation. So indices are clamped.
        classes = mx.minimum(self.start + mx.arange(self.width), rows.class_weights.size - 1)
        class_weights = sum_gradient_over_ranks(rows.class_weights, self.group)
        return rows._replace(class_weights=class_weights[classes])

    def merge_across_ranks(self, local: Statistics, labels: mx.array) -> Statistics:
        """Return the statistics of whole rows, given those of this shard.

        Every rank merges the same bits in the same order, so they all get the same result.
        """
        if self.group is None:
            return local
        assert self.sizes_agree is not None
        # The dependency makes every rank exchange its sizes before its statistics.
        message = mx.depends(pack_message(local, labels), self.sizes_agree)
        messages = mx.distributed.all_gather(message[None], group=self.group)
        return merge_messages(messages, labels, self.sizes_agree)


def find_shard(
    group: mx.distributed.Group | None,
    width: int,
    n_rows: int,
    class_weights: Any,
    options: Options,
) -> Shard:
    """Return this rank's shard, which has `width` classes. The ranks exchange sizes lazily."""
    if group is None:
        return Shard(width, width)
    has_class_weights = isinstance(class_weights, mx.array)
    n_class_weights = class_weights.size if has_class_weights else _NO_CLASS_WEIGHTS
    checksum = zlib.crc32(repr(options).encode()) >> 1  # This fits an int32.
    message = mx.array([[width, n_rows, n_class_weights, checksum]])
    sizes = mx.distributed.all_gather(message, group=group)  # (ranks, 4)

    classes = sizes[:, 0].sum()
    start = sizes[: group.rank(), 0].sum()
    rows_agree = sizes[:, 1] == n_rows
    class_weights_agree = sizes[:, 2] == (classes if has_class_weights else _NO_CLASS_WEIGHTS)
    options_agree = sizes[:, 3] == checksum
    sizes_agree = (rows_agree & class_weights_agree & options_agree).all()
    return Shard(width, classes, start, group, sizes_agree)


def sum_gradient_over_ranks(x: mx.array, group: mx.distributed.Group | None) -> mx.array:
    """Return `x`, which every rank holds, behind an op that sums its gradient over the ranks."""
    if group is None:
        return x

    def all_sum(_primal: mx.array, cotangent: mx.array, _output: mx.array) -> mx.array:
        return mx.distributed.all_sum(cotangent, group=group)

    return with_vjp(lambda x: x, all_sum)(x)


def pack_message(statistics: Statistics, labels: mx.array) -> mx.array:
    """Return a shard's statistics as one array (fields + 1, ...) to send.

    The labels come last, so that `merge_messages` can check that all ranks had the same targets.
    """
    return mx.stack([*array_fields(statistics).values(), labels.astype(statistics.max.dtype)])


def merge_messages(
    messages: mx.array, labels: mx.array, sizes_agree: mx.array | bool = True
) -> Statistics:
    """Return the statistics of whole rows from every shard's message (shards, fields + 1, ...).

    If any target differs between the shards, or their sizes disagree, every row's score is NaN.
    """
    *fields, sent_labels = (messages[:, i] for i in range(messages.shape[1]))
    labels_agree = (sent_labels == labels.astype(messages.dtype)).all()
    nan_if_ranks_disagree = nan_where(~(labels_agree & sizes_agree), messages.dtype)
    merged = merge_statistics(Statistics(*fields))
    return merged._replace(score=merged.score + nan_if_ranks_disagree)
