"""Distilling one model into another with the same vocabulary, on `kl_div` or `token_stats`.

Repairs a model that has lost its last layer: python examples/distill.py [--top-k 64]
"""

import argparse
from collections.abc import Iterator
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm

from mlx_xent import kl_div, lm, token_stats, top_k

TEMPERATURE, TINY = 2.0, 1e-9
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
    """The same KL from stored targets. The rest of the mass is one more class."""
    classes, log_p = targets
    log_q = cast(mx.array, token_stats(lm.logits(student, tokens) / TEMPERATURE, classes).logprob)
    p_rest, q_rest = (1 - x.exp().sum(-1) for x in (log_p, log_q))
    # Rounding may leave the rest nothing. Methods and operators keep all this in one pass.
    p_rest, q_rest = abs(p_rest) + TINY, abs(q_rest) + TINY
    kl = (log_p.exp() * (log_p - log_q)).sum(-1) + p_rest * (p_rest / q_rest).log()
    return TEMPERATURE**2 * (kl * mask).sum() / mask.sum()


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
