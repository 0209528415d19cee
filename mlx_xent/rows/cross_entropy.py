"""Cross-entropy of logits that are in memory, and its terms, as differentiable ops."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .. import backends
from ..backends.interface import Backend, Rows, Statistics
from ..compat.autodiff import NamedArrays, array_fields, named_vjp
from .backend_op import TRANSFORM_BACKEND, apply_backend_op
from .objective import Objective
from .soft_target_gradients import chunked_spread_vjp, spread_vjp
from .terms import terms_from_dict, terms_from_statistics


def differentiable_loss(objective: Objective, logits: mx.array) -> mx.array:
    """Return the reduced loss of whole rows.

    If the back end's kernels can apply the formula themselves, the loss and its gradient take at
    most four launches. Otherwise the formula runs as MLX ops on the rows' terms.
    """
    backend = backends.current()
    if not backend.runs_formula(logits):
        return _loss_from_terms(objective, logits)

    inputs = objective.arrays | {"logits": logits}
    # The functions below must capture no array: they get them all from `inputs`.
    without_arrays = replace(objective, arrays={})

    def forward_in_ops(inputs: NamedArrays) -> NamedArrays:
        objective = replace(without_arrays, arrays=inputs)
        return {"loss": _loss_from_terms(objective, inputs["logits"])}

    def forward(backend: Backend, inputs: NamedArrays) -> tuple[NamedArrays, NamedArrays]:
        if backend is TRANSFORM_BACKEND:
            return forward_in_ops(inputs), {}
        objective = replace(without_arrays, arrays=inputs)
        rows = objective.rows(inputs["logits"], raw_targets=True)
        loss, *saved = backend.loss(rows, objective.formula())
        return {"loss": loss}, dict(enumerate(saved))

    def gradient(
        backend: Backend,
        inputs: NamedArrays,
        saved: NamedArrays,
        cotangents: NamedArrays,
        wanted: list[str],
    ) -> NamedArrays:
        is_transformed = backend is TRANSFORM_BACKEND
        has_kernel = not is_transformed and wanted == ["logits"]
        if not has_kernel:
            return named_vjp(
                forward_in_ops, inputs, wanted, cotangents, is_inner=not is_transformed
            )
        objective = replace(without_arrays, arrays=inputs)
        rows = objective.rows(inputs["logits"], raw_targets=True)
        saved_in_order = [saved[i] for i in range(len(saved))]
        formula = objective.formula()
        return {"logits": backend.loss_gradient(rows, formula, cotangents["loss"], *saved_in_order)}

    # Weights, class weights and probability targets are rarely differentiated.
    rare_inputs = tuple(name for name in inputs if name not in ("logits", "targets"))
    gradient_functions = {("logits",): gradient, rare_inputs: gradient}
    outputs = apply_backend_op(backend, inputs, forward, gradient_functions, tapped=rare_inputs)
    return outputs["loss"]


def _loss_from_terms(objective: Objective, logits: mx.array) -> mx.array:
    """Return the reduced loss, with kernels for the terms and MLX's ops for the formula."""
    coefficients = objective.coefficients()
    terms = differentiable_terms(objective.rows(logits), list(coefficients))
    return objective.loss(terms, coefficients)


def differentiable_terms(
    rows: Rows, names: Collection[str], whole_statistics: Statistics | None = None
) -> NamedArrays:
    """Return the named `Terms` of each row, and its "argmax" if the rows ask for one.

    If `rows` is one rank's shard, `whole_statistics` are those of all the shards together.
    """
    is_shard = whole_statistics is not None

    def rows_from(inputs: dict[Any, Any]) -> Rows:
        """Return `rows` with the arrays that the op was called on, which a transform replaces."""
        return rows._replace(**{name: inputs[name] for name in Rows._fields if name in inputs})

    def forward(backend: Backend, inputs: NamedArrays) -> tuple[NamedArrays, NamedArrays]:
        statistics = whole_statistics
        if statistics is None:
            statistics = backend.statistics(rows_from(inputs))
        return terms_from_statistics(statistics, names, inputs["labels"]), array_fields(statistics)

    def logits_gradient(
        backend: Backend,
        inputs: NamedArrays,
        saved: NamedArrays,
        cotangents: NamedArrays,
        wanted: list[str],
    ) -> NamedArrays:
        coefficients = terms_from_dict(cotangents)
        return {"logits": backend.gradient(rows_from(inputs), Statistics(**saved), coefficients)}

    def soft_target_gradients(
        backend: Backend,
        inputs: NamedArrays,
        saved: NamedArrays,
        cotangents: NamedArrays,
        wanted: list[str],
    ) -> NamedArrays:
        # Of all the terms, only the spread depends on these inputs.
        cotangent = cotangents.get("spread", mx.zeros(rows.labels.shape))
        statistics = Statistics(**saved) if is_shard else None
        if backend is TRANSFORM_BACKEND:
            return spread_vjp(rows_from(inputs), statistics, cotangent, wanted)
        return chunked_spread_vjp(rows_from(inputs), statistics, cotangent, wanted)

    inputs = array_fields(rows)
    rare_inputs = tuple(name for name in ("probabilities", "class_weights") if name in inputs)
    gradient_functions = {("logits",): logits_gradient, rare_inputs: soft_target_gradients}
    backend = backends.select(rows)
    return apply_backend_op(
        backend, inputs, forward, gradient_functions, tapped=rare_inputs, is_shard=is_shard
    )
