"""The options of a `Logits` that are no part of its formula."""

from typing import Any, Literal, NamedTuple, get_args

import mlx.core as mx

from .. import arguments

Precompute = Literal["none", "hidden", "all"]


class Settings(NamedTuple):
    """`Logits` says what each one means. None stands for the default."""

    group: mx.distributed.Group | None = None
    max_logit_bytes: int | None = None
    precompute: Precompute | None = None
    sparse_gradient: float | None = None

    def checked(self) -> "Settings":
        """Return the settings as Python's own numbers, or raise a ValueError for a bad one."""
        max_logit_bytes = self.max_logit_bytes
        if max_logit_bytes is not None:
            max_logit_bytes = arguments.integer("max_logit_bytes", max_logit_bytes, 1)
        if self.precompute is not None:
            arguments.choice("precompute", self.precompute, get_args(Precompute))
        sparse_gradient = arguments.sparse_gradient(self.sparse_gradient)
        group = arguments.group(self.group)
        return Settings(group, max_logit_bytes, self.precompute, sparse_gradient)

    def given(self) -> dict[str, Any]:
        """Return the settings that are not None, as keyword arguments."""
        return {name: x for name, x in self._asdict().items() if x is not None}
