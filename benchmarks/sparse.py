"""What a sparse gradient does to SmolLM2 on real text: its error, and a LoRA fine-tune.

The text is the language reference that comes with Python, in `pydoc_data`.
"""

import itertools
import statistics
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_xent import Logits, cross_entropy, lm

from .support import harness, openblas, smollm

ROWS, HELD_OUT, SHARE = 256, 6, 1 / 8


def text_splits(tokenizer: Any) -> tuple[mx.array, mx.array]:
    """Return sequences of `ROWS` + 1 tokens to train on, and some of other topics to hold out."""
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    tokens = mx.array(tokenizer.encode("\n\n".join(paragraphs)))
    rows = tokens[: len(tokens) // (ROWS + 1) * (ROWS + 1)].reshape(-1, ROWS + 1)
    cut = len(rows) * 4 // 5
    return rows[:cut], rows[cut :: (len(rows) - cut) // HELD_OUT][:HELD_OUT]


def gradient_errors(model: Any, tokens: mx.array) -> Iterator[tuple[str, float]]:
    """Yield each method's relative error in the gradient of `hidden`, against exact float32."""
    hidden, weight = model.model(tokens[:, :-1]), model.model.embed_tokens.weight

    def gradient(dtype: mx.Dtype, share: float | None) -> mx.array:
        def loss(x: mx.array) -> mx.array:
            logits = Logits(x, weight.astype(dtype), sparse_gradient=share)
            return cross_entropy(logits, tokens[:, 1:], reduction="sum")

        return mx.grad(loss)(hidden.astype(dtype))

    exact = gradient(mx.float32, None)
    others = {f"1/{n}": (mx.float32, 1 / n) for n in (4, 8, 16)}
    for name, way in (others | {"exact in bfloat16": (mx.bfloat16, None)}).items():
        yield name, float(mx.linalg.norm(gradient(*way) - exact) / mx.linalg.norm(exact))


def loss_curve(seed: int, share: float | None, steps: int) -> dict[str, Any]:
    """Fine-tune, and return the held-out losses. `seed` draws the adapters and the batches."""
    model, tokenizer = smollm.load("float32")
    train, held_out = text_splits(tokenizer)
    mx.random.seed(seed)
    model.freeze()
    linear_to_lora_layers(model, smollm.LORA["num_layers"], smollm.LORA["lora_parameters"])
    optimizer, order = optim.Adam(1e-4), np.random.default_rng(seed).permutation(len(train))

    def loss(tokens: mx.array) -> mx.array:
        options: Any = {"reduction": "mean", "sparse_gradient": share}
        return lm.token_losses(model, tokens[None, :-1], tokens[None, 1:], **options)

    def validation() -> float:
        model.eval()
        mean = statistics.mean(float(loss(tokens)) for tokens in held_out)
        model.train()
        return round(mean, 5)

    losses = {0: validation()}
    for step, i in enumerate(order[:steps].tolist(), 1):
        optimizer.update(model, nn.value_and_grad(model, loss)(train[i])[1])
        mx.eval(model.parameters(), optimizer.state)
        losses |= {step: validation()} if step % 25 == 0 or step == steps else {}
    return {"seed": seed, "share": share, "held_out": losses}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    openblas.restart_with_openblas()
    mx.disable_compile()  # on the CPU, each compiled function inside a model costs seconds
    results = harness.Results(args)

    trained, tokenizer = smollm.load("float32")
    mx.random.seed(0)
    untrained = llama.Model(trained.args)
    for name, model in ("trained", trained), ("untrained", untrained):
        for method, error in gradient_errors(model, text_splits(tokenizer)[1][:2]):
            results.add(dict, {"percent": 100 * error}, method, model=name)
    for seed, share in itertools.product(range(3), (None, SHARE)):
        print(row := loss_curve(seed, share, args.steps), flush=True)
        results.keep(row)


if __name__ == "__main__":
    main()
