"""Finds out whether an array is evaluated or traced, for which MLX has no public function.

An array is *traced* if it is made from an argument of a transform that is still running. MLX
keeps the graph of such an array when it is evaluated, since the derivative will need it.
"""

import contextlib
from collections.abc import Iterator

import mlx.core as mx

from .arithmetic import constant
from .autodiff import NamedArrays, with_vjp

# `enable()` replaces these names in MLX, as other tools may, and the probes have to get past that.
_compile = mx.compile
_eval = mx.eval
_vjp = mx.vjp
_vmap = mx.vmap


def is_evaluated(x: mx.array) -> bool:
    """Whether `x` has its values. Nothing is computed.

    We need to know because NumPy may have written to an evaluated array, which makes its recipe
    wrong. Inside a derivative its graph stays, so `keep_until_evaluated` cannot tell. While MLX
    runs a custom vjp it treats every array as traced, and `async_eval` raises a ValueError for a
    traced array unless there is nothing left to compute. So we call it from such a vjp.
    See `test_is_evaluated_does_not_evaluate`.
    """

    def vjp(_: mx.array, cotangent: mx.array, __: mx.array) -> mx.array:
        mx.async_eval(x)
        return cotangent

    zero = constant((0,), mx.float32)
    try:
        _vjp(with_vjp(lambda y: y, vjp), [zero], [zero])
    except ValueError:
        return False
    return True


def is_traced(x: mx.array) -> bool:
    """Whether `x` is traced. Nothing is computed.

    We need to know whether a user's row function has captured a traced array. `async_eval` tells
    by raising a ValueError, but it would go on to evaluate any other array. So we hand it an op
    whose first input cannot be evaluated. It checks for tracing first, and otherwise raises a
    RuntimeError at that input. See `test_is_traced_follows_a_transforms_arguments`.
    """
    try:
        mx.async_eval(mx.depends(_untraced_placeholder(), x))
    except ValueError:
        return True
    except RuntimeError:
        return False
    return True


def _untraced_placeholder() -> mx.array:
    """Return an array that has neither values nor a graph: one that `vmap` traces with."""
    one = constant((1,), mx.float32)
    leaked = []

    def leak(placeholder: mx.array) -> mx.array:
        leaked.append(placeholder)
        return placeholder

    _vmap(leak)(one)
    (placeholder,) = leaked
    _vjp(lambda y: y + placeholder, [one], [one])  # This clears its mark, as `untraced` explains.
    return placeholder


def untraced(arrays: NamedArrays) -> NamedArrays:
    """Return the same values, as if no transform's argument had a part in them.

    MLX has no function for it, but `mx.vjp` clears the mark of tracing from every array that its
    function reaches. See `test_is_traced_follows_a_transforms_arguments`.
    """
    if not arrays:
        return {}
    primals = list(arrays.values())
    outputs, _ = _vjp(lambda *xs: [mx.stop_gradient(x) for x in xs], primals, primals)
    return dict(zip(arrays, outputs, strict=True))


def try_to_evaluate(x: mx.array) -> bool:
    """Evaluate `x` and return True, unless it is a placeholder of `mx.compile` or `mx.vmap`.

    MLX does not say which transforms are running, but under those two `mx.eval` raises.
    See `test_only_a_placeholder_cannot_be_evaluated`.
    """
    try:
        _eval(x)
    except (ValueError, RuntimeError):
        return False
    return True


@contextlib.contextmanager
def compilation_disabled() -> Iterator[None]:
    """Run compiled functions in Python, as MLX does for traced arguments, and keep no trace.

    Afterwards compilation has to be as the user set it, and MLX has no getter for that. But the
    Python of a compiled function that is called twice runs only once if it is on.
    See `test_compilation_is_disabled_for_a_while_and_then_as_it_was`.
    """
    calls: list[None] = []
    probe = _compile(lambda: calls.append(None))
    probe()
    probe()
    was_enabled = len(calls) == 1
    try:
        mx.disable_compile()
        yield
    finally:
        if was_enabled:
            mx.enable_compile()
