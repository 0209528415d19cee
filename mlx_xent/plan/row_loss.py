"""The part of a loss that a pass computes from each row, so that it can take the gradient there."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..compat.autodiff import NamedArrays
from ..steps import Node, Step, all_in_order
from .groups import Group
from .needs import Needs
from .nodes import Kind, Source, Value


@dataclass(frozen=True)
class RowLoss:
    """A group's terms, or the sum of each times its coefficient, as steps on chunks (n, k).

    A pass's graph keeps this object. So it has steps of its own, and no node of the record, which
    would hold that graph in turn.

    Attributes:
        steps: All of them, each after its inputs.
        outputs: For some leaves, the number of a read in the group and the name of its output.
        constants: For the others, the name of their array.
        has_coefficients: Whether there are arrays named `("coefficient", number of the term)`.
    """

    terms: list[Node]
    steps: list[Step]
    outputs: dict[Node, tuple[int, Any]]
    constants: dict[Node, Any]
    has_coefficients: bool

    @property
    def only_output(self) -> tuple[int, Any] | None:
        """The output of a read that is its one term, if it is that simple."""
        return self.outputs.get(self.terms[0]) if len(self.terms) == 1 else None

    def formula(self) -> Hashable:
        """Return what is equal for two such losses only if they compute the same."""
        numbers = {x: i for i, x in enumerate([*self.outputs, *self.constants, *self.steps])}

        def describe(x: Any) -> Hashable:
            if isinstance(x, Node):
                return numbers[x]
            return x if callable(x) else repr(x)

        steps = [(x.fn, repr(x.options), *map(describe, x.args)) for x in self.steps]
        return tuple(self.outputs.values()), tuple(steps), tuple(map(describe, self.terms))

    def __call__(self, outputs: NamedArrays, arrays: NamedArrays) -> mx.array:
        """Return each row's value (n,), given the reads' outputs by their number and name."""
        values = {leaf: as_matrix(outputs[key]) for leaf, key in self.outputs.items()}
        values |= {leaf: arrays[name] for leaf, name in self.constants.items()}
        for step in self.steps:
            values[step] = step.run([values[x] if isinstance(x, Node) else x for x in step.args])
        terms = [values[term] for term in self.terms]  # each (n, k)
        if not self.has_coefficients:
            return terms[0].squeeze(1)
        first, *others = ((arrays["coefficient", i] * x).sum(1) for i, x in enumerate(terms))
        return sum(others, first)


def find_row_loss(
    group: Group,
    terms: Sequence[Value],
    is_varying: Callable[[Value], bool],
    needs: Needs,
    value_of: Callable[[Value], mx.array],
    has_coefficients: bool,
) -> tuple[RowLoss, NamedArrays]:
    """Return the loss of these terms, and the arrays (N, k) of its constants.

    The constants get no gradient here. The planner replays the same ops outside the pass for that.
    """
    copies: dict[Value, Node] = {}
    steps: list[Step] = []
    outputs: dict[Node, tuple[int, Any]] = {}
    constants: dict[Node, Any] = {}
    arrays: NamedArrays = {}

    def copy_argument(x: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(x, Value):
            return x
        if x in copies:
            return copies[x]
        leaf = Node()
        name = constants[leaf] = ("constant", len(constants))
        array = mx.broadcast_to(mx.stop_gradient(value_of(x)), shape)
        arrays[name] = array.reshape(group.n_rows, -1)
        return leaf

    for x in filter(is_varying, all_in_order(terms, lambda x: not is_varying(x))):
        if isinstance(x, Source):
            copies[x] = Node()
            outputs[copies[x]] = group.reads.index(x.read), x.name
        elif x.kind is Kind.RESHAPE:
            copies[x] = copies[x.args[0]]
        else:
            step = needs.guarded(x)
            args = tuple(copy_argument(arg, x.shape) for arg in step.args)
            steps.append(Step(step.fn, args, None, step.options))
            copies[x] = steps[-1]
    return RowLoss([copies[x] for x in terms], steps, outputs, constants, has_coefficients), arrays


def as_matrix(y: mx.array) -> mx.array:
    """Reshape from (n, ...) to (n, k)."""
    return y[:, None] if y.ndim == 1 else y.flatten(1)
