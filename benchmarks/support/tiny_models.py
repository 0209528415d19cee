"""Random models of two layers and a large vocabulary, in folders that mlx-lm and mlx-vlm load."""

import json
import string
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama
from mlx_vlm.models import qwen2_vl
from tokenizers import Tokenizer, decoders, models

VOCAB = 16384
SPECIAL = ["<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|video_pad|>"]
END, START, IMAGE, VIDEO = range(4)
TEXT: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": END,
}
LLAMA = TEXT | {"model_type": "llama"}
QWEN2_VL = TEXT | {
    "model_type": "qwen2_vl",
    "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
    "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
    "vision_start_token_id": START,
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def language_model(**changes: Any) -> nn.Module:
    return llama.Model(llama.ModelArgs.from_dict(LLAMA | changes))


def vision_model() -> nn.Module:
    config = qwen2_vl.ModelConfig.from_dict(dict(QWEN2_VL))
    config.text_config = qwen2_vl.TextConfig.from_dict(QWEN2_VL)
    config.vision_config = qwen2_vl.VisionConfig.from_dict(QWEN2_VL["vision_config"])
    return qwen2_vl.Model(config)


def save(folder: Path, vision: bool, **changes: Any) -> Path:
    """The tokenizer has a token for each character, and no two ids with the same text.

    `changes` are to the language model's configuration.
    """
    folder.mkdir()
    mx.random.seed(0)
    model = vision_model() if vision else language_model(**changes)
    model.save_weights(str(folder / "model.safetensors"))
    sizes: dict[str, Any] = QWEN2_VL if vision else LLAMA | changes
    (folder / "config.json").write_text(json.dumps(sizes))

    tokens = [*SPECIAL, *string.printable]
    tokens += [f"<{i}>" for i in range(len(tokens), sizes["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": SPECIAL[END], "pad_token": SPECIAL[END], "chat_template": TEMPLATE}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # not the architecture's own
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
