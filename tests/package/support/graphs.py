"""Lists and counts the ops that a lazy result would run."""

import io
import re

import mlx.core as mx
from mlx.utils import tree_flatten


def primitives(*results):
    """The name of every op behind some trees of arrays."""
    text = io.StringIO()
    mx.export_to_dot(text, *(x for _, x in tree_flatten(list(results)) if x is not None))
    return re.findall(r'label ="(\w+)', text.getvalue())


def matmuls(*results):
    return sum(name in ("Matmul", "AddMM", "QuantizedMatmul") for name in primitives(*results))


def scalars(result):
    """How many constants a graph broadcasts, as it does each Python number."""
    text = io.StringIO()
    mx.export_to_dot(text, result)
    constants = set(re.findall(r'rank=source; "(\w+)"', text.getvalue()))
    broadcasts = set(re.findall(r'(\d+) \[label ="Broadcast"', text.getvalue()))
    edges = re.findall(r'"(\w+)" -> (\d+)', text.getvalue())
    return sum(x in constants and op in broadcasts for x, op in edges)
