"""Fused, logit-free and sharded cross-entropy for MLX."""

from . import lm, sharded
from .linear import linear_cross_entropy
from .losses import backend, cross_entropy, nll_loss

__all__ = ["backend", "cross_entropy", "linear_cross_entropy", "lm", "nll_loss", "sharded"]
