"""The hooks on MLX's transforms, which would strip a `Logits` from their arguments and results.

`transform_hook` wraps the function that `mx.compile` or another transform is given. `call_hook`
sits on calling the result. So a call goes this way, and its result comes back the other way:

    the caller -> `call_hook` packs -> MLX's transform -> `WrappedFunction` unpacks -> the function

What a transform returns is still MLX's own object, so after `disable()` nothing is packed.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from ..accounting import ledger
from ..compat.functions import (
    MadeBy,
    has_only_random_state,
    is_pure,
    state_of_compiled,
    unwrap_transform,
)
from ..compat.graph_state import is_traced
from ..compat.trees import as_compile_passes
from ..logits import Logits
from ..logits.packing import holds_logits, unpack
from ..logits.scope import PLAIN_SCOPE, current_scope
from ..plan.counting import Counter, counting_by
from . import layer_hooks
from .candidates import Candidate, record_op
from .counted_traces import State
from .disguise import disguised, wrapper_in
from .wrapped_function import (
    DERIVATIVES,
    Arguments,
    Function,
    Transform,
    WrappedFunction,
    call_in_scope,
    join_arguments,
    recorded_arrays,
    split_arguments,
)

TRANSFORM_NAMES = (
    *DERIVATIVES,
    *("compile", "checkpoint", "vmap", "jvp", "export_function", "exporter"),
)

_NEVER_LOGITS = {mx.array, int, float, bool, str, type(None)}


_SHAPELESS = Transform("shapeless")

# mx.compile keeps its traces by the function that it is given, so each function has one wrapper.
_wrappers = weakref.WeakValueDictionary[tuple[int, Transform], Function]()
# A function that was compiled before `enable()` has no wrapper, so it is compiled again with one.
recompiled: dict[Function, Function] = {}


def transform_hook(name: str, original: Function) -> Function:
    """Return the hook for `mx.compile`, or for another of TRANSFORM_NAMES."""
    function_position = 1 if name.startswith("export") else 0

    def hook(*args: Any, **options: Any) -> Any:
        arguments = join_arguments(args, options)
        key: int | str = function_position if function_position in arguments else "fun"
        fn = arguments.get(key)
        if layer_hooks.process_finder is None or not callable(fn):
            return original(*args, **options)
        if name in ("grad", "value_and_grad"):
            original(*args, **options)  # This raises MLX's own errors, before we parse `argnums`.
        transform = _parse_transform(name, arguments)
        wrapper = disguised(WrappedFunction(fn, transform))
        arguments[key] = _wrappers.setdefault((id(fn), transform), wrapper)
        args, options = split_arguments(arguments)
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
        if made_by is MadeBy.OTHER and Logits in map(type, args):
            is_stateless = has_only_random_state(transformed) and is_pure(fn)

        if is_stateless and Candidate in map(type, args) and is_pure(fn):
            # It stays compiled here. Its Python is replayed only if the model returns its result.
            real = original(transformed, *args, **options)
            return record_op(functools.partial(_call_uncompiled, fn), real, args, options)
        scope = current_scope.get()
        if layer_hooks.process_finder is None or scope.is_plain:
            return original(transformed, *args, **options)

        has_logits = not has_plain_arguments and holds_logits((args, options))
        reduced = [] if has_plain_arguments else recorded_arrays((args, options))
        # MLX runs the Python of a compiled function anyway if one of its arguments is traced.
        may_run_python = any(map(is_traced, reduced)) or ((has_logits or reduced) and is_pure(fn))
        if is_stateless and may_run_python:
            return _call_uncompiled(fn, *args, **options)  # Its ops join the caller's plan.
        if has_logits and is_stateless and wrapper is None:
            return recompiled.setdefault(transformed, mx.compile(fn))(*args, **options)
        if wrapper is None and made_by is MadeBy.GRAD_OR_CHECKPOINT:
            # It is older than the hooks, so we cannot see which arrays it differentiates.
            with counting_by(Counter()):
                inner_scope = scope.enter_derivative()
                return call_in_scope(inner_scope, original, (transformed, *args), options)
        if wrapper is None:  # It may be a vmap or a shapeless trace.
            with ledger.tracing(is_seen=False):
                return call_in_scope(PLAIN_SCOPE, original, (transformed, *args), options)
        if wrapper.transform.scope_inside(scope).is_plain:
            return original(transformed, *args, **options)

        packed = wrapper.pack_arguments(join_arguments(args, options), has_logits)
        if wrapper.transform.name == "compile":
            call = functools.partial(original, transformed)
            return wrapper.call_compiled(call, packed, State(*state_of_compiled(transformed)))
        args, options = split_arguments(packed)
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


def _parse_transform(name: str, arguments: Arguments) -> Transform:
    """Describe a transform by the arguments that it was made with."""
    if name == "compile" and arguments.get("shapeless", arguments.get(3)):
        return _SHAPELESS
    if name not in ("grad", "value_and_grad"):
        return Transform(name)
    argnums = arguments.get("argnums", arguments.get(1))
    argnames: Any = arguments.get("argnames", arguments.get(2, ()))
    keywords = (argnames,) if isinstance(argnames, str) else tuple(argnames)
    if argnums is None:
        argnums = () if keywords else 0
    positions = tuple(argnums) if isinstance(argnums, Iterable) else (argnums,)
    return Transform(name, positions + keywords)


def _call_uncompiled(fn: Function, /, *args: Any, **options: Any) -> Any:
    """Run a compiled function's Python. As under `mx.compile`, no edit reaches the caller."""
    args, options = as_compile_passes((args, options))
    return as_compile_passes(fn(*args, **options))
