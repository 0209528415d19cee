"""The array, its recipe, and the table of ops that are known."""

from .array import Logits

__all__ = ["Logits"]
