"""Puts the steps of some recipes in front of a row function, so that the loop runs them.

A row function expects each recipe's base. The loop knows only heads, and has their outputs.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..compat.autodiff import Arrays, NamedArrays, with_vjp
from ..loop.head_call import Projection
from ..loop.kinks import has_kinks
from ..loop.row_function import FusedKernel, GradientRequest, RowFunction, chunk_vjp
from ..steps import Node, Step, all_in_order, leaves
from .recipe import Operand, Recipe, Shape, cast_float, compute, reached_by_gradient

ValueOf = Callable[[Node], mx.array]


@dataclass(frozen=True)
class WithSteps:
    """`fn`, as a function of the heads' outputs.

    Attributes:
        projections: The heads' outputs, in the order in which the loop passes their chunks.
        operands: The recipes' arrays, by the names under which the loop passes them.
        per_row_names: The names of the arrays of `fn` that have a row for each row.
        codebooks: Empty, or (k,) if each row of the loop is k rows of `fn`.
        total: Whether "value" is going to be summed.
    """

    fn: RowFunction
    recipes: Sequence[Recipe]
    projections: list[Projection]
    operands: dict[int, Operand]
    per_row_names: list[Any]
    codebooks: Shape
    total: bool

    def row_function(self) -> RowFunction:
        fn = self.fn
        direct = [self._direct_reader(projection) for projection in self.projections]
        kernel = None
        if fn.kernel is not None and direct[:1] == [0]:
            kernel = FusedKernel(self._run_kernel, fn.kernel.finish)
        steps = all_in_order(recipe.base for recipe in self.recipes)
        reached = {node for recipe in self.recipes for node in reached_by_gradient(recipe.base)}
        return fn._replace(
            forward=self._forward,
            kernel=kernel,
            logit_operands=self.operands.keys() if self.projections else (),
            columns=[name for name, x in self.operands.items() if x.is_columns],
            has_kinks=fn.has_kinks or has_kinks(steps, stopped=set(steps) - reached),
            dlogits_bounds=[fn.dlogits_bound(index) for index in direct],
        )

    def formula(self) -> Hashable:
        """Return `fn.formula` together with the steps, or None if `fn` has none."""
        if self.fn.formula is None:
            return None
        names: dict[Node, Hashable] = {x: ("head", i) for i, x in enumerate(self.projections)}
        names |= {x: ("operand", name, x.dtype) for name, x in self.operands.items()}
        steps: list[Hashable] = []
        for step in all_in_order(recipe.base for recipe in self.recipes):
            if step not in names:
                names[step] = len(steps)
                args = tuple(names[x] if isinstance(x, Node) else repr(x) for x in step.args)
                steps.append((step.fn, args, step.row_shape, repr(step.options)))
        bases = tuple((names[recipe.base], recipe.shape[-1]) for recipe in self.recipes)
        return self.fn.formula, tuple(steps), bases, self.codebooks, self.total

    def of_whole_logits(self, arrays: NamedArrays, rows: ValueOf, widened: ValueOf) -> NamedArrays:
        """Return the outputs (N, ...), given all rows of any node, as they are and in float32."""
        bases = []
        for recipe in self.recipes:
            base = rows(recipe.base)
            is_cast_skipped = base.itemsize <= 2 and recipe.dtype == mx.float32
            bases.append(widened(recipe.base) if is_cast_skipped else base)
        return self._of_bases(bases, arrays)

    def _forward(self, logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        return self._of_bases(self._bases(logits, arrays), arrays)

    def _of_bases(self, bases: Arrays, arrays: NamedArrays) -> NamedArrays:
        outputs = self.fn.forward(*self._arguments(bases, arrays))
        if not self.codebooks:
            return outputs
        outputs = {name: mx.unflatten(y, 0, (-1, *self.codebooks)) for name, y in outputs.items()}
        if self.total:
            outputs["value"] = outputs["value"].sum(1)
        return outputs

    def _run_kernel(
        self, logits: Arrays, arrays: NamedArrays, cotangent: mx.array | None
    ) -> tuple[NamedArrays, Any]:
        assert self.fn.kernel is not None
        arguments = self._arguments(self._bases(logits, arrays), arrays)
        statistics, dlogits = self.fn.kernel.run(*arguments, cotangent)
        has_steps = self.recipes[0].base is not self.projections[0]
        if cotangent is not None and has_steps:  # The gradient goes back through the masks.
            grads = chunk_vjp(self._first_base, logits, arrays, GradientRequest(0), {"z": dlogits})
            dlogits = grads["logits"]
        return statistics, dlogits

    def _first_base(self, logits: Arrays, arrays: NamedArrays) -> NamedArrays:
        bases, _ = self._arguments(self._bases(logits, arrays), arrays)
        return {"z": bases[0]}

    def _bases(self, logits: Arrays, arrays: NamedArrays) -> Arrays:
        leaf_values: dict[Node, mx.array] = dict(zip(self.projections, logits, strict=True))
        leaf_values |= {operand: arrays[name] for name, operand in self.operands.items()}
        return [_compute_base(recipe, leaf_values) for recipe in self.recipes]

    def _arguments(self, bases: Arrays, arrays: NamedArrays) -> tuple[Arrays, NamedArrays]:
        """Return what `fn` takes for a chunk: each recipe's base (n, classes), and its arrays."""
        bases = [
            base.reshape(len(base) * math.prod(self.codebooks), recipe.shape[-1])
            for base, recipe in zip(bases, self.recipes, strict=True)
        ]
        if self.codebooks:
            arrays = arrays | {name: arrays[name].flatten(0, 1) for name in self.per_row_names}
        return bases, arrays

    def _direct_reader(self, projection: Projection) -> int | None:
        """Return the index of the one recipe that uses a head's output, if it at most masks it.

        Only then does what `fn` knows about that recipe's gradient hold for the head's.
        """
        users = [i for i, recipe in enumerate(self.recipes) if projection in leaves(recipe.base)]
        if len(users) != 1 or self.codebooks:
            return None
        return users[0] if _before_masks(self.recipes[users[0]].base) is projection else None


def _before_masks(node: Node) -> Node:
    """Skip the casts and masks at the end of a recipe, which make no gradient larger."""
    while isinstance(node, Step) and (node.name == "where" or node.fn is cast_float):
        logits = [x for x in node.inputs if not isinstance(x, Operand)]
        if len(logits) != 1:
            break
        node = logits[0]
    return node


def _compute_base(recipe: Recipe, leaf_values: dict[Node, mx.array]) -> mx.array:
    """Return a chunk of the base, rounded as its steps round it.

    If a backward pass has widened the heads' outputs to float32, the gradient must not be rounded
    on its way back to them. So it then flows through a replay that does not round.
    """
    if not isinstance(recipe.base, Step):
        return leaf_values[recipe.base]
    rounded = compute(recipe.base, leaf_values)
    is_widened = all(leaf_values[projection].itemsize > 2 for projection in recipe.projections)
    if not (recipe.has_half_precision and is_widened):
        return rounded
    unrounded = compute(recipe.base, leaf_values, rounds=False)
    straight_through = with_vjp(
        lambda unrounded, rounded: rounded.astype(unrounded.dtype),
        lambda inputs, cotangent, _: (cotangent, mx.zeros_like(inputs[1])),
    )
    return straight_through(unrounded, mx.stop_gradient(rounded))
