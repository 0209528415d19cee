"""The kernels' Metal source, and its translation for CUDA."""

import re
from importlib import resources


def read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def to_cuda(metal: str) -> str:
    """Rewrite what the prelude's macros cannot: attributes and `threadgroup`."""
    source = re.sub(r"\[\[\w+\]\]", "", metal)
    source = re.sub(r"\bthreadgroup (?=\w+\*)", "", source)
    return re.sub(r"\bthreadgroup (?=\w+ \w+\[)", "__shared__ ", source)
