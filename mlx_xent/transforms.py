"""Giving kernels their rules under MLX's function transforms."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import mlx.core as mx

Arrays = list[mx.array]
Function = Callable[..., Arrays]
T = TypeVar("T", bound=tuple[Any, ...])


def arrays_of(fields: Sequence[Any]) -> Arrays:
    return [x for x in fields if isinstance(x, mx.array)]


def with_arrays(fields: T, arrays: Sequence[mx.array]) -> T:
    """A named tuple like `fields`, whose arrays are the first of `arrays`."""
    supply = iter(arrays)
    return type(fields)(*(next(supply) if isinstance(x, mx.array) else x for x in fields))


def fused(
    fast: Function,
    reference: Function,
    args: Arrays,
    vjp: Callable[[Arrays, Arrays, Arrays], Arrays] | None = None,
) -> Arrays:
    """`fast(*args)`, transformed as the equal `reference` is, except under a given `vjp`."""

    def reference_vjp(primals: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        return partial_vjp(reference, primals, range(len(primals)), cotangents)

    def reference_jvp(primals: Arrays, tangents: Sequence[mx.array | None]) -> Arrays:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        function = _partial(reference, primals, moving)
        return mx.jvp(function, [primals[i] for i in moving], arrays_of(tangents))[1]

    def reference_vmap(inputs: Arrays, axes: Sequence[int | None]) -> tuple[Arrays, list[int]]:
        outputs = mx.vmap(reference, tuple(axes))(*inputs)
        return outputs, [0] * len(outputs)

    # Without stop_gradient, MLX 0.32.2 also asks the kernels for their jvp.
    function: Any = mx.custom_function(lambda *xs: fast(*map(mx.stop_gradient, xs)))
    function.vjp(vjp or reference_vjp)
    function.jvp(reference_jvp)
    function.vmap(reference_vmap)
    return function(*args)


def partial_vjp(
    function: Function, primals: Arrays, positions: Iterable[int], cotangents: Arrays
) -> Arrays:
    """The gradients of the floating-point primals at `positions`, and zeros for the others."""
    grads = [mx.zeros_like(x) for x in primals]
    if free := [i for i in positions if mx.issubdtype(primals[i].dtype, mx.floating)]:
        found = mx.vjp(_partial(function, primals, free), [primals[i] for i in free], cotangents)
        grads = _replaced(grads, free, found[1])
    return grads


def unsupported(message: str) -> Callable[..., NoReturn]:
    """A rule that raises, where a missing one would give a zero or a wrong derivative."""

    def rule(*_: Any) -> NoReturn:
        raise ValueError(message)

    return rule


def not_differentiable(outputs: Arrays, inputs: Arrays, message: str) -> Arrays:
    """`outputs`, which raise if they are differentiated with respect to `inputs`."""
    count = len(outputs)
    return fused(lambda *xs: list(xs[:count]), unsupported(message), outputs + inputs)


def map_gradient(x: mx.array, change: Callable[[mx.array], mx.array]) -> mx.array:
    """`x`, whose gradient passes through `change`."""
    function: Any = mx.custom_function(lambda x: x)
    function.vjp(lambda _, grad, __: change(grad))
    return function(x)


def first_order_only(x: mx.array, inputs: Arrays, message: str) -> mx.array:
    """`x`, whose gradient raises if it is differentiated with respect to `inputs`."""
    return map_gradient(x, lambda grad: not_differentiable([grad], inputs, message)[0])


def _partial(function: Function, args: Arrays, free: list[int]) -> Function:
    return lambda *values: function(*_replaced(args, free, values))


def _replaced(arrays: Arrays, positions: list[int], values: Sequence[mx.array]) -> Arrays:
    new = dict(zip(positions, values, strict=True))
    return [new.get(i, x) for i, x in enumerate(arrays)]
