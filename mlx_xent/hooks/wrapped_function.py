"""The wrapper around a function that one of MLX's transforms was given.

It is both ends of the way through the transform (see transform_hooks.py). It unpacks any `Logits`,
and sets the `Scope` and the `Counter`. When the function returns, it calls the planner.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..accounting import ledger
from ..compat.arrays import plain_array
from ..compat.functions import defining_module
from ..compat.graph_walk import is_same_node
from ..compat.trees import as_compile_passes, as_grad_passes, leaves_of
from ..logits.array import refresh
from ..logits.packing import Label, holds_logits, pack, unpack
from ..logits.scope import PLAIN_SCOPE, Scope, current_scope
from ..plan.counting import OUTSIDE_TRANSFORMS, Counter, Trace, counting_by, current_counter
from ..plan.planner import plan_results
from ..plan.recording import Reduced, node_of
from . import layer_hooks
from .counted_traces import CountedTraces, State, Variant, current_variant

Function = Callable[..., Any]
Arguments = dict[int | str, Any]  # by position or by keyword

DERIVATIVES = ("grad", "value_and_grad", "vjp")

# By this keyword `call_hook` tells the wrapper that the arguments have been packed.
_PACKED = "_mlx_xent_packed"
_INNER = "inside a transform"  # its value for an `_InnerCall`
# A compiled function is traced for this many recipes of one shape. Any further one is stored.
_MAX_TRACES = 4


class Transform(NamedTuple):
    name: str  # one of TRANSFORM_NAMES, or "shapeless" for such an mx.compile
    differentiated: Container[int | str] = ()  # the positions and keywords of those arguments

    def scope_inside(self, outer: Scope) -> Scope:
        if self.name in DERIVATIVES:
            return outer.enter_derivative()
        return outer if self.name in ("compile", "checkpoint") else PLAIN_SCOPE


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


class WrappedFunction:
    """The function that a transform was given, with both ends of the way to it."""

    def __init__(self, fn: Function, transform: Transform) -> None:
        self.fn = fn
        self.transform = transform
        self.traces = CountedTraces()
        self._traced_recipes: dict[Any, set[int]] = defaultdict(set)  # by their logits' shapes

    def pack_arguments(self, arguments: Arguments, has_logits: bool) -> Arguments:
        """Return the arguments to call the transform with."""
        scope = current_scope.get()
        if self.transform.name in DERIVATIVES:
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
        args, options = split_arguments(arguments)

        def call(variant_name: str) -> Any:
            return compiled(*args, **options, **{_PACKED: variant_name})

        if current_counter.get() is OUTSIDE_TRANSFORMS:
            result, tally = self.traces.call(call, arguments, state)
            tally.book()
            return unpack(result)
        inner_call = _InnerCall(_first_array((arguments, state.inputs)), state)
        outer_call = _inner_call.set(inner_call)
        try:
            result, tally = call(_INNER)
        finally:
            _inner_call.reset(outer_call)
        tally.book()
        return inner_call.results[0] if inner_call.results else unpack(result)

    def run(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Call the function on behalf of the transform."""
        bypass = options.pop(_PACKED, None)
        arguments = join_arguments(args, options)
        if self.transform.name in DERIVATIVES:
            return self._run_in_derivative(arguments, bypass)
        if self.transform.name == "jvp":
            _note_inner_derivative(self.fn)
        if bypass is None:
            is_compiled = self.transform.name in ("compile", "shapeless")
            with ledger.tracing(is_seen=False) if is_compiled else contextlib.nullcontext():
                return call_in_scope(self._scope_without_packing(), self.fn, args, options)
        if self.transform.name == "checkpoint":
            return self._run_in_checkpoint(arguments, next(bypass.scopes))
        if bypass == _INNER:
            return self._run_inside_transform(arguments)
        variant = current_variant.get()
        assert variant is not None
        return variant.trace(self.fn, lambda trace: self._run_in_trace(arguments, trace, variant))

    def _run_in_derivative(self, arguments: Arguments, bypass: _Bypass | None) -> Any:
        finder = layer_hooks.process_finder
        if finder is not None:
            finder.note_activity(is_single_token=False)
        scope = self._scope_without_packing() if bypass is None else next(bypass.scopes)
        is_vjp = self.transform.name == "vjp"
        differentiated = self.transform.differentiated
        primals = [x for key, x in arguments.items() if is_vjp or key in differentiated]
        arguments = arguments if bypass is None else arguments | bypass.arguments

        _note_inner_derivative(self.fn)
        with counting_by(current_counter.get().inside_derivative(primals)):
            result = call_in_scope(scope, self.fn, *split_arguments(arguments))
            # All results of a vjp get a cotangent, and otherwise only the first.
            losses = result[:1] if isinstance(result, tuple) and not is_vjp else result
            if scope.is_in_derivative and not scope.is_plain:
                plan_results(recorded_arrays(result), recorded_arrays(losses))

        # A derivative's first result has to be a scalar. Logits there are for MLX to refuse.
        can_pack = bypass is not None and isinstance(result, tuple) and not holds_logits(losses)
        return _packed_result(result) if can_pack else result

    def _run_in_checkpoint(self, arguments: Arguments, scope: Scope) -> Any:
        """The second call is inside a derivative of MLX's own, of all these arguments."""
        counter = current_counter.get()
        args, options = split_arguments(unpack(arguments))
        with counting_by(counter if scope.will_repeat else Counter(counter.find_trace)):
            return _packed_result(call_in_scope(scope, self.fn, args, options))

    def _run_in_trace(self, arguments: Arguments, trace: Trace, variant: Variant) -> Any:
        """Return the function's result, and the tally of its heads."""
        with ledger.tracing() as entries, counting_by(Counter(lambda: trace, differentiated=())):
            args, options = split_arguments(unpack(arguments))
            result = self.fn(*args, **options)
            plan_results(recorded_arrays(result), losses=[])
        result = _packed_result(result)
        if variant.only_counts:  # The variant drops it, once it has seen which counts it uses.
            return result, ledger.Tally()
        return result, entries.tally(_arrays_in((result, variant.state.outputs)))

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

        counter = dataclasses.replace(outer_counter, find_trace=find_trace)
        with ledger.tracing() as entries, counting_by(counter):
            args, options = split_arguments(unpack(arguments))
            result = self.fn(*args, **options)
            if recorded_arrays(result) and is_inlined():
                call.results.append(as_compile_passes(result))
            else:
                plan_results(recorded_arrays(result), losses=[])
        result = _packed_result(result)
        if entries and not is_inlined():
            return result, entries.tally(_arrays_in((result, call.state.outputs)))
        entries.pass_to_caller()
        return result, ledger.Tally()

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


