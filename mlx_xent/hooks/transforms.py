"""Hooks on MLX's transforms, which strip a `Logits` from their arguments and results.

    the caller -> `call` packs -> MLX's transform -> `Inside` unpacks -> the user's function

and the other way round for the result. `Inside` also sets the scope. What a transform returns is
MLX's own object, so after `disable()` nothing is packed.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.objects import function_in, is_pure
from ..compat.trees import as_compile_passes, as_grad_passes
from ..logits.packing import holds_logits, pack, unpack
from ..logits.scope import PLAIN, Scope, scope
from . import layers
from .candidates import Candidate, followed

Function = Callable[..., Any]

_DERIVATIVES = "grad", "value_and_grad", "vjp"
NAMES = *_DERIVATIVES, "compile", "checkpoint", "vmap", "jvp", "export_function", "exporter"

_PACKED = "_mlx_xent_packed"  # the keyword by which `call` tells `Inside` that it is there
_MAX_TRACES = 4  # of logits of one shape. With yet another recipe, they are stored.
_SHOWN = "__class__", "__code__", "__defaults__", "__globals__", "__func__", "__self__"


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
        cls: Any = type(fn)
        disguise = _disguise(cls, *(getattr(fn, "__dict__", None) or ()))
        given[key] = _insides.setdefault((id(fn), kind), disguise(Inside(fn, kind)))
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
        inside = fn._mlx_xent if issubclass(type(fn), _Disguised) else None
        is_ordinary = not options and _ORDINARY.issuperset(map(type, args))
        if is_ordinary and inside and inside.kind is _SHAPELESS:  # such as an activation
            return original(transformed, *args)
        fn = inside.fn if inside else fn
        if Candidate in map(type, args) and made_by == "stateless" and is_pure(fn):
            # It stays compiled. The function is run only if its result is returned.
            again = functools.partial(_on_copies, fn)
            return followed(again, original(transformed, *args, **options), args, options)
        if layers.of_process is None or (now := scope.get()).is_plain:
            return original(transformed, *args, **options)

        has_logits = not is_ordinary and holds_logits((args, options))
        if has_logits and made_by == "stateless":
            if is_pure(fn):  # so its reads can merge with the caller's
                return _on_copies(fn, *args, **options)
            if not inside:
                return twins.setdefault(transformed, mx.compile(fn))(*args, **options)
        if not inside:  # it is older than the hooks, and may be a vmap or a shapeless trace
            inner = now.in_derivative() if made_by == "derivative" else PLAIN
            return _within(inner, original, (transformed, *args), options)
        if _scope(inside.kind, now).is_plain:
            return original(transformed, *args, **options)
        args, options = _as_call(inside.packed(_by_place(args, options), has_logits))
        return unpack(original(transformed, *args, **options))

    return hook


def plainly_compiled(transformed: Any) -> Function | None:
    """The function of an `mx.compile` without state, if `call` adds nothing to its arguments."""
    fn, made_by = function_in(transformed)
    if issubclass(type(fn), _Disguised):
        fn = fn._mlx_xent.fn if fn._mlx_xent.kind is _SHAPELESS else None
    return fn if made_by == "stateless" else None


@dataclass
class _Aside:
    """What goes around a transform that keeps no trace."""

    scopes: Iterator[Scope]  # for each time that it calls the function
    held: dict[Any, Any]  # arguments, by their place


class Inside:
    """A transform's function, and the two ends of the way to it."""

    def __init__(self, fn: Function, kind: Kind) -> None:
        self.fn, self.kind = fn, kind
        self._traced = defaultdict[Any, set[Any]](set)  # recipes, by the shapes of their logits

    def packed(self, given: dict[Any, Any], has_logits: bool) -> dict[Any, Any]:
        """The arguments for the transform."""
        name, now = self.kind.name, scope.get()
        if name in _DERIVATIVES:  # a gradient of logits is as large as they are
            held = {k: x for k, x in given.items() if has_logits and holds_logits(x)}
            held = {k: as_grad_passes(x) for k, x in held.items() if k not in self.kind.free}
            aside = _Aside(itertools.repeat(now.in_derivative()), held)
            return given | dict.fromkeys(held) | {_PACKED: aside}
        packed, labels = pack(given, is_argument=True) if has_logits else (given, ())
        if name == "checkpoint":  # which calls the function again for its gradient
            scopes = itertools.chain([now._replace(will_repeat=True)], itertools.repeat(now))
            return packed | {_PACKED: _Aside(scopes, {})}
        if labels and now.updated is None:  # a number in a recipe may differ in every step
            traced = self._traced[tuple(label.shape for label in labels)]
            if len(traced) < _MAX_TRACES:
                traced.add(hash(labels))
            packed = packed if hash(labels) in traced else given
        return packed | {_PACKED: 1}

    def run(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name, aside = self.kind.name, options.pop(_PACKED, None)
        if name in _DERIVATIVES and (heads := layers.of_process):
            heads.note_step(is_decoding=False)
        if aside is None:  # the hooks are off, or MLX has called it past `call`
            inner = PLAIN if name == "checkpoint" else _scope(self.kind, scope.get())
            return _within(inner if layers.of_process else scope.get(), self.fn, args, options)
        given = _by_place(args, options)
        given = given | aside.held if name in _DERIVATIVES else unpack(given)
        inner = scope.get() if name == "compile" else next(aside.scopes)
        result = _within(inner, self.fn, *_as_call(given))
        # A derivative's first result is a scalar, or MLX's to refuse.
        is_loss_first = isinstance(result, tuple) and not holds_logits(result[:1])
        if holds_logits(result) and (is_loss_first or name not in _DERIVATIVES):
            return pack(result, is_argument=False)[0]
        return result


class _Disguised:
    """Passes for the function, whose attributes a transform shows as its own."""

    def __init__(self, inside: Inside) -> None:
        functools.update_wrapper(self, inside.fn)
        self._mlx_xent = inside

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._mlx_xent.run(args, options)


@functools.lru_cache(maxsize=256)
def _disguise(cls: type, *own: Any) -> type[_Disguised]:
    """With a property for each attribute, its `own` too, since MLX looks past `__getattr__`."""
    names = [k for k in (*dir(cls), *own) if type(k) is str and not k.startswith(("__", "_mlx_x"))]
    names += *_SHOWN, "__reduce_ex__"
    shown = {k: property(lambda self, k=k: getattr(self._mlx_xent.fn, k)) for k in names}  # type: ignore[misc]
    return type(cls.__name__, (_Disguised,), shown)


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


def _on_copies(fn: Function, /, *args: Any, **options: Any) -> Any:
    """A call of a compiled function's Python. As under `mx.compile`, no edit reaches the caller."""
    args, options = as_compile_passes((args, options))
    return as_compile_passes(fn(*args, **options))


def update(_: str, original: Function) -> Function:
    def hook(self: Any, *args: Any, **options: Any) -> Any:
        if (updated := scope.get().updated) is not None:
            updated.append(self)
        return original(self, *args, **options)

    return hook
