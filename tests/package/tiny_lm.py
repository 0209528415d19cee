"""A tiny model and tokenizer in a folder that `mlx_lm.load` reads."""

import json
import string

from .architectures import VOCAB, build, settings

TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}"


def save(folder):
    from tokenizers import Tokenizer, models

    folder.mkdir()
    build("granite").save_weights(str(folder / "model.safetensors"))
    config = settings("granite") | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))

    tokens = ["<end>", *string.printable][:VOCAB]  # one for each character
    vocabulary = {token: i for i, token in enumerate(tokens)}
    Tokenizer(models.BPE(vocabulary, merges=[])).save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
