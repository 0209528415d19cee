"""A back end's steps on stored logits, as differentiable ops."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from .. import backends
from ..backends.composed import Composed
from ..backends.interface import Backend, Divergence, Pair, Rows, Statistics
from ..compat.autodiff import Named, fused, named, tagged, unsupported, untagged, vjp
from . import spread
from .formula import Objective, as_terms, terms_of

# (back end, inputs) -> the outputs, and what to save
Forward = Callable[[Backend, Named], tuple[Named, Named]]
# (back end, inputs, saved, cotangents, the names that are wanted) -> their gradients
Gradient = Callable[[Backend, Named, Named, Named, list[str]], Named]

SIDES = "student", "teacher"
# For transforms but the first vjp: the reference, but not the object that may be a back end too.
EXACT = Composed()

_ACROSS_RANKS = unsupported("With a group, the loss supports first derivatives only, and no vmap.")


def op(
    backend: Backend,
    inputs: Named,
    forward: Forward,
    gradients: Mapping[tuple[str, ...], Gradient],
    tapped: Collection[str],
    is_shard: bool = False,
) -> Named:
    """`forward` and its vjp run on `backend`, and every other transform on the reference.

    Each group of `gradients` is an op of its own, so that it is dropped if unused.
    """

    def fast(gradient: Gradient, names: list[str], a: Named) -> tuple[Named, Any]:
        return gradient(backend, a, untagged("saved", a), untagged("cotangent", a), names), ()

    # The statistics are taken afresh, so that a second derivative sees them move.
    def exact(gradient: Gradient, names: list[str], a: Named) -> Named:
        saved = forward(EXACT, a)[1]
        return gradient(EXACT, a, saved, untagged("cotangent", a), names)

    def rule(inputs: Named, saved: Named, cotangents: Named, wanted: set[str]) -> Named:
        arrays, grads = inputs | tagged("saved", saved) | tagged("cotangent", cotangents), Named()
        for group, gradient in gradients.items():
            if names := [name for name in group if name in wanted]:
                slow = _ACROSS_RANKS if is_shard else partial(exact, gradient, names)
                grads |= fused(partial(fast, gradient, names), slow, arrays)
        return grads

    reference = _ACROSS_RANKS if is_shard else lambda a: forward(EXACT, a)[0]
    return fused(partial(forward, backend), reference, inputs, rule, tapped)


def loss(objective: Objective, logits: mx.array) -> mx.array:
    """The reduced loss of whole rows, in at most four launches if the kernels have the formula."""
    if not backends.current().runs_formula(logits, objective.axis):
        return _loss_in_ops(objective, logits)
    inputs, objective = objective.arrays | {"logits": logits}, replace(objective, arrays={})

    def in_ops(a: Named) -> Named:
        return {"loss": _loss_in_ops(replace(objective, arrays=a), a["logits"])}

    def forward(backend: Backend, a: Named) -> tuple[Named, Named]:
        if backend is EXACT:
            return in_ops(a), {}
        given = replace(objective, arrays=a)
        loss, *saved = backend.loss(given.rows(a["logits"], True), given.formula())
        return {"loss": loss}, dict(enumerate(saved))

    def gradient(backend: Backend, a: Named, saved: Named, c: Named, names: list[str]) -> Named:
        if backend is EXACT or names != ["logits"]:
            return vjp(in_ops, a, names, c, is_inner=backend is not EXACT)
        given, known = replace(objective, arrays=a), [saved[i] for i in range(len(saved))]
        rows = given.rows(a["logits"], True)
        return {"logits": backend.loss_gradient(rows, given.formula(), c["loss"], *known)}

    rare = tuple(name for name in inputs if name not in ("logits", "targets"))
    gradients = {("logits",): gradient, rare: gradient}
    return op(backends.current(), inputs, forward, gradients, rare)["loss"]


def _loss_in_ops(objective: Objective, logits: mx.array) -> mx.array:
    coefficients = objective.coefficients()
    return objective.loss(terms(objective.rows(logits), list(coefficients)), coefficients)


def terms(rows: Rows, names: Collection[str], whole: Statistics | None = None) -> Named:
    """The named `Terms`. If `rows` is a shard, `whole` has the statistics of all shards."""

    def given(a: dict[Any, Any]) -> Rows:
        return rows._replace(**{name: a[name] for name in Rows._fields if name in a})

    def forward(backend: Backend, a: Named) -> tuple[Named, Named]:
        statistics = whole or backend.statistics(given(a))
        return terms_of(statistics, names, a["labels"]), named(statistics)

    def of_logits(backend: Backend, a: Named, saved: Named, c: Named, _: list[str]) -> Named:
        return {"logits": backend.gradient(given(a), Statistics(**saved), as_terms(c))}

    def of_others(backend: Backend, a: Named, saved: Named, c: Named, wanted: list[str]) -> Named:
        cotangent = c.get("spread", mx.zeros(rows.labels.shape))
        gradients = spread.gradients if backend is EXACT else spread.gradients_in_parts
        return gradients(given(a), whole and Statistics(**saved), cotangent, wanted)

    inputs = named(rows)
    rare = tuple(name for name in ("probabilities", "class_weights") if name in inputs)
    gradients = {("logits",): of_logits, rare: of_others}
    return op(backends.select(rows), inputs, forward, gradients, rare, whole is not None)


def divergence(pair: Callable[[Named], Pair], inputs: Named) -> Named:
    """That of the `SIDES` in `inputs`. Only a side that is differentiated gets a gradient."""

    def forward(backend: Backend, a: Named) -> tuple[Named, Named]:
        found = backend.divergence(pair(a))
        return {"value": found.value}, found._asdict()

    def gradient(backend: Backend, a: Named, saved: Named, c: Named, names: list[str]) -> Named:
        which = "student" in names, "teacher" in names
        grads = backend.divergence_gradient(pair(a), Divergence(**saved), c["value"], which)
        return {name: g for name, g in zip(SIDES, grads, strict=True) if g is not None}

    return op(backends.select(pair(inputs).student), inputs, forward, {SIDES: gradient}, SIDES)
