"""Plain MLX computations that several benchmarks compare the losses with."""

import mlx.core as mx


def unfused_cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return mx.logsumexp(logits, -1) - mx.take_along_axis(logits, targets[:, None], -1)[:, 0]


def copy(x: mx.array) -> mx.array:
    """Load and store every element once, which shows what the memory's bandwidth allows."""
    return mx.negative(x)
