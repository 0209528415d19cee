"""Hooks on MLX's transforms, which strip a `Logits` from their arguments and results.

    the caller -> `call` packs -> MLX's transform -> `inside` unpacks -> the user's function

and the other way round for the result. `inside` also sets the scope. What a transform returns is
MLX's own object, so after `disable()` nothing is packed.
"""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.objects import function_in, is_pure
from ..logits.packing import holds_logits, pack, replaced, unpack
from ..logits.scope import PLAIN, Scope, scope
from . import layers
from .candidates import Candidate, followed

Function = Callable[..., Any]

_DERIVATIVES = "grad", "value_and_grad", "vjp"
NAMES = *_DERIVATIVES, "compile", "checkpoint", "vmap", "jvp", "export_function", "exporter"

_PACKED = "_mlx_xent_packed"  # the keyword by which `call` tells `inside` that it is there


class Kind(NamedTuple):
    name: str  # that of the transform, or "shapeless"
    free: Container[int | str] = ()  # the arguments that it differentiates


_SHAPELESS = Kind("shapeless")
_ORDINARY = {mx.array, int, float, bool, str, type(None)}
# mx.compile keeps its traces by the function that it is given.
_insides = weakref.WeakValueDictionary[tuple[int, Kind], Function]()
twins: dict[Function, Function] = {}  # of what was compiled before the hooks were in place


def transform(name: str, original: Function) -> Function:
    at = 1 if name.startswith("export") else 0

    def hook(*args: Any, **options: Any) -> Any:
        given = _by_place(args, options)
        key = at if at in given else "fun"
        if layers.of_process is None or not callable(given.get(key)):
            return original(*args, **options)
        if name in ("grad", "value_and_grad"):
            original(*args, **options)  # for its errors
        fn, kind = given[key], _kind(name, given)
        given[key] = _insides.setdefault((id(fn), kind), _inside(fn, kind))
        args, options = _as_call(given)
        return original(*args, **options)

    return hook


def _kind(name: str, given: dict[Any, Any]) -> Kind:
    if name == "compile" and given.get("shapeless", given.get(3)):
        return _SHAPELESS
    if name not in ("grad", "value_and_grad"):
        return Kind(name)
    numbers, names = given.get("argnums", given.get(1)), given.get("argnames", given.get(2, ()))
    names = (names,) if isinstance(names, str) else tuple(names)
    numbers = (() if names else 0) if numbers is None else numbers
    return Kind(name, (*(numbers if isinstance(numbers, Iterable) else [numbers]), *names))


def call(_: str, original: Function) -> Function:
    """The hook on calling what any transform has returned, whenever it was made."""

    def hook(transformed: Any, /, *args: Any, **options: Any) -> Any:
        fn, made_by = function_in(transformed)
        is_ours = type(fn) is FunctionType and fn.__code__ is _INSIDE
        fn, kind = fn.parts if is_ours else (fn, None)
        is_ordinary = not options and _ORDINARY.issuperset(map(type, args))
        if is_ordinary and kind is _SHAPELESS:  # such as an activation
            return original(transformed, *args)
        if Candidate in map(type, args) and made_by == "stateless" and is_pure(fn):
            # It stays compiled. The function is run only if its result is returned.
            return followed(fn, original(transformed, *args, **options), args, options)
        if layers.of_process is None or (now := scope.get()).is_plain:
            return original(transformed, *args, **options)

        has_logits = not is_ordinary and holds_logits((args, options))
        if has_logits and made_by == "stateless":
            if is_pure(fn):  # so its reads can merge with the caller's
                args, options = replaced((args, options), _copied)
                return fn(*args, **options)
            if kind is None:
                return twins.setdefault(transformed, mx.compile(fn))(*args, **options)
        if kind is None:  # it is older than the hooks, and may be a vmap or a shapeless trace
            inner = now.in_derivative() if made_by == "derivative" else PLAIN
            return _within(inner, original, (transformed, *args), options)
        if _scope(kind, now).is_plain:
            return original(transformed, *args, **options)

        if has_logits:  # but a gradient of logits is as large as they are
            given = _by_place(args, options)
            given |= pack({k: x for k, x in given.items() if k not in kind.free}, is_argument=True)
            args, options = _as_call(given)
        # mx.checkpoint calls the function again for its gradient, in this scope.
        scopes = itertools.chain([now._replace(will_repeat=True)], itertools.repeat(now))
        options[_PACKED] = scopes if kind.name == "checkpoint" else 1
        return unpack(original(transformed, *args, **options))

    return hook


def _inside(fn: Function, kind: Kind) -> Function:
    @functools.wraps(fn)
    def inside(*args: Any, **options: Any) -> Any:
        packed = options.pop(_PACKED, None)
        if packed is None and layers.of_process is None:
            return fn(*args, **options)
        if kind.name in _DERIVATIVES and (heads := layers.of_process):
            heads.note_step(is_decoding=False)
        inner = _scope(kind, scope.get())
        if kind.name == "checkpoint":
            inner = PLAIN if packed is None else next(packed)
        if packed is None:
            return _within(inner, fn, args, options)
        result = _within(inner, fn, *unpack((args, options)))
        # A derivative's first result is a scalar, or MLX's to refuse.
        is_loss_first = isinstance(result, tuple) and not holds_logits(result[:1])
        if holds_logits(result) and (is_loss_first or kind.name not in _DERIVATIVES):
            return pack(result, is_argument=False)
        return result

    vars(inside)["parts"] = fn, kind
    return inside


_INSIDE = _inside(print, Kind("")).__code__


def _scope(kind: Kind, outer: Scope) -> Scope:
    if kind.name in _DERIVATIVES:
        return outer.in_derivative()
    return outer if kind.name in ("compile", "checkpoint") else PLAIN


def _within(inner: Scope, fn: Function, args: Any, options: dict[str, Any]) -> Any:
    outer = scope.set(inner)
    try:
        return fn(*args, **options)
    finally:
        scope.reset(outer)


def _by_place(args: tuple[Any, ...], options: dict[str, Any]) -> dict[Any, Any]:
    return dict([*enumerate(args), *options.items()])


def _as_call(given: dict[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    options = {name: x for name, x in given.items() if isinstance(name, str)}
    return tuple(x for i, x in given.items() if i not in options), options


def _copied(x: Any) -> Any:
    """A transform's function gets arrays of its own, whose edits do not reach the caller's."""
    return copy.copy(x) if isinstance(x, mx.array) else x


def update(_: str, original: Function) -> Function:
    def hook(self: Any, *args: Any, **options: Any) -> Any:
        if (updated := scope.get().updated) is not None:
            updated.append(self)
        return original(self, *args, **options)

    return hook
