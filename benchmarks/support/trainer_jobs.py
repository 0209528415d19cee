"""The command lines of other people's programs, and the files that they load."""

import json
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
    words: int = 8  # in a prompt, and as many in an answer
    max_logit_bytes: int | None = None
    flags: str = ""  # any others

    @property
    def has_images(self) -> bool:
        return self.program.startswith("mlx_vlm")

    def arguments(self) -> list[str]:
        flags = ["-m", *self.program.split(), "--model", self.model, *self.flags.split()]
        if self.mode == "generate":
            flags += ["--prompt", _text(random.Random(0), self.words), "--verbose"]
            flags += ["--image", "data/image.png"] if self.has_images else ["True"]
            # Greedy, a random model soon repeats one token.
            flags += ["--temperature" if self.has_images else "--temp", "0.2", "--seed", "0"]
            return [*flags, "--max-tokens", str(self.steps)]
        flags += f"--train-mode {self.mode} --iters {self.steps} --data data".split()
        flags += f"--batch-size {self.sequences} --learning-rate 1e-4".split()
        flags += ["--steps-per-report", "1", "--wandb", "none"]
        if self.has_images:
            return [*flags, "--output-path", "adapters"]
        flags += ["--train", "--num-layers", "2", "--config", "config.yaml"]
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
        rows = (json.dumps(self._row(rng)) for _ in range(self.steps * self.sequences))
        (data / "train.jsonl").write_text("\n".join(rows))

    def _row(self, rng: random.Random) -> dict[str, Any]:
        prompt, good, bad = (_text(rng, self.words) for _ in range(3))
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": good}]
        rows: dict[str, dict[str, Any]] = {
            "sft": {"messages": turns},
            "dpo": {"prompt": prompt, "chosen": good, "rejected": bad},
            "grpo": {"system": "Go on.", "prompt": prompt, "answer": good},
        }
        return rows.get(self.mode, {}) | ({"images": ["image.png"]} if self.has_images else {})


def _text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))
