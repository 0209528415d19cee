"""Fused and logit-free cross-entropy, and whatever else comes from logits, for MLX."""

from . import lm, sharded
from .logits import Logits
from .losses import backend, cross_entropy, linear_cross_entropy, nll_loss
from .mapping import map_logits

__all__ = [
    "Logits",
    "backend",
    "cross_entropy",
    "linear_cross_entropy",
    "lm",
    "map_logits",
    "nll_loss",
    "sharded",
]
