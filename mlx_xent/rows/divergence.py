"""The KL or JS divergence of logits that are in memory, as a differentiable op."""

from collections.abc import Callable

from .. import backends
from ..backends.interface import Backend, Divergence, Pair
from ..compat.autodiff import NamedArrays
from .backend_op import apply_backend_op

_SIDES = "student", "teacher"


def differentiable_divergence(
    make_pair: Callable[[NamedArrays], Pair], inputs: NamedArrays
) -> NamedArrays:
    """Return each row's divergence, under the name "value".

    `inputs` has the logits of the "student" and of the "teacher", and any other array from which
    `make_pair` builds their `Pair`. Only a side that is being differentiated gets a gradient.
    """

    def forward(backend: Backend, inputs: NamedArrays) -> tuple[NamedArrays, NamedArrays]:
        divergence = backend.divergence(make_pair(inputs))
        return {"value": divergence.value}, divergence._asdict()

    def gradient(
        backend: Backend,
        inputs: NamedArrays,
        saved: NamedArrays,
        cotangents: NamedArrays,
        wanted: list[str],
    ) -> NamedArrays:
        wanted_sides = "student" in wanted, "teacher" in wanted
        grads = backend.divergence_gradient(
            make_pair(inputs), Divergence(**saved), cotangents["value"], wanted_sides
        )
        return {side: grad for side, grad in zip(_SIDES, grads, strict=True) if grad is not None}

    backend = backends.select(make_pair(inputs).student)
    return apply_backend_op(backend, inputs, forward, {_SIDES: gradient}, tapped=_SIDES)
