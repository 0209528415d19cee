"""The hook on MLX's other functions, which take a `Logits` as an array.

It changes no result. It lets the report name the op, and lets the arrays that were read from those
logits use the stored ones (logits/fallback.py). For that, it also records the op on such an array.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

import mlx.core as mx

from ..compat.functions import is_mlx_function
from ..compat.trees import leaves_of
from ..logits import Logits, dispatch, ops, storage
from ..logits.fallback import before_storing
from ..plan.counting import OUTSIDE_TRANSFORMS, current_counter
from ..plan.evaluation import plan_evaluation
from ..plan.recording import Reduced, live_reduced_arrays

Function = Callable[..., Any]

_EVALUATIONS = ("eval", "async_eval")
# Our loop calls `depends` several times a chunk, and drawing a graph stores nothing.
_NOT_HOOKED = (*ops.SHAPE_ONLY_OPS, "depends", "export_to_dot")
_MAY_HOLD_LOGITS = {Logits, list, tuple, dict}


def other_functions(known_names: Collection[str]) -> Iterator[tuple[ModuleType, str]]:
    """Yield the module and the name of each function that takes arrays, and has no other hook."""
    for module in mx, mx.fast, mx.fft, mx.linalg, mx.random, mx.distributed:
        for name, function in vars(module).items():
            if isinstance(function, type) or not is_mlx_function(function):
                continue
            parameters, _ = _signature(function)
            takes_arrays = re.search(r"array|\*\w", parameters) is not None
            has_other_hook = module in (mx, mx.fast) and function.__name__ in known_names
            if takes_arrays and not has_other_hook and name not in _NOT_HOOKED:
                yield module, name


def unknown_op_hook(name: str, original: Function) -> Function:
    full_name = f"{original.__module__}.{name}".replace("mlx.core", "mx")
    is_evaluation = name in _EVALUATIONS
    # Those of the other modules may draw random numbers, or wait for other ranks.
    can_replay = full_name == f"mx.{name}" and _signature(original)[1] == "array"

    def hook(*args: Any, **options: Any) -> Any:
        if options or not _MAY_HOLD_LOGITS.isdisjoint(map(type, args)):
            note_taken(full_name, (args, options))
        if is_evaluation:
            _plan_together(args)
        if can_replay and Reduced in map(type, args) and Logits not in map(type, args):
            return dispatch.apply_recorded_op(name, original, *args, **options)
        return original(*args, **options)

    return hook


def conversion_hook(_: str, original: Function) -> Function:
    """Return the hook for a method that evaluates a `Reduced` array, such as `item`."""

    def hook(self: Reduced, *args: Any, **options: Any) -> Any:
        _plan_together(self)
        return original(self, *args, **options)

    return hook


def note_taken(op_name: str, arguments: Any) -> None:
    """Call this from a hook, before its op takes these arguments."""
    if not storage.live_logits:  # An argument may be a whole model, which is slow to search.
        return
    found = [x for x in leaves_of(arguments) if type(x) is Logits]
    if found and not _is_our_own_call():
        for logits in found:
            before_storing(op_name, logits)


def _signature(function: Function) -> tuple[str, str]:
    """Return the text of its parameters and of its result, which open its docstring."""
    parameters, _, rest = (function.__doc__ or "").partition("->")
    return parameters, rest.partition("\n")[0].strip()


def _plan_together(arguments: Any) -> None:
    if live_reduced_arrays and current_counter.get() is OUTSIDE_TRANSFORMS:
        found = [x for x in leaves_of(arguments) if type(x) is Reduced]
        if found and not _is_our_own_call():
            plan_evaluation(found)


def _is_our_own_call() -> bool:
    """It is called two frames below the hook. Our probes take arrays without storing them."""
    return bool(sys._getframe(3).f_globals.get("__name__", "").startswith("mlx_xent."))
