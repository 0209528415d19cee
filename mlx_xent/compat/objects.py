"""What we know of MLX's Python objects. tests/package/test_objects.py fails if that changes.

Python's variables bind late, and assigning to an array changes what its object means.
"""

import contextlib
import copy
import dis
import functools
import gc
import math
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import mlx.core as mx

from .arithmetic import constant
from .autodiff import with_vjp

T = TypeVar("T")

# The operators that change an array under all its names, each with its pure form.
IN_PLACE = {
    name: f"__{name[3:]}"
    for name in dir(mx.array)
    if name.startswith("__i") and hasattr(mx.array, f"__{name[3:]}")
}
# That of what mx.compile and the other transforms return.
TRANSFORMED: Any = type(mx.compile(lambda: None))

_copy, _set = mx.array.__copy__, mx.array.__setitem__
_compile, _vjp, _vmap = mx.compile, mx.vjp, mx.vmap
_of_this_thread = threading.local()
_UNCHANGING = (int, float, str, type(None), mx.Dtype)
_HARMLESS_BUILTINS = {"abs", "float", "int", "isinstance", "len", "max", "min", "range"}


def handle(x: Any) -> Any:
    """For an array, a plain one of our own that later assignments do not reach."""
    return _copy(x) if isinstance(x, mx.array) else x


def overwrite(target: mx.array, x: mx.array) -> None:
    """Make `target` the very array `x`, which has its shape and dtype. That adds no op."""
    _set(target, (), x)


class Subclass(mx.array):
    """An array with more to it in Python. MLX, deepcopy and pickle see the plain array."""

    def __init__(self, x: mx.array) -> None:
        super().__init__(x)  # which is a copy, if it is ever evaluated
        overwrite(self, x)

    def __reduce_ex__(self, _: Any) -> Any:
        return copy.copy, (handle(self),)


def until_evaluated(
    x: mx.array, value: T, on_gradient: Callable[[T], None] = lambda _: None
) -> tuple[mx.array, "weakref.ref[T]"]:
    """`x`, and a reference to `value` that only its graph keeps alive."""

    def rule(_: mx.array, grad: mx.array, __: mx.array) -> mx.array:
        on_gradient(value)
        return grad

    return with_vjp(lambda x: x, rule)(x), weakref.ref(value)


def is_evaluated(x: mx.array) -> bool:
    """Also inside a derivative, where it keeps its graph.

    To a vjp's rule every array is a traced one, which `async_eval` refuses unless it is evaluated.
    """

    def rule(_: mx.array, grad: mx.array, __: mx.array) -> mx.array:
        mx.async_eval(x)
        return grad

    zero = constant((0,), mx.float32)
    try:
        _vjp(with_vjp(lambda y: y, rule), [zero], [zero])
    except ValueError:
        return False
    return True


def is_traced(x: mx.array) -> bool:
    """Whether it is made from a transform's argument. Nothing is evaluated.

    `async_eval` refuses a traced array before it looks at its inputs. Otherwise it fails on the
    first of them, which is a placeholder of vmap's that a vjp has unmarked.
    """
    zero, seen = constant((1,), mx.float32), list[mx.array]()

    def leak(y: mx.array) -> mx.array:
        seen.append(y)
        return y

    _vmap(leak)(zero)
    _vjp(lambda y: y + seen[0], [zero], [zero])
    try:
        mx.async_eval(mx.depends(seen[0], x))
    except (ValueError, RuntimeError) as error:
        return isinstance(error, ValueError)
    return True


