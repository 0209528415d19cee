"""The hooks on MLX's transforms, which would strip a `Logits` from their arguments and results.

`transform_hook` wraps the function that `mx.compile` or another transform is given. `call_hook`
sits on calling the result. So a call goes this way, and its result comes back the other way:

    the caller -> `call_hook` packs -> MLX's transform -> `_WrappedFunction` unpacks -> the function

The wrapper also sets the `Scope`. What a transform returns is still MLX's own object, so after
`disable()` nothing is packed.
"""

import dataclasses
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.arrays import plain_array
from ..compat.functions import MadeBy, defining_module, is_pure, state_of_compiled, unwrap_transform
from ..compat.graph_state import is_traced
from ..compat.graph_walk import is_same_node
from ..compat.trees import as_compile_passes, as_grad_passes, leaves_of
from ..logits.array import refresh
from ..logits.packing import Label, holds_logits, pack, unpack
from ..logits.scope import PLAIN_SCOPE, Scope, current_scope
from ..plan.counting import OUTSIDE_TRANSFORMS, Counter, Trace, counting_by, current_counter
from ..plan.planner import plan_results
from ..plan.recording import Reduced, node_of
from . import layer_hooks
from .candidates import Candidate, record_op
from .counted_traces import CountedTraces, State, current_variant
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
_INNER = "inside a transform"  # its value for an `_InnerCall`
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
        reduced = [] if has_plain_arguments else _recorded_arrays((args, options))
        # MLX runs the Python of a compiled function anyway if one of its arguments is traced.
        may_run_python = any(map(is_traced, reduced)) or ((has_logits or reduced) and is_pure(fn))
        if is_stateless and may_run_python:
            return _call_uncompiled(fn, *args, **options)  # Its ops can be planned with the caller's.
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
        if wrapper.transform.name == "compile":
            call = functools.partial(original, transformed)
            return wrapper.call_compiled(call, packed, State(*state_of_compiled(transformed)))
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


@dataclass
class _InnerCall:
    """A call of a compiled function from inside another transform."""

    first_array: mx.array | None  # of its arguments and its state
    state: State
    results: list[Any] = field(default_factory=list)  # its own, if that should go around MLX


_inner_call: ContextVar[_InnerCall | None] = ContextVar("inner call", default=None)


class _WrappedFunction:
    """The function that a transform was given, with both ends of the way to it."""

    def __init__(self, fn: Function, transform: _Transform) -> None:
        self.fn = fn
        self.transform = transform
        self.traces = CountedTraces()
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
        return packed

    def call_compiled(self, compiled: Function, arguments: Arguments, state: State) -> Any:
        """Return the result of the function that `mx.compile` has made of this one."""
        args, options = _split_arguments(arguments)

        def call(variant_name: str) -> Any:
            return compiled(*args, **options, **{_PACKED: variant_name})

        if current_counter.get() is OUTSIDE_TRANSFORMS:
            return unpack(self.traces.call(call, arguments, state))
        inner_call = _InnerCall(_first_array((arguments, state.inputs)), state)
        outer_call = _inner_call.set(inner_call)
        try:
            result = call(_INNER)
        finally:
            _inner_call.reset(outer_call)
        return inner_call.results[0] if inner_call.results else unpack(result)

    def run(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Call the function on behalf of the transform."""
        bypass = options.pop(_PACKED, None)
        arguments = _join_arguments(args, options)
        if self.transform.name in _DERIVATIVES:
            return self._run_in_derivative(arguments, bypass)
        if bypass is None:
            return _call_in_scope(self._scope_without_packing(), self.fn, args, options)
        if self.transform.name == "checkpoint":
            result = _call_in_scope(next(bypass.scopes), self.fn, *_split_arguments(unpack(arguments)))
            return _packed_result(result)
        if bypass == _INNER:
            return self._run_inside_transform(arguments)
        variant = current_variant.get()
        assert variant is not None
        return variant.trace(lambda trace: self._run_in_trace(arguments, trace))

    def _run_in_derivative(self, arguments: Arguments, bypass: _Bypass | None) -> Any:
        finder = layer_hooks.process_finder
        if finder is not None:
            finder.note_activity(is_single_token=False)
        scope = self._scope_without_packing() if bypass is None else next(bypass.scopes)
        is_vjp = self.transform.name == "vjp"
        primals = [x for key, x in arguments.items() if is_vjp or key in self.transform.differentiated]
        arguments = arguments if bypass is None else arguments | bypass.arguments

        outer_counter = current_counter.get()
        is_our_own = defining_module(self.fn).startswith("mlx_xent.")
        if outer_counter is not OUTSIDE_TRANSFORMS and not is_our_own:
            outer_counter.has_lost_marks = True
        with counting_by(outer_counter.inside_derivative(primals)):
            result = _call_in_scope(scope, self.fn, *_split_arguments(arguments))
            # All results of a vjp get a cotangent, and otherwise only the first.
            losses = result[:1] if isinstance(result, tuple) and not is_vjp else result
            if scope.is_in_derivative and not scope.is_plain:
                plan_results(_recorded_arrays(result), _recorded_arrays(losses))

        # A derivative's first result has to be a scalar. Logits there are for MLX to refuse.
        can_pack = bypass is not None and isinstance(result, tuple) and not holds_logits(losses)
        return _packed_result(result) if can_pack else result

    def _run_in_trace(self, arguments: Arguments, trace: Trace) -> Any:
        args, options = _split_arguments(unpack(arguments))
        with counting_by(Counter(lambda: trace)):
            result = self.fn(*args, **options)
            plan_results(_recorded_arrays(result), losses=[])
        return _packed_result(result)

    def _run_inside_transform(self, arguments: Arguments) -> Any:
        """Run a compiled function that is called inside a derivative or another trace.

        If an argument is traced, MLX only runs the function's Python on the caller's own arrays.
        That is then a part of the caller's plan. Otherwise it makes a trace, which counts nothing.
        """
        call = _inner_call.get()
        assert call is not None
        inside = _first_array((arguments, call.state.inputs))
        outer_counter = current_counter.get()

        @functools.cache
        def is_inlined() -> bool:
            outside = call.first_array
            return outside is not None and inside is not None and is_same_node(inside, outside)

        def find_trace() -> Trace | None:
            return outer_counter.find_trace() if is_inlined() else None

        with counting_by(dataclasses.replace(outer_counter, find_trace=find_trace)):
            args, options = _split_arguments(unpack(arguments))
            result = self.fn(*args, **options)
            if _recorded_arrays(result) and is_inlined():
                call.results.append(as_compile_passes(result))
            else:
                plan_results(_recorded_arrays(result), losses=[])
        return _packed_result(result)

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


def _recorded_arrays(tree: Any) -> list[Reduced]:
    """Return the arrays of a tree that the planner can replace."""
    arrays = [x for x in leaves_of(tree) if type(x) is Reduced]
    refresh(*arrays)
    return [x for x in arrays if node_of(x) is not None]


def _first_array(tree: Any) -> mx.array | None:
    return next((plain_array(x) for x in leaves_of(tree) if isinstance(x, mx.array)), None)


def _packed_result(result: Any) -> Any:
    return pack(result, is_argument=False)[0] if holds_logits(result) else result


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
