"""What the hooks know about the transforms that this thread is inside."""

from contextvars import ContextVar
from typing import NamedTuple

import mlx.nn as nn


class Scope(NamedTuple):
    """hooks/transform_hooks.py sets it for the time that a transformed function runs.

    Attributes:
        is_plain: Whether logits have to be plain arrays. The loop has only a first derivative, so
            they do under `vmap`, `jvp` or a second derivative.
        updated_modules: None outside a derivative. Inside one, the modules whose `update` has been
            called. `nn.value_and_grad` does that to the model that it differentiates.
        will_repeat: Whether `mx.checkpoint` will run this code again for its gradient.
    """

    is_plain: bool = False
    updated_modules: list[nn.Module] | None = None
    will_repeat: bool = False

    @property
    def is_in_derivative(self) -> bool:
        return self.updated_modules is not None

    def enter_derivative(self) -> "Scope":
        """Return the scope inside one more derivative."""
        return Scope(is_plain=self.is_plain or self.is_in_derivative, updated_modules=[])


PLAIN_SCOPE = Scope(is_plain=True)
current_scope: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039
