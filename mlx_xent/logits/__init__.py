"""The `Logits` array, its recipe, the ops that it knows, and the way from it into the loop."""

from . import dispatch
from .array import Logits

dispatch.add_methods()

__all__ = ["Logits"]
