"""Builds the forward and backward pass of a head on random weights, for `bench` and benchmarks/."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..logits import Logits
from ..losses import cross_entropy

# A step returns a loss and its gradients, not yet evaluated.
Step = Callable[[], Any]

# The head is frozen and dense, and the loss is the mean over all rows, unless a comment says not.
WORKLOADS = (
    "trained",  # The weight has a gradient too.
    "frozen",
    "4-bit",  # The head is quantized.
    "per token",  # Each row's loss is multiplied by a factor of its own.
    "a quarter count",  # Three quarters of the targets are ignored.
)


def head_steps(
    workload: str, shape: tuple[int, ...], compiled: bool = True, dtype: mx.Dtype = mx.bfloat16
) -> tuple[Callable[..., Step], Step]:
    """Return a function that makes a logit-free step, and the same step on stored logits.

    The function takes `max_logit_bytes` and the other options of a `Logits`.

    Args:
        workload: One of `WORKLOADS`.
        shape: The rows, the hidden size and the classes.
    """
    rows, hidden_size, classes = shape
    head = _random_head(workload, hidden_size, classes, dtype)
    parameters = head.trainable_parameters()
    hidden = mx.random.normal((rows, hidden_size)).astype(dtype)
    targets = mx.random.randint(0, classes, (rows,))
    row_factors = mx.random.normal((rows,))
    max_rows = rows // 4 if workload == "a quarter count" else None
    if max_rows:
        targets = mx.where(mx.random.permutation(rows) < max_rows, targets, -100)
    mx.eval(head.parameters(), hidden, targets, row_factors)

    def logit_free_loss(hidden: mx.array, **options: Any) -> mx.array:
        logits = Logits(hidden, head, **options)
        if workload == "per token":
            return (row_factors * cross_entropy(logits, targets)).sum()
        return cross_entropy(logits, targets, reduction="mean", max_rows=max_rows)

    def stored_loss(hidden: mx.array) -> mx.array:
        losses = mx.fast.cross_entropy(head(hidden), mx.maximum(targets, 0))
        factors = row_factors if workload == "per token" else (targets >= 0) / rows
        return (losses * factors).sum()

    def make_step(loss: Callable[[mx.array], mx.array]) -> Step:
        def loss_of_inputs(hidden: mx.array, traced_parameters: Any) -> mx.array:
            head.update(traced_parameters)
            return loss(hidden)

        def loss_and_gradients(hidden: mx.array, traced_parameters: Any) -> Any:
            result = mx.value_and_grad(loss_of_inputs, (0, 1))(hidden, traced_parameters)
            head.update(parameters)  # The steps share the head, so it must not keep a tracer.
            return result

        function = mx.compile(loss_and_gradients) if compiled else loss_and_gradients
        return partial(function, hidden, parameters)

    def make_logit_free_step(max_logit_bytes: int | None = None, **options: Any) -> Step:
        return make_step(partial(logit_free_loss, max_logit_bytes=max_logit_bytes, **options))

    return make_logit_free_step, make_step(stored_loss)


def _random_head(workload: str, hidden_size: int, classes: int, dtype: mx.Dtype) -> Any:
    head = nn.Linear(hidden_size, classes, bias=False)
    head.weight = (mx.random.normal((classes, hidden_size)) * hidden_size**-0.5).astype(dtype)
    if workload == "4-bit":
        return head.to_quantized()
    if workload != "trained":
        head.freeze()
    return head
