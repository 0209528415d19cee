"""While every thread is generating, a model's compiled activations run no Python of ours.

Even an empty hook on them takes 2% of the time to build a token's graph. So `__call__` is then a
property that looks the function up in a dict.
"""

import functools
import sys
from typing import Any

import mlx.nn as nn

from ..compat.objects import can_multiply, is_pure
from ..logits import scope
from . import transforms
from .transforms import Function


def call(name: str, original: Function) -> Function:
    """`transforms.call`, but for functions to which that could make no difference."""
    hook = transforms.call(name, original)

    class Calls(dict[Any, Function]):
        def __missing__(self, transformed: Any) -> Function:
            hooked = functools.partial(hook, transformed)
            if not scope.recipes and _is_imported(transformed):
                fn = transforms.plainly_compiled(transformed)
                is_activation = is_pure(fn, nn) and not can_multiply(fn)
                self[transformed] = original.__get__(transformed) if is_activation else hooked
            return hooked

    class Method(property):
        __call__ = staticmethod(hook)

    scope.until_a_recipe.append(calls := Calls())
    return Method(calls.__getitem__)


def _is_imported(transformed: Any) -> bool:
    """Whether a module keeps it alive anyway."""
    if type(names := getattr(transformed, "__globals__", None)) is not dict:
        return False
    is_kept = names.get("__spec__") is not None and names["__name__"] in sys.modules
    return is_kept and names.get(transformed.__name__) is transformed
