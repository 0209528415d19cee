"""What a lazy result would run."""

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
