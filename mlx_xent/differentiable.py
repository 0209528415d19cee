"""A back end's steps on stored logits, as differentiable ops."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import mlx.core as mx

from . import autodiff, backends, spread
from .autodiff import Named, fused, named
from .backends.interface import Backend, Rows, Statistics
from .formula import Objective, as_terms, terms_of

_ACROSS_RANKS = autodiff.unsupported(
    "With a group, the loss supports first derivatives only, and no vmap."
)


def loss(objective: Objective, logits: mx.array) -> mx.array:
    """The reduced loss of whole rows."""
    backend = backends.current()
    if backend.runs_formula(logits, objective.axis):
        return _loss_in_kernels(backend, objective, logits)
    return _loss_in_ops(objective, logits)


def _loss_in_ops(objective: Objective, logits: mx.array) -> mx.array:
    coefficients = objective.coefficients()
    return objective.loss(terms(objective.rows(logits), list(coefficients)), coefficients)


def _loss_in_kernels(backend: Backend, objective: Objective, logits: mx.array) -> mx.array:
    """The same loss in at most four launches. Other derivatives take the general path."""
    inputs = objective.arrays | {"logits": logits}
    objective = replace(objective, arrays={})

    def forward(inputs: Named) -> tuple[Named, list[mx.array]]:
        given = replace(objective, arrays=inputs)
        loss, *saved = backend.loss(given.rows(inputs["logits"], True), given.formula())
        return {"loss": loss}, saved

    def reference(inputs: Named) -> Named:
        return {"loss": _loss_in_ops(replace(objective, arrays=inputs), inputs["logits"])}

    def backward(inputs: Named, saved: list[mx.array], cotangent: Named, wanted: set[str]) -> Named:
        def fast(a: Named) -> tuple[Named, Any]:
            given, known = replace(objective, arrays=a), (a[i] for i in range(len(saved)))
            rows = given.rows(a["logits"], True)
            return {"logits": backend.loss_gradient(rows, given.formula(), a["loss"], *known)}, ()

        def exact(a: Named) -> Named:
            return autodiff.vjp(reference, a, ["logits"], {"loss": a["loss"]})

        grads = fused(fast, exact, inputs | cotangent | dict(enumerate(saved)))
        return grads | autodiff.vjp(reference, inputs, wanted - {"logits"}, cotangent)

    rare = [name for name in inputs if name not in ("logits", "targets")]
    return fused(forward, reference, inputs, backward, rare)["loss"]


def terms(rows: Rows, names: Collection[str], whole: Statistics | None = None) -> Named:
    """The named `Terms`. If `rows` is a shard, `whole` has the statistics of all shards."""
    backend = backends.select(rows)

    def given(a: dict[Any, Any]) -> Rows:
        return rows._replace(**{name: a[name] for name in Rows._fields if name in a})

    def forward(inputs: Named) -> tuple[Named, Named]:
        statistics = whole or backend.statistics(given(inputs))
        return terms_of(statistics, names, inputs["labels"]), named(statistics)

    def reference(inputs: Named) -> Named:
        return terms_of(backends.reference.statistics(given(inputs)), names, inputs["labels"])

    def backward(inputs: Named, saved: Named, cotangents: Named, wanted: set[str]) -> Named:
        others = [name for name in rare if name in wanted and "spread" in cotangents]

        def fast(a: Named) -> tuple[Named, Any]:
            statistics = Statistics(**{name: a["saved", name] for name in saved})
            return {"logits": backend.gradient(given(a), statistics, as_terms(a))}, ()

        # The statistics are taken afresh, so that a second derivative sees them move.
        def exact(a: Named) -> Named:
            statistics = backends.reference.statistics(given(a))
            return {"logits": backends.reference.gradient(given(a), statistics, as_terms(a))}

        def others_fast(a: Named) -> tuple[Named, Any]:
            known = whole and Statistics(**{name: a["saved", name] for name in saved})
            return spread.gradients_in_parts(given(a), known, a["spread"], others), ()

        def others_exact(a: Named) -> Named:
            return spread.gradients(given(a), None, a["spread"], others)

        arrays = inputs | cotangents | {("saved", name): x for name, x in saved.items()}
        grads = fused(fast, _ACROSS_RANKS if whole else exact, arrays)
        if others:  # an op of their own, so that the logits' gradient is dropped if unused
            grads |= fused(others_fast, _ACROSS_RANKS if whole else others_exact, arrays)
        return grads

    inputs = named(rows)
    rare = [name for name in ("probabilities", "class_weights") if name in inputs]
    return fused(forward, _ACROSS_RANKS if whole else reference, inputs, backward, rare)
