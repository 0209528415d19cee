"""Group relative policy optimization with LoRA, on `mlx_xent.token_stats`.

Teaches a chat model to answer in digits: python examples/grpo.py
"""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_xent import lm, token_stats

QUESTIONS = ["What is 12 times 12?", "How many days has a year?"]
GROUP, LENGTH, UPDATES = 8, 12, 2  # completions a step, their tokens, and updates on them
TEMPERATURE, CLIP, BETA = 0.8, 0.2, 0.04
IGNORED = -100


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def sample(model: nn.Module, prompt: list[int], end: int) -> tuple[mx.array, mx.array]:
    """Inputs (GROUP, prompt + LENGTH - 1), and completions (GROUP, LENGTH) up to their `end`."""
    tokens, cache = mx.array([prompt] * GROUP), make_prompt_cache(model)
    model(tokens[:, :-1], cache=cache)  # nothing uses these logits, so they are never computed
    for _ in range(LENGTH):
        logits = model(tokens[:, -1:], cache=cache).astype(mx.float32)
        tokens = mx.concatenate([tokens, mx.random.categorical(logits / TEMPERATURE)], axis=1)
        mx.eval(tokens)
    completions = tokens[:, -LENGTH:].astype(mx.int32)
    has_ended = mx.cumsum(mx.equal(completions, end), axis=1, inclusive=False) > 0
    return tokens[:, :-1], mx.where(has_ended, IGNORED, completions)


def statistics(model: nn.Module, inputs: mx.array, completions: mx.array) -> Any:
    """The model reads the prompt too, but only the completion's rows meet its head."""
    return token_stats(lm.logits(model, inputs)[:, -LENGTH:] / TEMPERATURE, completions)


def grpo_loss(
    model: nn.Module,
    batch: tuple[mx.array, mx.array],
    advantages: mx.array,  # (GROUP, 1)
    old: mx.array,  # (GROUP, LENGTH) log-probabilities under the model that sampled
    reference: mx.array,  # and under the reference model
) -> tuple[mx.array, mx.array, mx.array]:
    """The loss, the KL divergence from the reference, and the entropy, each per token."""
    stats, counts = statistics(model, *batch), mx.not_equal(batch[1], IGNORED)
    ratio = mx.exp(stats.logprob - old)
    gain = mx.minimum(ratio * advantages, mx.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
    kl = mx.expm1(reference - stats.logprob) - (reference - stats.logprob)
    gain, kl, entropy = ((x * counts).sum() / counts.sum() for x in (gain, kl, stats.entropy))
    return BETA * kl - gain, kl, entropy


def train(model: nn.Module, tokenizer: Any, steps: int) -> Iterator[dict[str, Any]]:
    """Yields each step's mean reward, and the figures of its last update."""
    reference_model = copy.deepcopy(model).eval()  # shares the weights' memory
    model.freeze()
    linear_to_lora_layers(model, 4, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    optimizer = optim.Adam(1e-4)

    for step in range(steps):
        message = {"role": "user", "content": QUESTIONS[step % len(QUESTIONS)]}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True)
        model.eval()
        batch = sample(model, prompt, tokenizer.eos_token_id)
        rows: Any = batch[1].tolist()
        texts = [tokenizer.decode([t for t in row if t != IGNORED]) for row in rows]
        rewards = mx.array([[reward(text)] for text in texts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        old, reference = (statistics(m, *batch).logprob for m in (model, reference_model))
        mx.eval(old, reference)

        model.train()  # so the forward pass takes the gradient too: two matmuls, not three
        for _ in range(UPDATES):
            (loss, kl, entropy), grads = nn.value_and_grad(model, grpo_loss)(
                model, batch, advantages, old, reference
            )
            optimizer.update(model, grads)
            mx.eval(model.parameters(), optimizer.state, loss, kl, entropy)
        figures = {"reward": rewards.mean(), "loss": loss, "kl": kl, "entropy": entropy}
        yield {name: x.item() for name, x in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    model, tokenizer = mlx_lm.load(args.model)[:2]
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # half precision has no BLAS there
    mx.random.seed(0)
    for step, figures in enumerate(train(model, tokenizer, args.steps)):
        print(f"step {step}:", ", ".join(f"{k} {x:.4f}" for k, x in figures.items()), flush=True)


if __name__ == "__main__":
    main()
