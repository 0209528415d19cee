"""The hooks on MLX's transforms, which would strip a `Logits` from their arguments and results.

`transform_hook` wraps the function that `mx.compile` or another transform is given. `call_hook`
sits on calling the result. So a call goes this way, and its result comes back the other way:

    the caller -> `call_hook` packs -> MLX's transform -> `_WrappedFunction` unpacks -> the function

The wrapper also sets the `Scope`. What a transform returns is still MLX's own object, so after
`disable()` nothing is packed.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.functions import MadeBy, is_pure, unwrap_transform
from ..compat.trees import as_compile_passes, as_grad_passes
from ..logits.packing import Label, holds_logits, pack, unpack
from ..logits.scope import PLAIN_SCOPE, Scope, current_scope
from . import layer_hooks
from .candidates import Candidate, record_op
from .disguise import disguised, wrapper_in

Function = Callable[..., Any]
Arguments = dict[int | str, Any]  # by position or by keyword

_DERIVATIVES = ("grad", "value_and_grad", "vjp")
TRANSFORM_NAMES = (
    *_DERIVATIVES,
    *("compile", "checkpoint", "vmap", "jvp", "export_function", "exporter"),
)

# By this keyword `call_hook` tells the wrapper that the arguments have been packed.
_PACKED = "_mlx_xent_packed"
# A compiled function is traced for this many recipes of one shape. Any further one is stored.
_MAX_TRACES = 4
_NEVER_LOGITS = {mx.array, int, float, bool, str, type(None)}


class _Transform(NamedTuple):
    name: str  # one of TRANSFORM_NAMES, or "shapeless" for such an mx.compile
    differentiated: Container[int | str] = ()  # the positions and keywords of those arguments

    def scope_inside(self, outer: Scope) -> Scope:
        if self.name in _DERIVATIVES:
            return outer.enter_derivative()
        return outer if self.name in ("compile", "checkpoint") else PLAIN_SCOPE


_SHAPELESS = _Transform("shapeless")

# mx.compile keeps its traces by the function that it is given, so each function has one wrapper.
_wrappers = weakref.WeakValueDictionary[tuple[int, _Transform], Function]()
# A function that was compiled before `enable()` has no wrapper, so it is compiled again with one.
recompiled: dict[Function, Function] = {}


def transform_hook(name: str, original: Function) -> Function:
    """Return the hook for `mx.compile`, or for another of TRANSFORM_NAMES."""
    function_position = 1 if name.startswith("export") else 0

    def hook(*args: Any, **options: Any) -> Any:
        arguments = _join_arguments(args, options)
        key: int | str = function_position if function_position in arguments else "fun"
        fn = arguments.get(key)
        if layer_hooks.process_finder is None or not callable(fn):
            return original(*args, **options)
        if name in ("grad", "value_and_grad"):
            original(*args, **options)  # This raises MLX's own errors, before we parse `argnums`.
        transform = _parse_transform(name, arguments)
        wrapper = disguised(_WrappedFunction(fn, transform))
        arguments[key] = _wrappers.setdefault((id(fn), transform), wrapper)
        args, options = _split_arguments(arguments)
        return original(*args, **options)

    return hook


def call_hook(_: str, original: Function) -> Function:
    """Return the hook on calling what any transform has returned, whenever that was made."""

    def hook(transformed: Any, /, *args: Any, **options: Any) -> Any:
        fn, made_by = unwrap_transform(transformed)
        wrapper = wrapper_in(fn)
        has_plain_arguments = not options and _NEVER_LOGITS.issuperset(map(type, args))
        if wrapper is not None:
            if has_plain_arguments and wrapper.transform is _SHAPELESS:  # such as an activation
                return original(transformed, *args)
            fn = wrapper.fn
        is_stateless = made_by is MadeBy.STATELESS_COMPILE

        if is_stateless and Candidate in map(type, args) and is_pure(fn):
            # It stays compiled here. Its Python is replayed only if the model returns its result.
            real = original(transformed, *args, **options)
            return record_op(functools.partial(_call_uncompiled, fn), real, args, options)
        scope = current_scope.get()
        if layer_hooks.process_finder is None or scope.is_plain:
            return original(transformed, *args, **options)

        has_logits = not has_plain_arguments and holds_logits((args, options))
        if has_logits and is_stateless and is_pure(fn):
            return _call_uncompiled(fn, *args, **options)  # Its reads can merge with the caller's.
        if has_logits and is_stateless and wrapper is None:
            return recompiled.setdefault(transformed, mx.compile(fn))(*args, **options)
        if wrapper is None:
            # It is older than the hooks, and may be a vmap or a shapeless trace.
            is_derivative = made_by is MadeBy.GRAD_OR_CHECKPOINT
            inner_scope = scope.enter_derivative() if is_derivative else PLAIN_SCOPE
            return _call_in_scope(inner_scope, original, (transformed, *args), options)
        if wrapper.transform.scope_inside(scope).is_plain:
            return original(transformed, *args, **options)

        packed = wrapper.pack_arguments(_join_arguments(args, options), has_logits)
        args, options = _split_arguments(packed)
        return unpack(original(transformed, *args, **options))

    return hook


def update_hook(_: str, original: Function) -> Function:
    """Return the hook for `nn.Module.update`, which shows what a derivative is taken of."""

    def hook(self: Any, *args: Any, **options: Any) -> Any:
        updated_modules = current_scope.get().updated_modules
        if updated_modules is not None:
            updated_modules.append(self)
        return original(self, *args, **options)

    return hook


@dataclass
class _Bypass:
    """What goes around a derivative or a checkpoint, which pass any Python object through."""

    scopes: Iterator[Scope]  # one for each time that the transform calls the function
    arguments: Arguments  # those that hold a Logits


class _WrappedFunction:
    """The function that a transform was given, with both ends of the way to it."""

    def __init__(self, fn: Function, transform: _Transform) -> None:
        self.fn = fn
        self.transform = transform
        self._traced_recipes: dict[Any, set[int]] = defaultdict(set)  # by their logits' shapes

    def pack_arguments(self, arguments: Arguments, has_logits: bool) -> Arguments:
        """Return the arguments to call the transform with."""
        scope = current_scope.get()
        if self.transform.name in _DERIVATIVES:
            # An argument that is differentiated has to be stored, since its gradient is as large.
            bypassed = {
                key: as_grad_passes(x)
                for key, x in arguments.items()
                if has_logits and key not in self.transform.differentiated and holds_logits(x)
            }
            bypass = _Bypass(itertools.repeat(scope.enter_derivative()), bypassed)
            return arguments | dict.fromkeys(bypassed) | {_PACKED: bypass}

        packed, labels = pack(arguments, is_argument=True) if has_logits else (arguments, ())
        if self.transform.name == "checkpoint":  # It calls the function again for its gradient.
            scopes = itertools.chain([scope._replace(will_repeat=True)], itertools.repeat(scope))
            return packed | {_PACKED: _Bypass(scopes, {})}
        # Inside a derivative mx.compile keeps no trace, so there is nothing to limit.
        if labels and not scope.is_in_derivative and not self._may_trace(labels):
            packed = arguments
        return packed | {_PACKED: 1}

    def run(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Call the function on behalf of the transform."""
        name = self.transform.name
        is_derivative = name in _DERIVATIVES
        finder = layer_hooks.process_finder
        if is_derivative and finder is not None:
            finder.note_activity(is_single_token=False)
        bypass = options.pop(_PACKED, None)
        if bypass is None:
            return _call_in_scope(self._scope_without_packing(), self.fn, args, options)

        arguments = _join_arguments(args, options)
        arguments = arguments | bypass.arguments if is_derivative else unpack(arguments)
        scope = current_scope.get() if name == "compile" else next(bypass.scopes)
        result = _call_in_scope(scope, self.fn, *_split_arguments(arguments))

        # A derivative's first result has to be a scalar. Logits there are for MLX to refuse.
        is_loss_first = isinstance(result, tuple) and not holds_logits(result[:1])
        if holds_logits(result) and (is_loss_first or not is_derivative):
            result, _ = pack(result, is_argument=False)
        return result

    def _may_trace(self, labels: tuple[Label, ...]) -> bool:
        """A Python number in a recipe may differ in every step, and each would be a new trace."""
        traced = self._traced_recipes[tuple(label.shape for label in labels)]
        if len(traced) < _MAX_TRACES:
            traced.add(hash(labels))
        return hash(labels) in traced

    def _scope_without_packing(self) -> Scope:
        """Return the scope for a call that has not come through `call_hook`, as from `mx.vjp`."""
        outer = current_scope.get()
        if layer_hooks.process_finder is None:
            return outer
        if self.transform.name == "checkpoint":
            return PLAIN_SCOPE
        return self.transform.scope_inside(outer)


