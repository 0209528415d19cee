"""A rank's shard of the class axis, and all that the ranks send each other."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backends.interface import ABSENT, Rows, Statistics
from ..backends.merge import merge_statistics
from ..compat.arithmetic import nan_where
from ..compat.autodiff import named, with_vjp


@dataclass(frozen=True)
class Shard:
    """`width` of the `classes`, from `start` on."""

    width: int
    classes: int | mx.array
    start: int | mx.array = 0
    group: mx.distributed.Group | None = None
    agreed: mx.array | None = None  # whether the ranks' sizes fit together

    @property
    def is_whole(self) -> bool:
        return isinstance(self.classes, int) and self.width == self.classes

    def localized(self, rows: Rows) -> Rows:
        """`rows`, with labels and class weights relative to this shard."""
        if self.is_whole:
            return rows
        local = rows.labels - self.start
        local = mx.where((local >= 0) & (local < self.width), local, ABSENT)
        rows = rows._replace(labels=mx.where(rows.labels < 0, rows.labels, local))
        if rows.class_weights is None:
            return rows
        classes = mx.minimum(self.start + mx.arange(self.width), rows.class_weights.size - 1)
        return rows._replace(class_weights=replicated(rows.class_weights, self.group)[classes])

    def merge(self, local: Statistics, labels: mx.array) -> Statistics:
        """The statistics of whole rows. Every rank merges the same bits in the same order."""
        if self.group is None:
            return local
        assert self.agreed is not None
        message = mx.depends(pack(local, labels), self.agreed)
        return unpack(
            mx.distributed.all_gather(message[None], group=self.group), labels, self.agreed
        )


def replicated(x: mx.array, group: mx.distributed.Group | None) -> mx.array:
    """`x`, which every rank holds, so that its gradient is summed over them."""
    if group is None:
        return x
    return with_vjp(lambda x: x, lambda _, grad, __: mx.distributed.all_sum(grad, group=group))(x)


def find_shard(
    group: mx.distributed.Group | None, width: int, n_rows: int, class_weights: Any
) -> Shard:
    """This rank's shard. The ranks exchange their sizes lazily, so nothing is evaluated."""
    if group is None:
        return Shard(width, width)
    n_weights = class_weights.size if isinstance(class_weights, mx.array) else -1
    sizes = mx.distributed.all_gather(mx.array([[width, n_rows, n_weights]]), group=group)
    classes = sizes[:, 0].sum()
    agreed = (sizes[:, 1] == n_rows) & (sizes[:, 2] == (-1 if n_weights < 0 else classes))
    return Shard(width, classes, sizes[: group.rank(), 0].sum(), group, agreed.all())


def pack(statistics: Statistics, labels: mx.array) -> mx.array:
    """One array to send. It ends in the labels, by which `unpack` knows the rows."""
    return mx.stack([*named(statistics).values(), labels.astype(statistics.max.dtype)])


def unpack(messages: mx.array, labels: mx.array, agreed: mx.array | bool = True) -> Statistics:
    """Merge the stacked messages. If any target differs between them, every row is NaN."""
    *fields, their_labels = (messages[:, i] for i in range(messages.shape[1]))
    same = (their_labels == labels.astype(messages.dtype)).all() & agreed
    merged = merge_statistics(Statistics(*fields))
    return merged._replace(score=merged.score + nan_where(~same, messages.dtype))
