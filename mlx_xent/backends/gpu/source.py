"""Loads the kernels' Metal source, and translates it for CUDA."""

import functools
import re
from importlib import resources


@functools.cache
def load(name: str) -> str:
    """Return a file of this folder with its quoted includes inlined, as MLX takes one string."""
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda match: load(match[1]), text)


def to_cuda(metal: str) -> str:
    """Rewrite what the macros of cuda_prelude.h cannot: attributes and `threadgroup`."""
    source = re.sub(r"\[\[\w+\]\]", "", metal)
    # In CUDA a pointer has no address space, and only an array's declaration does.
    source = re.sub(r"\bthreadgroup (?=\w+\*)", "", source)
    return re.sub(r"\bthreadgroup (?=\w+ \w+\[)", "__shared__ ", source)
