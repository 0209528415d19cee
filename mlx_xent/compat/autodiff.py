"""Small tools around MLX's autodiff, for arrays that are passed by name in a dict."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import mlx.core as mx
from mlx.utils import tree_map

from .arithmetic import is_float

Arrays = list[mx.array]
NamedArrays = dict[Any, mx.array]


def array_fields(fields: Any) -> NamedArrays:
    """Return the fields of a named tuple that are arrays."""
    return {name: x for name, x in fields._asdict().items() if isinstance(x, mx.array)}


def stop_gradients(arrays: NamedArrays) -> NamedArrays:
    return {name: mx.stop_gradient(x) for name, x in arrays.items()}


def float_names(arrays: NamedArrays) -> list[Any]:
    """Return the names of the arrays that can have a gradient."""
    return [name for name, x in arrays.items() if is_float(x)]


def prefixed(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Key each array by `(prefix, name)`, so that several groups can share one dict."""
    return {(prefix, name): x for name, x in arrays.items()}


def unprefixed(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Take back the group that `prefixed` has put into a dict."""
    return {key[1]: x for key, x in arrays.items() if isinstance(key, tuple) and key[0] == prefix}


def named_vjp(
    function: Callable[[NamedArrays], NamedArrays],
    inputs: NamedArrays,
    wanted: Collection[Any],
    cotangents: NamedArrays,
    *,
    is_inner: bool = False,
) -> NamedArrays:
    """Return the gradients of the wanted inputs, given cotangents for some of the outputs.

    Pass `is_inner` if the user's own derivative may still be tracing. `mx.vjp` clears the mark of
    tracing from every array that it reaches, and stops only at its primals. An `mx.eval` or a
    compiled function would then cut those arrays out of the user's derivative. So with `is_inner`
    all inputs become primals, and `function` must capture no traced array.
    See `test_an_inner_vjp_leaves_the_outer_derivative_whole`.
    """
    free = [name for name in float_names(inputs) if name in wanted]
    if not free:
        return {}
    fixed = [name for name in inputs if name not in free] if is_inner else []

    def of_primals(*primals: mx.array) -> Arrays:
        arguments = inputs | dict(zip(free + fixed, primals, strict=True))
        arguments |= {name: mx.stop_gradient(arguments[name]) for name in fixed}
        outputs = function(arguments)
        # The factor is there because mx.vjp skips an output that is a bare stop_gradient.
        return [1 * outputs[name].astype(c.dtype) for name, c in cotangents.items()]

    primals = [inputs[name] for name in free + fixed]
    _, grads = mx.vjp(of_primals, primals, list(cotangents.values()))
    return dict(zip(free, grads[: len(free)], strict=True))


def with_vjp(function: Callable[..., Any], vjp: Callable[..., Any]) -> Any:
    """Return `function` with a custom `vjp(inputs, cotangents, outputs)`."""
    custom: Any = mx.custom_function(function)
    custom.vjp(vjp)
    return custom


def opaque_identity(x: mx.array) -> mx.array:
    """Return `x` behind an op that MLX's transforms cannot see through.

    `mx.compile` refuses an input that its function also captures, and it can fail while it merges
    more than two equal subgraphs. `mx.vjp` mixes up the cotangents that follow an output which is
    a bare stop_gradient. To all of these, the result is an array like no other.
    """
    return with_vjp(lambda x: x, lambda _, cotangent, __: cotangent)(x)


def refusal(message: str) -> Callable[..., NoReturn]:
    """Return a vjp, jvp or vmap that raises, where none would give a wrong derivative."""

    def refuse(*_: Any) -> NoReturn:
        raise ValueError(message)

    return refuse


def not_differentiable(outputs: Any, inputs: Collection[mx.array], message: str) -> Any:
    """Return a tree of arrays that raises under any transform of itself or of `inputs`."""
    refuse = refusal(message)
    function = with_vjp(lambda tree, _: tree_map(mx.stop_gradient, tree), refuse)
    function.jvp(refuse)
    function.vmap(refuse)
    return function(outputs, list(inputs))
