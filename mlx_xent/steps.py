"""Records ops as a small graph, and replays them on other values.

This is the package's one recorder. A `Logits` uses it for the ops that follow its head, which are
replayed on each chunk (logits/recipe.py). `lm.logits` uses it for the ops that follow any layer,
which are replayed on a `Logits` once that layer turns out to be the head (hooks/candidates.py).
The planner uses it for the ops that follow a read, which are replayed on the outputs of a better
pass (plan/nodes.py).

    >>> x = Node()
    >>> y = Step(mx.tanh, (Step(mx.divide, (x, 30.0)),))
    >>> replay(y, {x: chunk})  # mx.tanh(mx.divide(chunk, 30.0))
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

MAX_STEPS = 100  # A longer chain of steps is dropped, and its real array is used.

_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})
_shared_results: ContextVar[dict[Any, Any] | None] = ContextVar("shared results", default=None)


class Node:
    """A value in the graph. One that is not a `Step` is a *leaf*, whose value a replay is given."""

    depth = 0  # the length of the longest chain of steps that ends here


class Step(Node):
    """The call `fn(*args, **options)`, in which some of `args` are nodes.

    Attributes:
        row_shape: If given, a recipe's logits are reshaped to `(n, *row_shape)` for this call.
        selected_from: If given, a step with more rows, and the function that takes this one's
            values from that one's.
    """

    selected_from: tuple[Node, Callable[[Any], Any]] | None = None

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        row_shape: tuple[int, ...] | None = None,
        options: Mapping[str, Any] = _NO_OPTIONS,
    ) -> None:
        self.fn = fn
        self.args = args
        self.row_shape = row_shape
        self.options = options
        self.inputs = [x for x in args if isinstance(x, Node)]
        self.depth = 1 + max([x.depth for x in self.inputs], default=0)
        self._in_order: list[Node] | None = None

    @property
    def name(self) -> str:
        return self.fn.__name__

    def run(self, args: list[Any]) -> Any:
        """Call it with values in place of its nodes."""
        return self.fn(*args, **self.options)


def in_order(node: Node) -> list[Node]:
    """Return `node` and all that it is made from, each after its own inputs."""
    if not isinstance(node, Step):
        return [node]
    if node._in_order is None:
        # The list leaves out the step itself, which would make a reference cycle.
        earlier = (x for step_input in node.inputs for x in in_order(step_input))
        node._in_order = list(dict.fromkeys(earlier))
    return [*node._in_order, node]


def leaves(node: Node) -> list[Node]:
    return [x for x in in_order(node) if not isinstance(x, Step)]


def reached(node: Node, inputs_of: Callable[[Step], list[Node]]) -> set[Node]:
    """Return the nodes that a walk back from `node` finds, if it follows only these inputs."""
    found = {node}
    for x in reversed(in_order(node)):
        if x in found and isinstance(x, Step):
            found.update(inputs_of(x))
    return found


def replay(
    node: Node, values: dict[Node, Any], run: Callable[[Step, list[Any]], Any] = Step.run
) -> Any:
    """Return the value of `node`, given those of its leaves.

    Each step's value is added to `values`, so that a later replay shares it.
    """
    for step in in_order(node):
        if step not in values:
            assert isinstance(step, Step)
            args = [values[x] if isinstance(x, Node) else x for x in step.args]
            values[step] = run(step, args)
    return values[node]


@contextlib.contextmanager
def sharing_results() -> Iterator[None]:
    """Within this, `run_once` gives one result for all its calls with the very same arguments."""
    outer_results = _shared_results.set({})
    try:
        yield
    finally:
        _shared_results.reset(outer_results)


def run_once(run: Callable[[Step, list[Any]], Any], step: Step, args: list[Any]) -> Any:
    """Return `run(step, args)`. The reads of one pass often have many steps in common."""
    results = _shared_results.get()
    if results is None:
        return run(step, args)
    key = step, *map(id, args)
    if key not in results:
        results[key] = run(step, list(args)), args  # The arguments stay, so no id is used twice.
    return results[key][0]


def all_in_order(
    nodes: Iterable[Node], is_leaf: Callable[[Any], bool] = lambda _: False
) -> list[Any]:
    """Return `nodes` and all that they are made from, going no further back than any leaf.

    Unlike `in_order`, it keeps nothing and does not recurse, so it suits a chain of any length.
    """
    ordered: dict[Node, None] = {}
    waiting = [(node, False) for node in nodes][::-1]
    while waiting:
        node, has_its_inputs = waiting.pop()
        if node in ordered:
            continue
        if has_its_inputs or not isinstance(node, Step) or is_leaf(node):
            ordered[node] = None
        else:
            waiting.append((node, True))
            waiting += [(x, False) for x in reversed(node.inputs)]
    return list(ordered)
