"""What can be learned about a lazy array without evaluating it.

MLX has no API for these questions, so the answers come from how it behaves.
tests/package/test_graph.py pins that behaviour.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterable

import mlx.core as mx

SOURCE = "<source>"  # an array that holds data, or that mx.compile will fill in
LANDMARK = "<landmark>"


def ancestors(x: mx.array, landmark: mx.array | None = None, stop_at: str = "") -> set[str]:
    """The names of the primitives behind `x`, back to the landmark or to a named one."""
    text = io.StringIO()
    # Contiguous gives `x` a name of its own if it is the landmark itself.
    mx.export_to_dot(
        text, start=mx.contiguous(x), **({} if landmark is None else {"mark": landmark})
    )
    names = dict(re.findall(r'(\d+) \[label ="(\w+)', text.getvalue())) | {"mark": LANDMARK}
    inputs = defaultdict(list)
    for source, sink in re.findall(r'(\w+)"? -> "?(\w+)', text.getvalue()):
        inputs[sink].append(source)

    seen, pending = set(), inputs[inputs["start"][0]]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if names.get(node) not in (stop_at, LANDMARK):
                pending += inputs[node]
    return {names.get(node, SOURCE) for node in seen if node in names or not inputs[node]}


def is_traced(x: mx.array) -> bool:
    """Whether `x` depends on an argument of an enclosing transform. False if that is unknown."""

    # A compiled function runs once, but every time if it is given a traced array.
    def runs(argument: mx.array) -> int:
        calls: list[mx.array] = []
        function = mx.compile(lambda y: calls.append(y))
        function(argument), function(argument)
        return len(calls)

    return runs(x) > runs(mx.array(0))


def may_need_gradient(x: mx.array, related: Iterable[mx.array]) -> bool:
    """Whether an enclosing `mx.grad` may ask for the gradient of `x`.

    This is a guess that saves work: results have to be right if it is wrong. `related` are
    other arguments of the caller, which may reveal that it is being compiled.
    """
    if not is_traced(x):
        return False
    # mx.grad wraps its arguments in a Copy, though on MLX 0.32.5 not those that hold data.
    behind = ancestors(x, stop_at="StopGradient")
    return "Copy" in behind or (SOURCE in behind and not any(map(_is_placeholder, related)))


def _is_placeholder(x: mx.array) -> bool:
    if ancestors(x) != {SOURCE}:
        return False
    try:
        mx.async_eval(x)  # a source has nothing to compute, so this only looks for its data
    except ValueError:
        return True
    return False