def _parse_transform(name: str, arguments: Arguments) -> _Transform:
    """Describe a transform by the arguments that it was made with."""
    if name == "compile" and arguments.get("shapeless", arguments.get(3)):
        return _SHAPELESS
    if name not in ("grad", "value_and_grad"):
        return _Transform(name)
    argnums = arguments.get("argnums", arguments.get(1))
    argnames: Any = arguments.get("argnames", arguments.get(2, ()))
    keywords = (argnames,) if isinstance(argnames, str) else tuple(argnames)
    if argnums is None:
        argnums = () if keywords else 0
    positions = tuple(argnums) if isinstance(argnums, Iterable) else (argnums,)
    return _Transform(name, positions + keywords)


def _call_in_scope(scope: Scope, fn: Function, args: Any, options: dict[str, Any]) -> Any:
    outer_scope = current_scope.set(scope)
    try:
        return fn(*args, **options)
    finally:
        current_scope.reset(outer_scope)


def _call_uncompiled(fn: Function, /, *args: Any, **options: Any) -> Any:
    """Run a compiled function's Python. As under `mx.compile`, no edit reaches the caller."""
    args, options = as_compile_passes((args, options))
    return as_compile_passes(fn(*args, **options))


def _join_arguments(args: tuple[Any, ...], options: dict[str, Any]) -> Arguments:
    return dict([*enumerate(args), *options.items()])


def _split_arguments(arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(x for key, x in arguments.items() if isinstance(key, int))
    return args, {key: x for key, x in arguments.items() if isinstance(key, str)}
