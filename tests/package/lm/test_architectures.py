"""`lm.loss` gives mlx-lm's loss and gradients on small instances of its architectures."""

import re
import warnings
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from torch.nn.functional import cross_entropy

from mlx_xent import lm
from mlx_xent.lm import model_logits

from ..support.architectures import NAMES, TABLE, VOCAB, build, variants
from ..support.compare import ROUNDING, assert_loss, to_numpy
from ..support.memory import extra_bytes
from ..support.reference import to_torch

mlx_lm = pytest.importorskip("mlx_lm")
trainer = pytest.importorskip("mlx_lm.tuner.trainer")
tuner = pytest.importorskip("mlx_lm.tuner.utils")

FALL_BACK = {"prism_hadamard_qwen35"}
COMPILED_CAP = {"gemma3n", "gemma4", "gemma4_text", "nanochat"}
NOT_BUILT = {"bitnet", "muse_spark", "olmo"}  # two run only on Metal, and one needs ai2-olmo
# mlx-lm's own loss fails on these.
NO_GRADIENT = {"deepseek_v41", "recurrent_gemma"}
NO_COMPILE = {"dbrx"}
BY_DEFAULT = {"llama", "granite", "gemma4_text", "recurrent_gemma", "minicpm"}

BATCH = mx.random.randint(0, VOCAB, (2, 9), key=mx.random.key(0))
LENGTHS = mx.array([[0, 9], [3, 6]])
COUNTS = mx.array([[True] * 8, [False] * 2 + [True] * 4 + [False] * 2])
INPUTS, TARGETS = BATCH[:, :-1], mx.where(COUNTS, BATCH[:, 1:], -100)

slow = partial(pytest.param, marks=pytest.mark.slow)
every_architecture = pytest.mark.parametrize(
    "name", [name if name in BY_DEFAULT else slow(name) for name in NAMES]
)
# On the CPU, each new graph costs seconds of C++ compilation.
eager_and_compiled = pytest.mark.parametrize("compiled", [False, slow(True)])


@pytest.fixture(autouse=True)
def strict(request):
    """Falling back is an error unless a test expects it."""
    if "name" in request.fixturenames and request.getfixturevalue("name") in COMPILED_CAP:
        request.getfixturevalue("hooked_compiled_calls")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mlx_xent")
        yield


def check_losses(model, **tolerance):
    logits = to_torch(model(INPUTS)).movedim(-1, 1)
    want = cross_entropy(logits, to_torch(TARGETS), reduction="none")
    assert_loss(lm.token_losses(model, INPUTS, TARGETS), want, **tolerance)
    assert_loss(lm.loss(model, BATCH, LENGTHS)[0], want.sum() / COUNTS.sum().item(), **tolerance)


def step(model, loss, compiled=False):
    """The loss and its gradients, from a step like the trainer's."""

    def function(batch, lengths):
        return nn.value_and_grad(model, loss)(model, batch, lengths)

    mx.random.seed(1)
    if compiled:
        state = [model.state, mx.random.state]
        function = mx.compile(function, inputs=state, outputs=state)
    (value, _), grads = function(BATCH, LENGTHS)
    return value.item(), {name: to_numpy(grad) for name, grad in tree_flatten(grads)}


def check_gradients(model, compiled=False, tolerance=1e-4):
    want_loss, want = step(model, trainer.default_loss)
    loss, got = step(model, lm.loss, compiled)
    assert loss == pytest.approx(want_loss, rel=tolerance)
    assert got.keys() == want.keys()
    # Some gradients, such as a key bias's, are zero but for rounding.
    total = np.linalg.norm([np.linalg.norm(grad) for grad in want.values()])
    assert total > 0
    for name in want:
        bound = tolerance * (np.linalg.norm(want[name]) + total / 100)
        assert np.linalg.norm(got[name] - want[name]) <= bound, name


def plant(monkeypatch, fault):
    monkeypatch.setattr(lm.trainer, "logits", lambda *args: fault(model_logits.logits(*args)))


def wrong_scale(logits):
    return logits.replace(scale=1.01 * logits.scale)


def instances(name):
    """Each variant of an architecture, and whether it has to fall back."""
    if find_spec(f"mlx_lm.models.{name}") is None:
        pytest.skip("not in this mlx-lm")
    for model in variants(name).values():
        model_logits._warned.clear()
        yield model, name in FALL_BACK


def expect_warning(falls_back):
    warns = pytest.warns(RuntimeWarning, match="storing the full logits")
    return warns if falls_back else nullcontext()


@every_architecture
def test_each_architectures_losses_match_float64(tuned, name, monkeypatch):
    for model, falls_back in instances(name):
        with expect_warning(falls_back):
            check_losses(model)
        if not falls_back:
            with monkeypatch.context() as patch:
                plant(patch, wrong_scale)
                with pytest.raises(AssertionError, match="Not equal to tolerance"):
                    check_losses(model)


