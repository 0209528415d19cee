"""Direct preference optimization with LoRA, on `mlx_xent.lm.token_losses`.

Teaches a chat model to prefer short answers: python examples/dpo.py
"""

import argparse
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_xent import lm

BETA = 0.1
IGNORED = -100
# A question, the preferred answer and the other one.
PAIRS = [
    ("What is two plus two?", "Four.", "That is a very good question."),
    ("What colour is grass?", "Green.", "There is much to say about grass."),
]


def encode(tokenizer: Any, chats: list[tuple[str, str]]) -> tuple[mx.array, mx.array]:
    """Padded inputs, and targets in which only the answers count."""
    inputs, targets = [], []
    for question, answer in chats:
        message = {"role": "user", "content": question}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True)
        reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        inputs.append(prompt + reply[:-1])
        targets.append([IGNORED] * (len(prompt) - 1) + reply)
    length = max(map(len, inputs))
    return (
        mx.array([row + [0] * (length - len(row)) for row in inputs]),
        mx.array([row + [IGNORED] * (length - len(row)) for row in targets]),
    )


def preference(model: nn.Module, inputs: mx.array, targets: mx.array) -> mx.array:
    """For each pair, log p(preferred answer) - log p(other answer)."""
    log_p = -lm.token_losses(model, inputs, targets).sum(axis=-1)
    return log_p[0::2] - log_p[1::2]


def train(model: nn.Module, tokenizer: Any, steps: int) -> Iterator[tuple[float, float]]:
    """Yields each step's loss, and the mean margin over the reference model."""
    batch = encode(tokenizer, [(question, a) for question, *answers in PAIRS for a in answers])
    reference = preference(model, *batch)  # before the adapters, so no second model is needed
    mx.eval(reference)
    model.freeze()
    linear_to_lora_layers(model, 4, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    model.train()  # so the forward pass takes the gradient too: two matmuls, not three
    optimizer = optim.Adam(1e-4)

    def dpo_loss() -> tuple[mx.array, mx.array]:
        margins = preference(model, *batch) - reference
        return -nn.log_sigmoid(BETA * margins).mean(), margins.mean()

    for _ in range(steps):
        (loss, margin), grads = nn.value_and_grad(model, dpo_loss)()
        optimizer.update(model, grads)
        mx.eval(model.parameters(), optimizer.state, loss, margin)
        yield loss.item(), margin.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    model, tokenizer = mlx_lm.load(args.model)[:2]
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # half precision has no BLAS there
    mx.random.seed(0)
    for step, (loss, margin) in enumerate(train(model, tokenizer, args.steps)):
        print(f"step {step}: loss {loss:.4f}, margin {margin:.4f}", flush=True)


if __name__ == "__main__":
    main()
