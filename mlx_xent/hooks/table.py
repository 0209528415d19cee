"""The one table of hooks, and keeping each in place for as long as any client needs it."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..compat.arrays import IN_PLACE_OPERATORS, ArraySubclass, plain_array
from ..compat.functions import TRANSFORMED_TYPE, is_mlx_function
from ..compat.references import has_no_other_name
from ..heads import layers
from ..heads.layers import ORIGINALS
from ..logits import Logits, dispatch, ops
from ..logits.recorded_ops import ONLY_RECORDED
from ..plan.recording import Reduced
from . import layer_hooks, transform_hooks, unknown_ops
from .candidates import Candidate, record_op

Function = Callable[..., Any]
# It takes a name and the function that it has now, and returns the hook.
MakeHook = Callable[[str, Function], Function]

# `enable()` is two clients, since it stops searching for heads while a model generates. Each call
# of `lm.logits` is one more.
ENABLE = "enable"
HEAD_SEARCH = "head search"

# These are the known ops that are functions. ops.py has a rule for each.
_FUNCTIONS = [(mx, name) for name in ops.RULES if name in vars(mx)]
_FUNCTIONS += [(mx.fast, "cross_entropy"), (nn.losses, "cross_entropy"), (nn, "log_softmax")]
_CONCATENATIONS = ("concatenate", "concat")
_RECORDED_FUNCTIONS = [x for x in ONLY_RECORDED if x in vars(mx) and x not in _CONCATENATIONS]
_HOOKED_NAMES = {*ops.RULES, *ONLY_RECORDED, *_CONCATENATIONS, *transform_hooks.TRANSFORM_NAMES}
_OTHER_FUNCTIONS = list(unknown_ops.other_functions({*_HOOKED_NAMES, "matmul"}))

_lock = threading.RLock()
_clients: set[object] = set()
_replaced: dict[tuple[Any, str], Function] = {}  # what each hooked name was before


class _Entry(NamedTuple):
    owner: Any  # a module or a class
    name: str
    make_hook: MakeHook
    is_needed: bool


def set_hooks(client: object, is_needed: bool) -> None:
    """Add or remove a client, and bring every name into line.

    A name that somebody else has replaced in the meantime is left to them.
    """
    with _lock:
        was_enabled = ENABLE in _clients
        if is_needed:
            _clients.add(client)
        else:
            _clients.discard(client)
        if client is ENABLE and not is_needed:
            _rebind_imported_names(ORIGINALS)
        elif not _clients and not _replaced:
            return
        for entry in _table():
            _update(entry)
        if client is ENABLE or was_enabled:  # These are many, and `lm.logits` comes in every step.
            for entry in _table_of_other_functions():
                _update(entry)
        if ENABLE in _clients and not was_enabled:
            hooks = {old: hook for hook, old in ORIGINALS.items() if is_mlx_function(old)}
            _rebind_imported_names(hooks)


def _table() -> Iterator[_Entry]:
    has_client = bool(_clients)
    is_searching = bool(_clients - {ENABLE})
    is_enabled = ENABLE in _clients
    for cls, name in layers.known_methods():
        yield _Entry(cls, name, layer_hooks.layer_hook, is_searching)
    yield _Entry(mx.array, "__matmul__", layer_hooks.matmul_hook, is_searching)
    yield _Entry(mx, "matmul", layer_hooks.matmul_hook, has_client)
    for owner, name in _FUNCTIONS:
        yield _Entry(owner, name, _function_hook, has_client)
    for name in _CONCATENATIONS:
        yield _Entry(mx, name, _concatenation_hook, is_searching)
    for name in _RECORDED_FUNCTIONS:
        yield _Entry(mx, name, _recorded_function_hook, is_searching and is_enabled)
    for name in dispatch.CONVERSIONS:
        yield _Entry(Reduced, name, unknown_ops.conversion_hook, is_enabled)
    for name in "__iadd__", "__isub__", "__imul__":
        yield _Entry(mx.array, name, _accumulation_hook, is_searching and is_enabled)
    yield _Entry(TRANSFORMED_TYPE, "__call__", transform_hooks.call_hook, has_client)
    for name in transform_hooks.TRANSFORM_NAMES:
        yield _Entry(mx, name, transform_hooks.transform_hook, is_enabled)
    yield _Entry(nn.Module, "update", transform_hooks.update_hook, is_enabled)
    for cls in nn.Embedding, nn.QuantizedEmbedding:
        yield _Entry(cls, "__call__", layer_hooks.embedding_hook, is_enabled)


def _table_of_other_functions() -> Iterator[_Entry]:
    is_needed = ENABLE in _clients and len(_clients) > 1
    for owner, name in _OTHER_FUNCTIONS:
        yield _Entry(owner, name, unknown_ops.unknown_op_hook, is_needed)


def _update(entry: _Entry) -> None:
    owner, name, make_hook, is_needed = entry
    current = vars(owner)[name]
    is_hooked = current in ORIGINALS
    if not is_needed:
        if is_hooked:
            setattr(owner, name, ORIGINALS[current])
        _replaced.pop((owner, name), None)
    elif not is_hooked and _can_hook(entry, current):
        _replaced[owner, name] = current
        setattr(owner, name, _hook(make_hook, name, current))


def _can_hook(entry: _Entry, current: Function) -> bool:
    """A rule gives MLX's result in the op's place, so it would skip the work of a wrapper."""
    of_functions = (_function_hook, _recorded_function_hook, _concatenation_hook)
    if entry.make_hook in (*of_functions, _accumulation_hook, layer_hooks.matmul_hook):
        return is_mlx_function(current)
    if entry.make_hook is layer_hooks.layer_hook:
        return layers.kind_of_method(current) is not None
    # Any other hook can go around a wrapper, unless that has come since and wraps our own hook.
    return _replaced.get((entry.owner, entry.name), current) is current


@functools.cache
def _hook(make_hook: MakeHook, name: str, original: Function) -> Function:
    hook: Any = functools.wraps(original)(make_hook(name, original))
    if not hasattr(type(original), "__get__"):
        hook = staticmethod(hook)  # As a class attribute, the original would not become a method.
    ORIGINALS[hook] = original
    return hook


def _rebind_imported_names(replacements: dict[Any, Any]) -> None:
    """Replace these functions in all other modules too, as after `from mlx.core import jvp`."""
    by_id = {id(old): new for old, new in replacements.items()}
    for module_name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or module_name.partition(".")[0] == "mlx_xent":
            continue
        names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
        names.update({name: by_id[id(x)] for name, x in list(names.items()) if id(x) in by_id})


def _function_hook(name: str, original: Function) -> Function:
    """Return the hook for a known op. With plain arrays it only calls the original."""

    def hook(*args: Any, **options: Any) -> Any:
        for x in args:
            if not isinstance(x, ArraySubclass):
                continue
            if not isinstance(x, Candidate):
                return dispatch.apply_op(name, original, *args, **options)
            if x.node is not None:
                return record_op(hook, original(*args, **options), args, options)
        return original(*args, **options)

    return hook


def _recorded_function_hook(name: str, original: Function) -> Function:
    """Return the hook for an op that only a `Reduced` array knows, alone or in a list."""

    def hook(*args: Any, **options: Any) -> Any:
        arrays = args[0] if args and type(args[0]) in (list, tuple) else args[:1]
        if Logits in map(type, arrays):
            unknown_ops.note_taken(f"mx.{name}", arrays)
        if Reduced in map(type, arrays):
            return dispatch.apply_recorded_op(name, original, *args, **options)
        return original(*args, **options)

    return hook


def _concatenation_hook(_: str, original: Function) -> Function:
    """Return the hook for `mx.concatenate`, whose arrays come in a list."""
    of_logits = _function_hook("concatenated", ops.concatenated)
    of_others = _recorded_function_hook("concatenate", original)

    def hook(*args: Any, **options: Any) -> Any:
        arrays = args[0] if args and type(args[0]) in (list, tuple) else ()
        if not any(isinstance(x, Logits | Candidate) for x in arrays):
            return of_others(*args, **options)
        all_options = options | dict(zip(["axis"], args[1:], strict=False))
        if len(args) - 1 + len(options) != len(all_options) or all_options.keys() - {"axis"}:
            return original(*args, **options)
        return of_logits(*arrays, **all_options)

    return hook


def _accumulation_hook(name: str, original: Function) -> Function:
    """Return the hook for `total += loss`, which makes a plain `total` a `Reduced` array.

    A loop over slices or sequences can then be planned as one sum.
    """
    pure_name = IN_PLACE_OPERATORS[name]

    def hook(self: mx.array, other: Any) -> Any:
        if type(other) is not Reduced:
            return original(self, other)
        n_references = sys.getrefcount(self)
        before = plain_array(self)
        original(self, other)
        can_replace = has_no_other_name(self, n_references, sys._getframe(1))
        if type(self) is not mx.array or not can_replace:
            return self
        total = dispatch.apply_op(pure_name, getattr(mx.array, pure_name), before, other)
        return total if (total.shape, total.dtype) == (self.shape, self.dtype) else self

    return hook
