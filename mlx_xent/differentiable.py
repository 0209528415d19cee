"""A back end's steps as differentiable ops."""

from collections.abc import Sequence

import mlx.core as mx

from . import backends
from .backends.interface import Rows, Statistics, Terms
from .objective import Objective, spread_term
from .ranks import Shard
from .transforms import Arrays, arrays_of, fused, partial_vjp, unsupported, with_arrays

_ACROSS_RANKS = unsupported("With a group, the loss supports first derivatives only, and no vmap.")


def loss(objective: Objective, shard: Shard, logits: mx.array) -> mx.array:
    backend = backends.current()
    if shard.is_whole and backend.runs_formula(logits, objective.axis):
        return _loss_in_kernels(backend, objective, shard, logits)
    return objective.loss(terms(objective, shard, logits))


def _loss_in_kernels(
    backend: backends.Backend, objective: Objective, shard: Shard, logits: mx.array
) -> mx.array:
    """The same loss in at most four launches. Other derivatives take the general path."""
    names = objective.arrays()
    args = [logits, *names.values()]
    saved: Arrays = []

    def given(arrays: Sequence[mx.array]) -> Objective:
        return objective.replace(**dict(zip(names, arrays[1:], strict=False)))

    def general(*arrays: mx.array) -> Arrays:
        mine = given(arrays)
        return [mine.loss(terms(mine, shard, arrays[0]))]

    def forward(*arrays: mx.array) -> Arrays:
        mine = given(arrays)
        result, *saved[:] = backend.loss(mine.rows(arrays[0], raw_targets=True), mine.formula())
        return [result, *saved]

    def forward_reference(*arrays: mx.array) -> Arrays:
        return general(*arrays) + [mx.zeros_like(x) for x in saved]

    def backward(*arrays: mx.array) -> Arrays:
        mine = given(arrays)
        rows = mine.rows(arrays[0], raw_targets=True)
        return [backend.loss_gradient(rows, mine.formula(), *arrays[len(args) :])]

    def backward_reference(*arrays: mx.array) -> Arrays:
        primals, cotangent = list(arrays[: len(args)]), arrays[len(args)]
        return partial_vjp(general, primals, [0], [cotangent])[:1]

    def vjp(primals: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        grad = fused(backward, backward_reference, [*primals, cotangents[0], *outputs[1:]])
        return grad + partial_vjp(general, primals, range(1, len(args)), cotangents[:1])[1:]

    return fused(forward, forward_reference, args, vjp)[0]


def terms(
    objective: Objective, shard: Shard, logits: mx.array, whole: Statistics | None = None
) -> Terms:
    """`whole` are the statistics merged over all shards, if the caller has them."""
    rows = shard.rows(objective, logits)
    backend = backends.select(rows)
    layout: tuple[Terms, Statistics]  # which fields the op's outputs are

    def forward(statistics: Statistics) -> Arrays:
        nonlocal layout
        layout = objective.terms(statistics), statistics
        return arrays_of(layout[0]) + arrays_of(statistics)

    def fast(*arrays: mx.array) -> Arrays:
        if whole is not None:
            return forward(whole)
        local = backend.statistics(with_arrays(rows, arrays))
        return forward(shard.merge(local, objective.labels))

    def reference(*arrays: mx.array) -> Arrays:
        return forward(backends.reference.statistics(with_arrays(rows, arrays)))

    def vjp(primals: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        given = with_arrays(rows, primals)
        coefficients = with_arrays(layout[0], cotangents)
        statistics = with_arrays(layout[1], outputs[len(arrays_of(coefficients)) :])
        grads = _gradients(backend, given, statistics, coefficients, shard.is_whole)
        named = zip(given._fields, given, strict=True)
        return [
            grads[name] if name in grads else mx.zeros_like(x)
            for name, x in named
            if isinstance(x, mx.array)
        ]

    outputs = fused(fast, reference if shard.is_whole else _ACROSS_RANKS, arrays_of(rows), vjp)
    return with_arrays(layout[0], outputs)  # noqa: F821


def _gradients(
    backend: backends.Backend, rows: Rows, saved: Statistics, coefficients: Terms, is_whole: bool
) -> dict[str, mx.array]:
    n_rows, n_coefficients = len(arrays_of(rows)), len(arrays_of(coefficients))

    def fast(*arrays: mx.array) -> Arrays:
        statistics = with_arrays(saved, arrays[n_rows + n_coefficients :])
        given = with_arrays(coefficients, arrays[n_rows:])
        return [backend.gradient(with_arrays(rows, arrays), statistics, given)]

    # The statistics are taken afresh, so that a second derivative sees them move.
    def reference(*arrays: mx.array) -> Arrays:
        part, given = with_arrays(rows, arrays), with_arrays(coefficients, arrays[n_rows:])
        return [backends.reference.gradient(part, backends.reference.statistics(part), given)]

    args = arrays_of(rows) + arrays_of(coefficients) + arrays_of(saved)
    (grad,) = fused(fast, reference if is_whole else _ACROSS_RANKS, args)
    return {"logits": grad} | spread_gradients(rows, None if is_whole else saved, coefficients)


def spread_gradients(
    rows: Rows, whole: Statistics | None, coefficients: Terms
) -> dict[str, mx.array]:
    """The gradients of the probabilities and class weights. Lazy, so free if unused.

    `whole` holds the statistics of the whole rows if `rows` is a shard.
    """
    names = [name for name in ("probabilities", "class_weights") if getattr(rows, name) is not None]
    if not names or coefficients.spread is None:
        return {}

    def spread(*arrays: mx.array) -> mx.array:
        part = backends.reference.statistics(rows._replace(**dict(zip(names, arrays, strict=True))))  # type: ignore[arg-type]
        return spread_term(part, whole or part)

    grads = mx.vjp(spread, [getattr(rows, name) for name in names], [coefficients.spread])[1]
    return dict(zip(names, grads, strict=True))
