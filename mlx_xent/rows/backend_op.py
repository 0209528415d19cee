"""Joins a back end's forward kernel and its gradient kernels into one differentiable op.

The kernels give a value and its first vjp, and MLX cannot see inside them. For jvp, vmap and second
derivatives, the op therefore computes the same thing in plain ops, which MLX can transform. So a
caller writes its forward and gradient functions once, for any back end, and the op calls them with
the real one or with `TRANSFORM_BACKEND`.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from ..backends.composed import Composed
from ..backends.interface import Backend
from ..compat.autodiff import NamedArrays, prefixed, refusal, unprefixed
from ..compat.custom_op import custom_op

# (back end, inputs) -> (outputs, the arrays to save for the gradient)
ForwardFunction = Callable[[Backend, NamedArrays], tuple[NamedArrays, NamedArrays]]
# (back end, inputs, saved arrays, cotangents, the names of the wanted inputs) -> their gradients
GradientFunction = Callable[
    [Backend, NamedArrays, NamedArrays, NamedArrays, list[str]], NamedArrays
]

# This is a different object from `backends.reference`, which may be the real back end. So
# `backend is TRANSFORM_BACKEND` tells a function that MLX is about to transform its result.
TRANSFORM_BACKEND = Composed()

_reject_transform_of_shard = refusal(
    "With a group, the loss supports first derivatives only, and no vmap."
)


def apply_backend_op(
    backend: Backend,
    inputs: NamedArrays,
    forward: ForwardFunction,
    gradient_functions: Mapping[tuple[str, ...], GradientFunction],
    tapped: Collection[str],
    is_shard: bool = False,
) -> NamedArrays:
    """Return the outputs of `forward(backend, inputs)`, as an op that MLX can transform.

    Args:
        gradient_functions: For each group of inputs, the function that gives their gradients. Each
            group is an op of its own, so MLX drops it if its results are unused.
        tapped: The inputs whose gradients are computed only if they are being differentiated.
        is_shard: Whether the logits are one rank's shard. The plain ops would not see the other
            ranks' classes, so every transform but the first vjp then raises.
    """

    def plain_forward(inputs: NamedArrays) -> NamedArrays:
        outputs, _ = forward(TRANSFORM_BACKEND, inputs)
        return outputs

    # The gradient is a custom op too, so that it can be differentiated again. Its `arrays` are the
    # inputs, the saved arrays and the cotangents in one dict.
    def kernel_gradient(
        gradient: GradientFunction, names: list[str], arrays: NamedArrays
    ) -> tuple[NamedArrays, Any]:
        saved = unprefixed("saved", arrays)
        cotangents = unprefixed("cotangent", arrays)
        return gradient(backend, arrays, saved, cotangents, names), ()

    def plain_gradient(
        gradient: GradientFunction, names: list[str], arrays: NamedArrays
    ) -> NamedArrays:
        # The saved statistics are computed afresh, so that a second derivative sees them move.
        _, saved = forward(TRANSFORM_BACKEND, arrays)
        cotangents = unprefixed("cotangent", arrays)
        return gradient(TRANSFORM_BACKEND, arrays, saved, cotangents, names)

    def vjp_rule(
        inputs: NamedArrays, saved: NamedArrays, cotangents: NamedArrays, wanted: set[str]
    ) -> NamedArrays:
        arrays = inputs | prefixed("saved", saved) | prefixed("cotangent", cotangents)
        grads: NamedArrays = {}
        for group, gradient in gradient_functions.items():
            names = [name for name in group if name in wanted]
            if not names:
                continue
            fast = partial(kernel_gradient, gradient, names)
            plain = partial(plain_gradient, gradient, names)
            grads |= custom_op(fast, _reject_transform_of_shard if is_shard else plain, arrays)
        return grads

    reference = _reject_transform_of_shard if is_shard else plain_forward
    return custom_op(partial(forward, backend), reference, inputs, vjp_rule, tapped)