def recorded_arrays(tree: Any) -> list[Reduced]:
    """Return the arrays of a tree that the planner can replace."""
    arrays = [x for x in leaves_of(tree) if type(x) is Reduced]
    refresh(*arrays)
    return [x for x in arrays if node_of(x) is not None]


def _note_inner_derivative(fn: Function) -> None:
    """It clears the marks of tracing from what `fn` captures. Our own functions capture nothing."""
    counter = current_counter.get()
    if counter is not OUTSIDE_TRANSFORMS and not defining_module(fn).startswith("mlx_xent."):
        counter.has_lost_marks = True


def _arrays_in(tree: Any) -> list[mx.array]:
    return [plain_array(x) for x in leaves_of(tree) if isinstance(x, mx.array)]


def _first_array(tree: Any) -> mx.array | None:
    return next((plain_array(x) for x in leaves_of(tree) if isinstance(x, mx.array)), None)


def _packed_result(result: Any) -> Any:
    return pack(result, is_argument=False)[0] if holds_logits(result) else result


def call_in_scope(scope: Scope, fn: Function, args: Any, options: dict[str, Any]) -> Any:
    outer_scope = current_scope.set(scope)
    try:
        if scope.is_plain and current_counter.get() is not OUTSIDE_TRANSFORMS:
            with counting_by(Counter()):  # A count from in here could not leave its transform.
                return fn(*args, **options)
        return fn(*args, **options)
    finally:
        current_scope.reset(outer_scope)


def join_arguments(args: tuple[Any, ...], options: dict[str, Any]) -> Arguments:
    return dict([*enumerate(args), *options.items()])


def split_arguments(arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(x for key, x in arguments.items() if isinstance(key, int))
    return args, {key: x for key, x in arguments.items() if isinstance(key, str)}
