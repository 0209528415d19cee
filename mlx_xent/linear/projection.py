"""The loss of a head's logits, and its gradients, from passes over chunks."""

import math
from typing import Any

import mlx.core as mx

from .. import arguments
from ..backends.interface import Statistics, Terms
from ..graph import may_need_gradient
from ..objective import Objective
from ..ranks import Shard
from ..transforms import (
    Arrays,
    arrays_of,
    first_order_only,
    fused,
    not_differentiable,
    unsupported,
    with_arrays,
)
from . import modules
from .chunks import Chunks
from .heads import Named

_FIRST_ORDER_ONLY = (
    "linear_cross_entropy supports first derivatives only. "
    "For jvp, vmap or second order, use cross_entropy(head(hidden), ...)."
)


def default_max_logit_bytes(row_bytes: int) -> int:
    """Enough rows for the matmuls to outweigh reading the head once per chunk."""
    on_cuda = mx.default_device() == mx.gpu and not mx.metal.is_available()
    return max(128 << 20, (2048 if on_cuda else 512) * row_bytes)


class Projection:
    """Hidden states, the head that takes them to one shard's logits, and the objective."""

    def __init__(
        self,
        hidden: mx.array,
        head: Any,
        bias: mx.array | None,
        shard: Shard,
        targets: mx.array,
        max_logit_bytes: int | None,
        **options: Any,
    ) -> None:
        if max_logit_bytes is None:
            max_logit_bytes = default_max_logit_bytes(shard.width * hidden.itemsize)
        max_bytes = arguments.integer("max_logit_bytes", max_logit_bytes, 1)
        self.shard, self.shape = shard, hidden.shape[:-1]
        n_rows = math.prod(self.shape)
        x = shard.replicated(hidden).reshape(n_rows, hidden.shape[-1])
        head = modules.take_apart(x, head, bias, max_bytes)
        self.arguments = head.arrays["weight"], targets, hidden
        logits_shape = (*self.shape, shard.width)
        self.objective = Objective(
            logits_shape, head.dtype, len(self.shape), shard.classes, targets, **options
        )

        # The chunks' statistics are constants to autodiff, so mixed derivatives would be 0.
        self.factors = self.objective.arrays()
        moving = [*head.arrays.values(), self.factors.pop("targets")]
        self.objective = self.objective.replace(
            **{k: first_order_only(x, moving, _FIRST_ORDER_ONLY) for k, x in self.factors.items()}
        )

        rows = shard.rows(self.objective, x)
        rows = rows._replace(labels=rows.labels.reshape(n_rows), axis=1)
        self.inputs = dict(head.arrays)
        if rows.probabilities is not None:
            self.inputs["probabilities"] = rows.probabilities.reshape(n_rows, shard.width)
        if rows.class_weights is not None:
            self.inputs["class_weights"] = rows.class_weights

        # Autodiff never enters the chunks: their gradients are handed to it in `_attach`.
        still = {name: mx.stop_gradient(array) for name, array in self.inputs.items()}
        head = head.updated({name: still[name] for name in head.arrays})
        rows = with_arrays(rows, [mx.stop_gradient(a) for a in arrays_of(rows)])
        self.chunks = Chunks(
            head, rows._replace(probabilities=still.get("probabilities")), max_bytes
        )

    def statistics(self) -> Statistics:
        """Those of this shard."""
        return _reshape(self.chunks.statistics(), self.shape)

    def loss(self, whole: Statistics | None = None) -> mx.array:
        """The differentiable loss. `whole` are the merged statistics, if the caller has them."""
        floats = [name for name, x in self.inputs.items() if mx.issubdtype(x.dtype, mx.floating)]
        likely = self.chunks.head.arrays.keys() - self.chunks.head.frozen
        wanted = [
            name
            for name in floats
            if name in likely and may_need_gradient(self.inputs[name], self.arguments)
        ]
        ready = None
        if wanted and whole is None and self.shard.is_whole and self.objective.reduction != "none":
            # The cotangent is a scalar that can be applied afterwards, so take the
            # gradients now, while each chunk's logits are at hand.
            coefficients = self._coefficients(mx.ones((), self.objective.dtype))
            flat, ready = self.chunks.gradients(wanted, coefficients)
            whole = _reshape(flat, self.shape)
        elif whole is None:
            whole = self.shard.merge(self.statistics(), self.objective.labels)

        loss = self.objective.loss(self.objective.terms(whole))
        loss = self._attach(loss, whole, wanted, ready)
        # If another gradient is asked for after all, it gets a pass of its own.
        for name in floats:
            if name not in wanted:
                loss = self._attach(loss, whole, [name])
        return loss

    def _attach(
        self, loss: mx.array, whole: Statistics, names: list[str], ready: Named | None = None
    ) -> mx.array:
        """`loss`, plus a zero whose vjp gives the gradients of the named inputs."""
        if not names:
            return loss

        def vjp(primals: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
            cotangent = mx.stop_gradient(cotangents[0])
            if ready is None:
                coefficients, known = self._coefficients(cotangent), _reshape(whole, (-1,))
                grads = self.chunks.gradients(names, coefficients, known)[1]
            else:
                grads = {name: g * cotangent.astype(g.dtype) for name, g in ready.items()}
            ordered = [grads[name].astype(self.inputs[name].dtype) for name in names]
            moving = [*self.inputs.values(), *self.factors.values(), *cotangents]
            return [primals[0], *not_differentiable(ordered, moving, _FIRST_ORDER_ONLY)]

        args = [mx.zeros_like(loss), *(self.inputs[name] for name in names)]
        return loss + fused(lambda zero, *_: [zero], unsupported(_FIRST_ORDER_ONLY), args, vjp)[0]

    def _coefficients(self, cotangent: mx.array) -> Terms:
        """The loss is linear in its terms, so their cotangents do not depend on the logits."""
        zero = mx.zeros(self.shape, self.objective.dtype)
        spread = zero if self.objective.has_spread else None
        terms = self.objective.terms(Statistics(zero, zero, zero, spread, spread))
        n_terms, given = len(arrays_of(terms)), self.objective.arrays()

        def loss(*arrays: mx.array) -> mx.array:
            fixed = dict(zip(given, map(mx.stop_gradient, arrays[n_terms:]), strict=True))
            return self.objective.replace(**fixed).loss(with_arrays(terms, arrays))

        # Captured instead of passed, these would drop out of an enclosing mx.grad if the
        # caller evaluated the loss inside it.
        grads = mx.vjp(loss, [zero] * n_terms + list(given.values()), [cotangent])[1]
        return with_arrays(terms, [mx.stop_gradient(g).reshape(-1) for g in grads[:n_terms]])


def _reshape(statistics: Statistics, shape: tuple[int, ...]) -> Statistics:
    return with_arrays(statistics, [x.reshape(shape) for x in arrays_of(statistics)])
