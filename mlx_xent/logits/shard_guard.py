"""Keeps a `Logits` that has a group away from every op that would lose the group.

Such an op would take one rank's classes for all of them, and no value that the array could hold
prevents that: `mx.nan_to_num` and `mx.argmax` drop even NaN. So the program gets a guard in the
array's place. To Python it is a `Logits`. To MLX's C++ it is no array, so an unknown op raises.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx

# These attributes of an array do not depend on its values.
_LAYOUT = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")


def refuse_shard(name: str) -> NoReturn:
    raise ValueError(
        f"This Logits is split over a group, and {name} would see one rank's classes alone. "
        "Use mlx_xent.cross_entropy for the loss, or .array() for this rank's shard."
    )


class ShardedLogits:
    """The guard, whose name MLX's errors show. It passes on the attributes that `Logits` defines.

    dispatch.py adds its operators. See `test_a_shard_never_passes_for_all_the_classes`.
    """

    def __init__(self, logits: mx.array) -> None:
        self._logits = logits

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this attribute too, which MLX's C++ does not."""
        return type(self._logits)

    def __getattr__(self, name: str) -> Any:
        is_of_logits = name in vars(type(self._logits)) or name in _LAYOUT
        if not is_of_logits and not name.startswith("_") and hasattr(mx.array, name):
            refuse_shard(name)
        if not is_of_logits and name.startswith("__"):  # NumPy must not find the array's buffer.
            raise AttributeError(name)
        return getattr(self._logits, name)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse_shard("NumPy")

    def __reduce_ex__(self, _: Any) -> NoReturn:
        refuse_shard("a deep copy or a pickle")

    def __repr__(self) -> str:
        return f"Logits(shard of shape {self.shape}, dtype={self.dtype})"

    @classmethod
    def pass_on(cls, name: str) -> None:
        """Add a special method, which Python looks up on the type and not by `__getattr__`."""

        def method(self: ShardedLogits, *args: Any) -> Any:
            bound: Callable[..., Any] = getattr(self._logits, name)
            result = bound(*map(unguarded, args))
            return self if result is self._logits else result

        setattr(cls, name, method)


def unguarded(x: Any) -> Any:
    """Return the `Logits` behind a guard, and all else as it is."""
    return x._logits if type(x) is ShardedLogits else x
