"""Looks inside function objects: those that MLX's transforms return, and Python's own."""

import copy
import dis
import enum
import functools
import gc
import math
from types import CellType, CodeType, FunctionType
from typing import Any

import mlx.core as mx

# `mx.compile`, `mx.grad` and the other transforms all return an object of this type.
TRANSFORMED_TYPE: Any = type(mx.compile(lambda: None))

_IMMUTABLE = (int, float, str, type(None), mx.Dtype)
_PURE_BUILTINS = {"abs", "float", "int", "isinstance", "len", "max", "min", "range"}
_PURE_BUILTINS |= {"TypeError", "ValueError"}
_PURE_MODULES = {id(mx), id(math)}


class MadeBy(enum.Enum):
    """As much as a transformed function shows of its transform."""

    STATELESS_COMPILE = "mx.compile without inputs and outputs"
    GRAD_OR_CHECKPOINT = "mx.grad, mx.value_and_grad or mx.checkpoint"
    OTHER = "mx.vmap, or mx.compile with state"


def unwrap_transform(transformed: Any) -> tuple[Any, MadeBy]:
    """Return the function that a transform was given, and which transform that was.

    The hooks have to know both, also of a function that was transformed before `enable()`. The
    object has no attribute for either, but it shows the garbage collector what it holds: one or
    two objects of MLX's own, then two options if it is `compile` or `vmap`, and then the function.
    See `test_a_transformed_function_shows_its_function_and_transform`.
    """
    referents = gc.get_referents(transformed)
    function = referents[-1]
    if len(referents) < 4:
        return function, MadeBy.GRAD_OR_CHECKPOINT
    has_no_options = referents[-2] is None and referents[-3] is None
    return function, MadeBy.STATELESS_COMPILE if has_no_options else MadeBy.OTHER


def state_of_compiled(compiled: Any) -> tuple[Any, Any]:
    """Return the `inputs` and `outputs` that `mx.compile` was given, as `unwrap_transform` can."""
    inputs, outputs, _ = gc.get_referents(compiled)[-3:]
    return inputs, outputs


def has_only_random_state(compiled: Any) -> bool:
    """Whether it was compiled with the random state and nothing else, as sampling filters are."""
    return all(x is mx.random.state for x in state_of_compiled(compiled))


def is_mlx_function(function: Any) -> bool:
    """Whether it is one of MLX's own functions, and not another tool's wrapper of one.

    `functools.wraps` copies a function's name and module, so those do not tell. It does not copy
    the globals, and MLX's C++ functions have a type of nanobind's.
    See `test_a_wrapper_does_not_pass_for_mlxs_function`.
    """
    if type(function).__module__ == "nanobind":
        return True
    is_python = type(function) in (FunctionType, TRANSFORMED_TYPE)
    return is_python and defining_module(function).startswith("mlx.")


def defining_module(function: Any) -> str:
    """Return the name of the module whose code a function runs, or "" if it has none."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def is_pure(function: Any) -> bool:
    """Whether its code uses only its arguments, `mx` and `math`, and draws no random numbers.

    A compiled function of that kind gives the same result when its Python runs again. Any other
    may use a value that has changed since MLX traced it. This is conservative, and looks at the
    names in the bytecode. See `test_only_a_function_without_state_is_pure`.
    """
    if type(function) is not FunctionType:
        return False
    code = function.__code__
    has_inner_function = any(isinstance(x, CodeType) for x in code.co_consts)
    if "random" in code.co_names or has_inner_function:
        return False

    builtins = _PURE_BUILTINS - function.__globals__.keys()
    global_values = [function.__globals__.get(name) for name in _global_names(code) - builtins]
    outer_values = [*global_values, *_captured_values(function).values()]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    uses_only_pure_modules = all(id(x) in _PURE_MODULES for x in outer_values)
    return uses_only_pure_modules and all(isinstance(x, _IMMUTABLE) for x in defaults)


def with_frozen_closure(function: Any, copies: dict[int, Any] | None = None) -> Any:
    """Return a copy of `function` whose captured variables keep the values that they have now.

    Python binds those late, so a call from the backward pass would otherwise see a loop's last
    value. Captured functions are frozen in turn, and `copies` ends any recursion among them.
    """
    # `isinstance` would let a compiled function pass for the function inside it.
    if type(function) is not FunctionType or not function.__closure__:
        return function
    copies = {} if copies is None else copies
    if id(function) in copies:
        return copies[id(function)]

    cells = tuple(CellType() for _ in function.__closure__)
    frozen = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    frozen.__kwdefaults__ = function.__kwdefaults__
    copies[id(function)] = frozen
    for i, value in _captured_values(function).items():
        if isinstance(value, mx.array):
            value = copy.copy(value)
        cells[i].cell_contents = with_frozen_closure(value, copies)
    return frozen


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> set[str]:
    """Return the names of the globals that the code uses, and of the modules that it imports."""
    instructions = dis.get_instructions(code)
    return {x.argval for x in instructions if "GLOBAL" in x.opname or x.opname == "IMPORT_NAME"}


def _captured_values(function: FunctionType) -> dict[int, Any]:
    """Return the captured variables that have been assigned, by the number of their cell."""
    empty = CellType()
    cells = enumerate(function.__closure__ or ())
    return {i: cell.cell_contents for i, cell in cells if cell != empty}
