"""For language models: any model's logits without storing them, and mlx-lm's training loss."""

from .model_logits import logits
from .trainer import iterate_batches, loss, token_losses

__all__ = ["iterate_batches", "logits", "loss", "token_losses"]
