"""Questions about an array's lazy graph, which Python can see only as Graphviz text."""

import io
import re
from collections import defaultdict

import mlx.core as mx


def ancestors(x: mx.array, **landmarks: mx.array) -> set[str]:
    """The names of the primitives and landmarks that `x` is computed from."""
    return _walk(x, landmarks, stop_at=None)


def is_differentiated(x: mx.array) -> bool:
    """Whether an enclosing `mx.grad` is going to ask for the gradient of `x`.

    MLX does not tell a forward pass, but it starts each differentiated input with a Copy.
    Use this to save work only: results have to be right if it is wrong.
    """
    return mx.issubdtype(x.dtype, mx.floating) and "Copy" in _walk(x, {}, "StopGradient")


def _walk(x: mx.array, landmarks: dict[str, mx.array], stop_at: str | None) -> set[str]:
    text = io.StringIO()
    mx.export_to_dot(text, **landmarks, _start=x)
    names = dict(re.findall(r'(\d+) \[label ="(\w+)', text.getvalue()))
    sources = defaultdict(list)
    for source, sink in re.findall(r'(\w+)"? -> "?(\w+)', text.getvalue()):
        sources[sink].append(source)

    seen, pending = set(), ["_start"]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if stop_at is None or names.get(node) != stop_at:
                pending += sources[node]
    return {names.get(node, node) for node in seen if node in names or node in landmarks}
