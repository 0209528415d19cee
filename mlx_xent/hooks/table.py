"""The one table of hooks, and putting it in place for as long as anyone needs it."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..compat.objects import TRANSFORMED, Subclass, is_mlxs
from ..heads import modules
from ..heads.modules import ORIGINALS
from ..logits import array, ops
from . import layers, shortcuts, transforms
from .candidates import Candidate, followed

Function = Callable[..., Any]

# The users of the hooks, but for the calls of `lm.logits`: `enable`, and its search for heads.
PROCESS, SEARCH = "process", "search"

_FUNCTIONS = [(mx, name) for name in ops.RULES if name in vars(mx)]
_FUNCTIONS += [(mx.fast, "cross_entropy"), (nn.losses, "cross_entropy"), (nn, "log_softmax")]

_lock, _users = threading.RLock(), set[object]()
_replaced: dict[tuple[Any, str], Function] = {}


def set_hooks(user: object, wanted: bool) -> None:
    """A name that somebody else has replaced in the meantime is left to them."""
    with _lock:
        had_process = PROCESS in _users
        _users.add(user) if wanted else _users.discard(user)
        if user is PROCESS and not wanted:
            _rebind(ORIGINALS)
        elif not _users and not _replaced:
            return
        for owner, name, make, is_on in _table():
            current = vars(owner)[name]
            if not is_on:
                if current in ORIGINALS:
                    setattr(owner, name, ORIGINALS[current])
                _replaced.pop((owner, name), None)
            elif current in ORIGINALS:
                if (hook := _hook(make, name, ORIGINALS[current])) is not current:
                    setattr(owner, name, hook)
            elif _can_hook(owner, name, make, current):
                _replaced[owner, name] = current
                setattr(owner, name, _hook(make, name, current))
        if PROCESS in _users and not had_process:
            _rebind({original: hook for hook, original in ORIGINALS.items() if is_mlxs(original)})


def _table() -> Iterator[tuple[Any, str, Function, bool]]:
    """The owner of each name, what makes a hook of its value, and whether anyone needs that."""
    by_any, by_search, by_process = bool(_users), bool(_users - {PROCESS}), PROCESS in _users
    yield from ((cls, name, layers.layer, by_search) for cls, name in modules.methods())
    yield mx.array, "__matmul__", layers.matmul, by_search
    yield mx, "matmul", layers.matmul, by_any
    yield from ((owner, name, _function, by_any) for owner, name in _FUNCTIONS)
    yield TRANSFORMED, "__call__", transforms.call if by_search else shortcuts.call, by_any
    yield from ((mx, name, transforms.transform, by_process) for name in transforms.NAMES)
    yield nn.Module, "update", transforms.update, by_process
    yield nn.Embedding, "__call__", layers.embedding, by_process
    yield nn.QuantizedEmbedding, "__call__", layers.embedding, by_process


def _can_hook(owner: Any, name: str, make: Function, current: Function) -> bool:
    """A rule gives MLX's result in the op's place, so it would skip what a wrapper does."""
    if make in (_function, layers.matmul):
        return is_mlxs(current)
    if make is layers.layer:
        return modules.kind_of_method(current) is not None
    return _replaced.get((owner, name), current) is current


@functools.cache
def _hook(make: Function, name: str, original: Function) -> Function:
    hook: Any = functools.wraps(original)(make(name, original))
    if not hasattr(type(original), "__get__"):  # as a class attribute, it must not become a method
        hook = staticmethod(hook)
    ORIGINALS[hook] = original
    return hook


def _rebind(new: dict[Any, Any]) -> None:
    """The names that other modules have for these, as after `from mlx.core import jvp`."""
    by_id = {id(old): value for old, value in new.items()}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "mlx_xent":
            names = object.__getattribute__(module, "__dict__")  # which loads no lazy module
            names.update({k: by_id[id(x)] for k, x in list(names.items()) if id(x) in by_id})


def _function(name: str, original: Function) -> Function:
    def hook(*args: Any, **options: Any) -> Any:
        for x in args:
            if not isinstance(x, Subclass):
                continue
            if not isinstance(x, Candidate):
                return array.apply(name, original, *args, **options)
            if x.trace:
                return followed(hook, original(*args, **options), args, options)
        return original(*args, **options)

    return hook
