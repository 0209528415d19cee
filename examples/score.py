"""Scoring a long text through a KV cache, on `mlx_xent.token_stats`.

python examples/score.py README.md
"""

import argparse
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

from mlx_xent import lm, token_stats


def score(model: nn.Module, tokens: mx.array, step_size: int) -> tuple[mx.array, mx.array]:
    """For each token but the first, its log-probability and whether it is the likeliest.

    `tokens` is shaped (sequences, length), and the model reads `step_size` of them at a time.
    """
    inputs, targets, cache = tokens[:, :-1], tokens[:, 1:], make_prompt_cache(model)
    logprobs, is_greedy = [], []
    for start in range(0, inputs.shape[1], step_size):
        step = slice(start, start + step_size)
        stats = token_stats(lm.logits(model, inputs[:, step], cache=cache), targets[:, step])
        assert stats.logprob is not None  # it is None only without targets
        logprobs.append(stats.logprob)
        is_greedy.append(mx.equal(stats.argmax, targets[:, step]))
        mx.eval(logprobs[-1], is_greedy[-1])
    return mx.concatenate(logprobs, axis=1), mx.concatenate(is_greedy, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="text in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--step-size", type=int, default=2048)
    args = parser.parse_args()
    model, tokenizer = mlx_lm.load(args.model)[:2]
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # half precision has no BLAS there
    tokens = tokenizer.encode(args.file.read_text(encoding="utf-8-sig"))
    if len(tokens) < 2 or args.step_size < 1:
        parser.error("the text needs at least 2 tokens, and a step at least 1")
    logprobs, is_greedy = score(model, mx.array([tokens]), args.step_size)
    perplexity, greedy = mx.exp(-logprobs.mean()).item(), is_greedy.mean().item()
    print(f"{logprobs.size} tokens: perplexity {perplexity:.3f}, greedy {greedy:.1%}")


if __name__ == "__main__":
    main()
