"""Builds small random instances of mlx-lm's architectures."""

import dataclasses
import importlib
import json
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

TABLE = json.loads((Path(__file__).parents[2] / "data" / "architectures.json").read_text())
NAMES = " ".join(TABLE["names"]).split()
VOCAB = 96

_TYING_FIELDS = "tie_word_embeddings", "share_input_output_layers"
_TIED_BY_THEIR_WEIGHTS = "gemma3", "gemma3_text", "recurrent_gemma"
_NEVER_TIED = "baichuan_m1", "prism_hadamard_qwen35"  # they have the field, but fail if it is set


def settings(name):
    """One value for every field name in use, and this architecture's exceptions."""
    common = {field: value for value, fields in TABLE["common"] for field in fields.split()}
    found = common | {"model_type": name}
    for names, overrides in TABLE["overrides"].items():
        if name in names.split():
            found |= overrides
    return found


def build(name, tied=False, **changes):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = settings(name) | dict.fromkeys(_TYING_FIELDS, tied) | changes
    if "text_config" in {field.name for field in dataclasses.fields(module.ModelArgs)}:
        config["text_config"] = config | config.get("text_config", {})
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    if tied and name in _TIED_BY_THEIR_WEIGHTS:
        getattr(model, "language_model", model).sanitize({})  # finds no head among the weights
    model.update(tree_map(_perturb, model.parameters()))
    mx.eval(model.parameters())
    return model


def variants(name):
    """The untied and the tied model, or one of them if the architecture has no choice."""
    models = {False: build(name)}
    if name not in _NEVER_TIED:
        tied = build(name, tied=True)
        if len(tree_flatten(tied.parameters())) != len(tree_flatten(models[False].parameters())):
            models[True] = tied
    return models


def _perturb(x):
    """Zeros and ones, as biases and gains begin, would hide a step that was missed."""
    if not mx.issubdtype(x.dtype, mx.floating):
        return x
    return x.astype(mx.float32) + 0.05 * mx.random.normal(x.shape)
