"""SmolLM2, the real model that the CPU benchmarks train, with its LoRA settings and some text."""

import random
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA: dict[str, Any] = {
    "num_layers": 4,
    "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0},
}

PROMPT = "Crate 7 holds"
GOODS = ("lamps", "ropes", "maps", "bells", "nails", "boots")
PORTS = ("north", "south", "east", "west")


def cargo_dataset(
    tokenizer: Any, sequences: int, length: int, offset: int = 0
) -> list[tuple[list[int], int]]:
    """Return lines of a made-up cargo list, as tokens and the offset from which they count."""
    rng = random.Random(0)

    def line() -> str:
        crate, goods, port = rng.randint(1, 9), rng.choice(GOODS), rng.choice(PORTS)
        return f"Crate {crate} holds only {goods} and sails {port}.\n"

    texts = ("".join(line() for _ in range(length // 8 + 1)) for _ in range(sequences))
    return [(tokenizer.encode(text)[:length], offset) for text in texts]


def load(weights: str) -> tuple[nn.Module, Any]:
    """Return the model and its tokenizer. `weights` is "float32" or "4-bit"."""
    model, tokenizer = mlx_lm.load(MODEL)[:2]
    model.set_dtype(mx.float32)
    if weights == "4-bit":
        nn.quantize(model, group_size=64, bits=4)
    mx.eval(model.parameters())
    return model, tokenizer
