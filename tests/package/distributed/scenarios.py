"""The problems that the ranks solve in parts, and the test as a whole."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

ROWS, SIZE, CLASSES = 10, 64, 36
UNEVEN = {2: [0, 35, 36], 3: [0, 1, 24, 36]}
EVEN = {2: [0, 18, 36], 3: [0, 12, 24, 36]}
OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 8.0, "z_loss": 0.01}


class Scenario(NamedTuple):
    head: str  # "logits", "array", "Logits" (of an array), "layer" or "quantized"
    options: dict
    soft: bool = False
    weighted: bool = False
    masked: bool = False
    compiled: bool = False

    def bounds(self, ranks):
        return (EVEN if self.head in ("layer", "quantized") else UNEVEN)[ranks]


SCENARIOS = {
    "logits": Scenario("logits", {}),
    "logits, every option": Scenario("logits", OPTIONS | {"reduction": "mean"}, weighted=True),
    "logits, probabilities": Scenario("logits", OPTIONS, soft=True, weighted=True),
    "logits, a masked shard": Scenario("logits", {"reduction": "sum"}, masked=True),
    "logits, compiled": Scenario("logits", {"reduction": "mean"}, compiled=True),
    "array": Scenario("array", {"reduction": "mean"}),
    "array, every option": Scenario("array", OPTIONS, weighted=True),
    "array, probabilities": Scenario("array", OPTIONS | {"reduction": "mean"}, True, True),
    "array, compiled": Scenario("array", {"reduction": "mean"}, compiled=True),
    "array, max_rows": Scenario("array", OPTIONS | {"max_rows": 8}, weighted=True),
    "logits, max_rows": Scenario("logits", {"reduction": "mean", "max_rows": 8}),
    "Logits": Scenario("Logits", OPTIONS | {"reduction": "mean"}, weighted=True),
    "Logits, max_rows": Scenario("Logits", {"reduction": "mean", "max_rows": 9}),
    "layer": Scenario("layer", {"reduction": "mean"}),
    "quantized layer": Scenario("quantized", {"reduction": "sum", "label_smoothing": 0.1}),
}
# The axis along which each array is sharded. Every rank holds all of the others.
SHARDED = {"logits": 1, "probabilities": 1, "weight": 0, "bias": 0}


def problem(scenario):
    """The arrays that are differentiated, the class indices, and the whole layer."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return mx.array(rng.standard_normal(shape, np.float32))

    targets = mx.array([0, 35, -100, 1, 23, 24, 17, 18, -100, 12])
    layer = nn.Linear(SIZE, CLASSES)
    layer.weight, layer.bias = normal(CLASSES, SIZE) / 4, normal(CLASSES)
    if scenario.head == "logits":
        arrays = {"logits": 3 * normal(ROWS, CLASSES)}
    elif scenario.head == "quantized":
        layer, arrays = layer.to_quantized(), {"hidden": normal(ROWS, SIZE)}
    else:
        arrays = {"hidden": normal(ROWS, SIZE), **layer.parameters()}
    if scenario.masked:
        arrays["logits"][:, 24:] = -mx.inf
        targets = mx.minimum(targets, 23)
    if scenario.soft:
        arrays["probabilities"] = mx.softmax(normal(ROWS, CLASSES), -1)
    if scenario.weighted:
        arrays |= {
            "weights": mx.exp(normal(ROWS) / 2),
            "class_weights": mx.exp(normal(CLASSES) / 2),
        }
    return arrays, targets, layer


def two_layers():
    """A whole model with a body and a head, its tokens and their targets."""
    mx.random.seed(0)
    _, targets, head = problem(SCENARIOS["layer"])
    model = nn.Module()
    model.body, model.head = nn.Sequential(nn.Embedding(CLASSES, SIZE), nn.Tanh()), head
    return model, mx.arange(ROWS), targets


def part(name, array, start, stop):
    if name not in SHARDED:
        return array
    return array[start:stop] if SHARDED[name] == 0 else array[:, start:stop]
