"""Fused and logit-free cross-entropy, and whatever else comes from logits, for MLX."""

from . import lm, sharded
from .accounting.report import report
from .divergences import js_div, kl_div
from .hooks.enable import disable, enable
from .logits import Logits
from .losses import backend, cross_entropy, linear_cross_entropy, nll_loss
from .mapping import map_logits
from .statistics import TokenStats, take, token_stats, top_k

__all__ = [
    "Logits",
    "TokenStats",
    "backend",
    "cross_entropy",
    "disable",
    "enable",
    "js_div",
    "kl_div",
    "linear_cross_entropy",
    "lm",
    "map_logits",
    "nll_loss",
    "report",
    "sharded",
    "take",
    "token_stats",
    "top_k",
]
