"""The kernels' Metal source, and its translation for CUDA."""

import functools
import re
from importlib import resources


@functools.cache
def read(name: str) -> str:
    """A file of this folder with its quoted includes inlined, as MLX takes one string."""
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda match: read(match[1]), text)


def to_cuda(metal: str) -> str:
    """Rewrite what the prelude's macros cannot: attributes and `threadgroup`."""
    source = re.sub(r"\[\[\w+\]\]", "", metal)
    source = re.sub(r"\bthreadgroup (?=\w+\*)", "", source)
    return re.sub(r"\bthreadgroup (?=\w+ \w+\[)", "__shared__ ", source)
