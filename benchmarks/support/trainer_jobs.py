"""The command lines of other people's programs, and the files that they load."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

WORDS = ("red", "old", "map", "key", "box", "sea", "net", "oak")  # a token each, to SmolLM2
REWARD = '''
from mlx_lm_lora.trainer.grpo_reward_functions import register_reward_function

@register_reward_function()
def checksum(completions, **_):
    """Any reward will do that differs within a group."""
    return [sum(text.encode()) % 100 / 100 for text in completions]
'''


@dataclass(frozen=True)
class Job:
    program: str  # what follows `python -m`
    mode: str  # sft, dpo, grpo or generate
    model: str
    steps: int = 1  # or tokens to generate
    sequences: int = 1
    words: int = 8  # the median of a prompt, and of an answer
    spread: float = 0.5  # the standard deviation of their lengths' logarithms
    epochs: int = 1
    adapted_layers: int = 2  # of a text model
    max_logit_bytes: int | None = None
    flags: str = ""  # any others

    @property
    def has_images(self) -> bool:
        return self.program.startswith("mlx_vlm")

    @property
    def vocabulary_size(self) -> int:
        return json.loads(Path(self.model, "config.json").read_text())["vocab_size"]

    def arguments(self) -> list[str]:
        flags = ["-m", *self.program.split(), "--model", self.model, *self.flags.split()]
        if self.mode == "generate":
            flags += ["--prompt", _text(random.Random(0), self.words), "--verbose"]
            flags += ["--image", "data/image.png"] if self.has_images else ["True"]
            # Greedy, a random model soon repeats one token.
            flags += ["--temperature" if self.has_images else "--temp", "0.2", "--seed", "0"]
            return [*flags, "--max-tokens", str(self.steps)]
        flags += f"--iters {self.steps} --batch-size {self.sequences} --data data".split()
        flags += ["--learning-rate", "1e-5", "--steps-per-report", "1"]
        flags += [] if self.has_images else ["--train", "--num-layers", str(self.adapted_layers)]
        if self.program == "mlx_lm.lora":
            return [*flags, "--mask-prompt", "--report-to", "wandb"]
        flags += ["--train-mode", self.mode, "--wandb", "none"]
        # The other modes never count a prompt.
        if self.mode == "sft":
            flags += ["--train-on-completions" if self.has_images else "--mask-prompt"]
        if self.has_images:
            return [*flags, "--output-path", "adapters"]
        flags += ["--config", "config.yaml"]
        if self.mode == "grpo":
            flags += ["--reward-functions-file", "reward.py", "--reward-functions", "checksum"]
            flags += ["--group-size", "2", "--max-completion-length", "16"]
        return flags

    def write_inputs(self, folder: Path) -> None:
        rng, data = random.Random(0), folder / "data"
        data.mkdir(parents=True)
        Image.frombytes("RGB", (56, 56), rng.randbytes(56 * 56 * 3)).save(data / "image.png")
        (folder / "reward.py").write_text(REWARD)
        (folder / "config.yaml").write_text("fuse: false")
        n_rows = self.steps // self.epochs * self.sequences
        rows = (json.dumps(self._row(rng)) for _ in range(n_rows))
        (data / "train.jsonl").write_text("\n".join(rows))

    def _row(self, rng: random.Random) -> dict[str, Any]:
        lengths = (self.words * rng.lognormvariate(0, self.spread) for _ in range(3))
        prompt, good, bad = (_text(rng, math.ceil(length)) for length in lengths)
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": good}]
        rows: dict[str, dict[str, Any]] = {
            "sft": {"messages": turns},
            "dpo": {"prompt": prompt, "chosen": good, "rejected": bad},
            "grpo": {"system": "Go on.", "prompt": prompt, "answer": good},
        }
        return rows.get(self.mode, {}) | ({"images": ["image.png"]} if self.has_images else {})


def _text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))
