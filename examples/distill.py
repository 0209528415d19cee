"""Distilling one model into another with the same vocabulary, on `kl_div` or `map_logits`.

Repairs a model that has lost its last layer: python examples/distill.py [--top-k 64]
"""

import argparse
from collections.abc import Iterator
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm

from mlx_xent import kl_div, lm, map_logits, token_stats, top_k

TEMPERATURE = 2.0
TINY = 1e-9  # keeps the logarithm finite where no mass is left
LOWEST = -1e30  # a logit that leaves its class no mass
TEXTS = [
    "A river is a stream of fresh water that flows to the sea.",
    "To boil an egg, lower it into hot water and wait for seven minutes.",
    "The Moon goes round the Earth once a month.",
]


def distillation_loss(
    student: nn.Module, teacher: nn.Module, tokens: mx.array, mask: mx.array
) -> mx.array:
    """KL(teacher || student) per token. Neither model's logits are stored."""
    ours, theirs = (lm.logits(model, tokens) / TEMPERATURE for model in (student, teacher))
    return TEMPERATURE**2 * kl_div(ours, theirs, mask=mask, reduction="mean")


def top_k_targets(teacher: nn.Module, tokens: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """The teacher's likeliest classes and their log-probabilities, (B, L, k), for storing."""
    logits = lm.logits(teacher, tokens) / TEMPERATURE
    classes = top_k(logits, k)[1]
    return classes, cast(mx.array, token_stats(logits, classes).logprob)


def top_k_loss(
    student: nn.Module, targets: tuple[mx.array, mx.array], tokens: mx.array, mask: mx.array
) -> mx.array:
    """The KL from stored targets. The rest of the mass is one more class."""
    kl = map_logits(top_k_kl, lm.logits(student, tokens), *targets)  # (B, L)
    return TEMPERATURE**2 * (kl * mask).sum() / mask.sum()


def top_k_kl(logits: mx.array, classes: mx.array, log_p: mx.array) -> mx.array:
    """The KL of each row of a chunk of logits (n, V), from its classes and log_p (n, k)."""
    logits = logits.astype(mx.float32) / TEMPERATURE
    top = mx.take_along_axis(logits, classes, -1)  # (n, k)
    # The student's rest is summed from its own classes. As 1 less the mass of the top ones, it
    # would be mostly rounding error once the student is confident, and so would its gradient.
    others = mx.put_along_axis(logits, classes, mx.array(LOWEST), -1)  # (n, V)
    rest = others.logsumexp(-1, keepdims=True)  # (n, 1)
    log_q = nn.log_softmax(mx.concatenate([top, rest], -1))  # (n, k + 1)

    p = log_p.exp()
    p_rest = abs(1 - p.sum(-1)) + TINY  # (n,)
    q_rest = log_q[:, -1].exp() + TINY  # (n,)
    return (p * (log_p - log_q[:, :-1])).sum(-1) + p_rest * (p_rest / q_rest).log()


def train(
    student: nn.Module, teacher: nn.Module, tokenizer: Any, steps: int, k: int | None = None
) -> Iterator[float]:
    """Trains all of the student, its head included. Yields each step's loss."""
    rows = [tokenizer.encode(text) for text in TEXTS]
    length = max(map(len, rows))
    tokens = mx.array([row + [0] * (length - len(row)) for row in rows])
    mask = mx.arange(length) < mx.array([[len(row)] for row in rows])
    student.train()
    teacher.eval()
    optimizer = optim.Adam(2e-5)
    step, source = nn.value_and_grad(student, distillation_loss), cast(Any, teacher)
    if k:  # the teacher is not needed again: mx.save_safetensors can keep these
        step, source = nn.value_and_grad(student, top_k_loss), top_k_targets(teacher, tokens, k)
        mx.eval(source)

    for _ in range(steps):
        loss, grads = step(student, source, tokens, mask)
        optimizer.update(student, grads)
        mx.eval(student.parameters(), optimizer.state, loss)
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--student", help="by default, the teacher without its last layer")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--top-k", type=int, help="learn from only this many classes a token")
    args = parser.parse_args()
    teacher, tokenizer = mlx_lm.load(args.teacher)[:2]
    student = mlx_lm.load(args.student or args.teacher)[0]
    if args.student is None:
        del student.layers[-1]
    student.set_dtype(mx.float32)  # half precision would round the updates away
    if mx.default_device() == mx.cpu:
        teacher.set_dtype(mx.float32)  # half precision has no BLAS there
    for step, loss in enumerate(train(student, teacher, tokenizer, args.steps, args.top_k)):
        print(f"step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