def untraced(x: mx.array) -> mx.array:
    """`x`, as if no transform's argument had a part in it."""
    return _vjp(mx.stop_gradient, [x], [x])[0][0]


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled functions run as they do on traced arrays: in Python, and they keep no trace."""
    calls = list[None]()
    probe = _compile(lambda: calls.append(None))
    probe(), probe()
    with contextlib.ExitStack() as stack:
        if len(calls) == 1:  # or else it is off already
            stack.callback(mx.enable_compile)
            mx.disable_compile()
        yield


def can_be_evaluated(x: mx.array) -> bool:
    """Not inside `mx.compile` or `mx.vmap`. If it can, it is."""
    try:
        mx.eval(x)
    except (ValueError, RuntimeError):
        return False
    return True


def random_key() -> object:
    """An object that every draw on this thread replaces.

    Reading it gives the thread a key. If MLX has to free that after the thread has been joined,
    it can abort the process, so a worker thread frees it as it ends.
    """
    is_worker = threading.current_thread() is not threading.main_thread()
    if is_worker and not hasattr(_of_this_thread, "cleanup"):
        _of_this_thread.cleanup = _ThreadCleanup()
    return mx.random.state[0]  # type: ignore[index]


class _ThreadCleanup:
    """Calls `mx.clear_streams`, as MLX asks of a worker, when Python drops a thread's locals."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __del__(self, current_thread: Callable[[], int] = threading.get_ident) -> None:
        # After a fork, or at exit, another thread drops them, and must keep its own streams.
        if current_thread() == self.thread:
            mx.clear_streams()


def function_in(transformed: Any) -> tuple[Any, str]:
    """The function that a transform was given, and as much as shows of the transform.

    That is "stateless" for `mx.compile` without inputs and outputs, "derivative" for `mx.grad`,
    `mx.value_and_grad` or `mx.checkpoint`, and otherwise "other".
    """
    held = gc.get_referents(transformed)  # one or two of MLX's objects, any two options, then it
    if len(held) < 4:
        return held[-1], "derivative"
    return held[-1], "stateless" if held[-2] is held[-3] is None else "other"


def is_pure(fn: Any, *modules: types.ModuleType) -> bool:
    """Whether it knows only its arguments and `mx`, so that a call gives what a trace gave.

    Anything else may have changed since it was traced, or may draw. `modules` are let pass too.
    """
    if type(fn) is not types.FunctionType:
        return False
    code, defaults = fn.__code__, [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    if "random" in code.co_names or any(isinstance(x, types.CodeType) for x in code.co_consts):
        return False
    names = _outer_names(code) - (_HARMLESS_BUILTINS - fn.__globals__.keys())
    known = [*map(fn.__globals__.get, names), *_cells(fn).values()]
    is_closed = {*map(id, known)} <= {*map(id, (mx, math, *modules))}
    return is_closed and all(isinstance(x, _UNCHANGING) for x in defaults)


def can_multiply(fn: Any) -> bool:
    """Whether its code has a matmul, or names a class such as a layer's."""
    has_operator = any("MATRIX" in x.opname or "@" in x.argrepr for x in dis.get_instructions(fn))
    return has_operator or any("matmul" in x or x[0].isupper() for x in fn.__code__.co_names)


@functools.lru_cache(maxsize=1024)
def _outer_names(code: types.CodeType) -> set[str]:
    steps = dis.get_instructions(code)
    return {x.argval for x in steps if "GLOBAL" in x.opname or x.opname == "IMPORT_NAME"}


def is_mlxs(fn: Any) -> bool:
    """Whether it is one of MLX's own functions, and not another tool's wrapper of it."""
    if type(fn).__module__ == "nanobind":
        return True
    # Unlike `__module__`, the globals are not copied by functools.wraps.
    is_python = type(fn) in (types.FunctionType, TRANSFORMED)
    return is_python and getattr(fn, "__globals__", {}).get("__name__", "").startswith("mlx.")


def frozen(fn: Any, memo: dict[int, Any] | None = None) -> Any:
    """`fn` with the variables that it has captured, as they are now."""
    # Not isinstance: what mx.compile returns passes for the function inside it.
    if type(fn) is not types.FunctionType or not fn.__closure__:
        return fn
    memo = {} if memo is None else memo
    if id(fn) not in memo:
        cells = tuple(types.CellType() for _ in fn.__closure__)
        new = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, cells)
        new.__kwdefaults__, memo[id(fn)] = fn.__kwdefaults__, new
        for i, x in _cells(fn).items():
            cells[i].cell_contents = frozen(copy.copy(x) if isinstance(x, mx.array) else x, memo)
    return memo[id(fn)]


def _cells(fn: types.FunctionType) -> dict[int, Any]:
    """The captured variables that have been assigned."""
    cells = enumerate(fn.__closure__ or ())
    return {i: cell.cell_contents for i, cell in cells if cell != types.CellType()}
