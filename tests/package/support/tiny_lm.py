"""Saves a tiny model and tokenizer in a folder that `mlx_lm.load` accepts, and data for it."""

import json
import string

from .architectures import VOCAB, build, settings

TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}"


def save(folder, name="granite", tied=False, vocab_size=VOCAB, **changes):
    from tokenizers import Tokenizer, models

    folder.mkdir()
    changes["vocab_size"] = vocab_size
    build(name, tied, **changes).save_weights(str(folder / "model.safetensors"))
    config = settings(name) | changes | {"tie_word_embeddings": tied}
    (folder / "config.json").write_text(json.dumps(config))

    tokens = ["<end>", *string.printable][:VOCAB]  # one for each character
    tokens += [f"<{i}>" for i in range(VOCAB, vocab_size)]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    Tokenizer(models.BPE(vocabulary, merges=[])).save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<end>", "chat_template": TEMPLATE}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # not the architecture's own
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_data(folder):
    """8 examples to train on, 2 to validate and 6 to test."""
    folder.mkdir()
    for name, numbers in ("train", range(8)), ("valid", range(8, 10)), ("test", range(10, 16)):
        rows = [{"prompt": f"{n} squared", "completion": f"is {n * n}"} for n in numbers]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
