"""A wrapper of a callable that passes for it, attribute by attribute.

What a transform returns shows the attributes of its function as its own, so that
`mx.compile(model).eval()` works. That must still hold when the hooks have wrapped the function.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

_SPECIAL_NAMES = (
    *("__class__", "__code__", "__defaults__", "__globals__"),
    *("__func__", "__self__", "__reduce_ex__"),
)


class Wrapper(Protocol):
    fn: Callable[..., Any]  # the callable to pass for

    def run(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any: ...


class _Disguise:
    def __init__(self, wrapper: Wrapper) -> None:
        functools.update_wrapper(self, wrapper.fn)
        self._mlx_xent = wrapper

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._mlx_xent.run(args, options)


def disguised(wrapper: Wrapper) -> Callable[..., Any]:
    """Return a callable that runs the wrapper, and has the attributes of `wrapper.fn`."""
    cls: Any = type(wrapper.fn)
    instance_names = getattr(wrapper.fn, "__dict__", None) or ()
    return _disguise_class(cls, *instance_names)(wrapper)


def wrapper_in(function: Any) -> Any:
    """Return the wrapper inside what `disguised` has made, and None for anything else."""
    # `isinstance` would believe the `__class__` that the disguise shows.
    return function._mlx_xent if issubclass(type(function), _Disguise) else None


@functools.lru_cache(maxsize=256)
def _disguise_class(cls: type, *instance_names: Any) -> type[_Disguise]:
    """Return a class with a property for each attribute, since MLX looks past a `__getattr__`."""
    names = [name for name in (*dir(cls), *instance_names) if type(name) is str]
    names = [name for name in names if not name.startswith(("__", "_mlx_xent"))]
    properties = {name: _forwarding_property(name) for name in (*names, *_SPECIAL_NAMES)}
    return type(cls.__name__, (_Disguise,), properties)


def _forwarding_property(name: str) -> property:
    return property(lambda self: getattr(self._mlx_xent.fn, name))
