"""Distilling one model into another with the same vocabulary, on `mlx_xent.kl_div`.

Repairs a model that has lost its last layer: python examples/distill.py
"""

import argparse
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm

from mlx_xent import kl_div, lm

TEMPERATURE = 2.0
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


def train(student: nn.Module, teacher: nn.Module, tokenizer: Any, steps: int) -> Iterator[float]:
    """Trains all of the student, its head included. Yields each step's loss."""
    rows = [tokenizer.encode(text) for text in TEXTS]
    length = max(map(len, rows))
    tokens = mx.array([row + [0] * (length - len(row)) for row in rows])
    mask = mx.arange(length) < mx.array([[len(row)] for row in rows])
    student.train()
    teacher.eval()
    optimizer = optim.Adam(2e-5)

    for _ in range(steps):
        loss, grads = nn.value_and_grad(student, distillation_loss)(student, teacher, tokens, mask)
        optimizer.update(student, grads)
        mx.eval(student.parameters(), optimizer.state, loss)
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--student", help="by default, the teacher without its last layer")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    teacher, tokenizer = mlx_lm.load(args.teacher)[:2]
    student = mlx_lm.load(args.student or args.teacher)[0]
    if args.student is None:
        del student.layers[-1]
    student.set_dtype(mx.float32)  # half precision would round the updates away
    if mx.default_device() == mx.cpu:
        teacher.set_dtype(mx.float32)  # half precision has no BLAS there
    for step, loss in enumerate(train(student, teacher, tokenizer, args.steps)):
        print(f"step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