@eager_and_compiled
@every_architecture
def test_each_architectures_gradients_match_those_of_mlx_lms_loss(tuned, name, compiled):
    for model, falls_back in instances(name):
        if name in NO_GRADIENT or (compiled and name in NO_COMPILE):
            try:
                step(model, trainer.default_loss, compiled)
            except (AttributeError, ValueError):
                pytest.skip("mlx-lm cannot train it")
        with expect_warning(falls_back):
            check_gradients(model, compiled)


@pytest.mark.parametrize("fault", [wrong_scale, lambda logits: logits.replace(softcap=None)])
@pytest.mark.parametrize("check", [check_losses, check_gradients])
def test_the_comparison_with_mlx_lm_notices_a_wrong_scale_or_cap(tuned, monkeypatch, check, fault):
    model = build("gemma2")
    plant(monkeypatch, fault)
    with pytest.raises(AssertionError):
        check(model)


def test_the_docs_give_the_counts_of_tested_architectures():
    page = " ".join((Path(__file__).parents[3] / "docs" / "mlx-lm.md").read_text().split())
    always = len(NAMES) - len(FALL_BACK)
    assert f"mlx-lm {TABLE['mlx-lm']} has {len(NAMES) + len(NOT_BUILT)} architectures" in page
    assert f"Of the {len(NAMES)} tested, **{always} are logit-free**" in page
    assert all(f"`{name}`" in page for name in FALL_BACK | NOT_BUILT)


def test_every_architecture_of_mlx_lm_is_listed():
    if metadata.version("mlx-lm") != TABLE["mlx-lm"]:
        pytest.skip("the counts are those of another mlx-lm")
    files = Path(mlx_lm.__file__).parent.glob("models/*.py")
    found = {file.stem for file in files if re.search(rb"\nclass Model\(", file.read_bytes())}
    assert found == {*NAMES, *NOT_BUILT}


# Between them, these have a separate and a tied head, with nothing, a scale or a cap after it.
KINDS = ["llama", slow("cohere"), "gemma2"]


def adapt(model, kind):
    """Put adapters with dropout on the head and on an attention layer."""
    keys = ["self_attn.v_proj", "lm_head" if "lm_head" in model else "model.embed_tokens"]
    config = {"rank": 4, "scale": 2.0, "dropout": 0.25, "keys": keys}
    model.freeze()
    tuner.linear_to_lora_layers(model, 1, config, use_dora=kind == "dora")
    factors = [module for module in model.modules() if "lora_b" in module]
    assert len(factors) == 2
    for module in factors:
        module.lora_b = 0.1 * mx.random.normal(module.lora_b.shape)
    mx.eval(model.parameters())


@eager_and_compiled
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("name", KINDS)
def test_lora_and_dora_on_the_head_give_mlx_lms_loss_and_gradients(
    tuned, name, kind, quantized, compiled
):
    model = build(name)
    if kind == "dora" and quantized and "lm_head" not in model:
        pytest.skip("mlx-lm's DoRA cannot look up a quantized embedding")
    if quantized:
        nn.quantize(model, group_size=32, bits=4)
    adapt(model, kind)
    check_gradients(model, compiled)
    model.eval()
    check_losses(model)


@eager_and_compiled
@pytest.mark.parametrize("name", KINDS)
def test_a_quantized_model_gives_mlx_lms_loss_and_gradients(tuned, name, compiled):
    model = build(name)
    nn.quantize(model, group_size=32, bits=4)
    check_losses(model)
    check_gradients(model, compiled)


@eager_and_compiled
@pytest.mark.parametrize("name", KINDS)
def test_checkpointed_layers_give_mlx_lms_gradients(tuned, name, compiled, monkeypatch):
    model = build(name)
    block = type(model.layers[0])
    monkeypatch.setattr(block, "__call__", block.__call__)  # to undo the next line afterwards
    trainer.grad_checkpoint(model.layers[0])
    check_gradients(model, compiled)


@eager_and_compiled
@pytest.mark.parametrize("name", [*KINDS, slow("gemma4_text")])
def test_a_bfloat16_model_gives_mlx_lms_loss_and_gradients_to_its_rounding(tuned, name, compiled):
    model = build(name)
    model.set_dtype(mx.bfloat16)
    # The model rounds each step of a scale or cap to bfloat16, and the loss does not.
    rounding = ROUNDING[mx.bfloat16][0]
    check_losses(model, atol=4 * rounding * mx.abs(model(INPUTS)).max().item())
    check_gradients(model, compiled, 16 * rounding)


@eager_and_compiled
def test_a_training_step_peaks_below_half_the_size_of_the_logits(tuned, compiled):
    rows, classes = 512, 16384
    model = build("gemma2", vocab_size=classes, hidden_size=8)
    model.model.embed_tokens.freeze()
    batch, lengths = mx.ones((rows // 8, 9), mx.int32), mx.array([[0, 9]] * (rows // 8))

    def function(batch):
        return nn.value_and_grad(model, lm.loss)(model, batch, lengths, max_logit_bytes=1 << 18)

    if compiled:
        function = mx.compile(function, inputs=model.state, outputs=model.state)
    assert extra_bytes(function, batch, needs_warm_up=False) < rows * classes * 4 / 2
