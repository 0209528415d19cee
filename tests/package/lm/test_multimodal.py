"""`lm.logits` finds the head in small instances of mlx-vlm's and mlx-whisper's models."""

import importlib
import sys
from types import ModuleType

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map

import mlx_xent
from benchmarks.support.download import unpack_wheel
from mlx_xent import lm
from tests.wheels import BUILD

from ..support.compare import assert_loss
from ..support.reference import to_torch, torch_loss
from ..support.stored import assert_same_tree, uncompiled  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:mlx_xent"),
    pytest.mark.usefixtures("tuned", "uncompiled", "wheels"),
]

WHEELS = {"mlx_vlm": "0.8.6", "mlx_whisper": "0.4.3"}
VOCAB, IMAGE, START, CAP = 96, 95, 94, 2.0
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "num_key_value_heads": 2}
TEXT = SIZES | {"vocab_size": VOCAB, "head_dim": 32, "rms_norm_eps": 1e-6}


@pytest.fixture(scope="module")
def wheels():
    """Each is fetched without its dependencies. One that cannot be is an error, never a skip."""
    with pytest.MonkeyPatch.context() as patch:
        for name, version in WHEELS.items():
            folder = BUILD / "wheels" / f"{name}-{version}"
            unpack_wheel(f"{name}=={version}", folder)
            package = ModuleType(name)  # its __init__ imports much that the models do not need
            package.__path__ = [str(folder / name)]
            patch.setitem(sys.modules, name, package)
        yield


def vlm(name, text, vision, **config):
    module = importlib.import_module(f"mlx_vlm.models.{name}")
    text, vision = module.TextConfig.from_dict(text), module.VisionConfig.from_dict(vision)
    return module.Model(module.ModelConfig(text, vision, model_type=name, **config))


def tokens():
    """Two sequences that open with an image of 4 tokens."""
    opening = mx.array([[START, *[IMAGE] * 4]] * 2)
    return mx.concatenate([opening, mx.random.randint(1, 90, (2, 7))], axis=1)


def paligemma():
    text = TEXT | {"model_type": "gemma2", "final_logit_softcapping": CAP}
    text |= {"attn_logit_softcapping": 50.0, "query_pre_attn_scalar": 32}
    vision = SIZES | {"image_size": 8, "patch_size": 4, "projection_dim": 64}
    model = vlm("paligemma", text, vision, image_token_index=IMAGE, hidden_size=64)
    ids = tokens()[:1, 1:]
    return model, (ids, mx.random.normal((1, 3, 8, 8)), mx.ones(ids.shape, mx.bool_)), {}


def gemma4():
    text = TEXT | {"final_logit_softcapping": CAP, "num_kv_shared_layers": 0, "global_head_dim": 32}
    text |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}
    vision = SIZES | {"head_dim": 32, "patch_size": 4, "pooling_kernel_size": 2}
    vision |= {"default_output_length": 4, "position_embedding_size": 16}
    model = vlm("gemma4", text, vision, image_token_id=IMAGE)
    return model, (tokens(), mx.random.uniform(shape=(2, 3, 16, 16))), {}


def qwen2_vl(tied=False):
    text = TEXT | {"model_type": "qwen2_vl", "tie_word_embeddings": tied}
    text |= {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    model = vlm("qwen2_vl", text, vision, image_token_id=IMAGE, vision_start_token_id=START)
    grids = mx.array([[1, 4, 4]] * 2)
    return model, (tokens(), mx.random.normal((32, 24))), {"image_grid_thw": grids}


def whisper():
    from mlx_whisper.whisper import ModelDimensions, Whisper

    model = Whisper(ModelDimensions(8, 10, 64, 2, 1, VOCAB, 16, 64, 2, 1), mx.float32)
    model.freeze(keys="alignment_heads", recurse=False)  # integers
    return model, (mx.random.normal((2, 20, 8)), tokens()), {}


def check(model, args, kwargs):
    """Compare loss, accuracy and gradients with those from stored logits. Returns the `Logits`."""
    # An adapter begins with zeros, which would hide it.
    noisy = tree_map(lambda x: x + 0.05 * mx.random.normal(x.shape), model.trainable_parameters())
    mx.eval(model.update(noisy).train().parameters())
    seen = []

    def stored_logits():
        output = model(*args, **kwargs)
        return getattr(output, "logits", output)

    def ours():
        seen.append(logits := lm.logits(model, *args, **kwargs))
        stats = mlx_xent.token_stats(logits, targets)
        correct = counts & (stats.argmax == targets)
        return -stats.logprob.sum() / counts.sum(), correct.sum() / counts.sum()

    def stored():
        losses = nn.losses.cross_entropy(stored_logits(), targets * counts)
        return (losses * counts).sum() / counts.sum()

    mx.random.seed(1)  # for the same dropout in each call
    logits = stored_logits()
    position = mx.broadcast_to(mx.arange(logits.shape[1]), logits.shape[:2])
    counts = position >= 5
    targets = mx.where(counts, (logits.argmax(-1) + position % 2) % VOCAB, -100)
    mx.random.seed(1)
    want = nn.value_and_grad(model, stored)()[1]
    mx.random.seed(1)
    (loss, accuracy), grads = nn.value_and_grad(model, ours)()
    assert_loss(loss, torch_loss(to_torch(logits), to_torch(targets), reduction="mean"))
    assert accuracy.item() == pytest.approx((position % 2 == 0)[:, 5:].mean().item())
    assert_same_tree(grads, want, 1e-5)
    return seen[-1]


@pytest.mark.parametrize(
    "build, softcap", [(paligemma, CAP), (gemma4, CAP), (qwen2_vl, None), (whisper, None)]
)
def test_vision_and_speech_models_are_logit_free_and_keep_their_gradients(build, softcap):
    logits = check(*build())
    assert logits.head is not None and logits.softcap == softcap


def test_the_compiled_cap_of_a_vision_model_is_recognised():
    mx.enable_compile()
    model, args, kwargs = gemma4()
    logits = lm.logits(model, *args, **kwargs)
    assert logits.head is not None and logits.softcap == CAP


@pytest.mark.parametrize(
    "wrapper, bits",
    [
        ("lora_layers.LoRALinear", None),
        ("lora_layers.LoRALinear", 4),
        ("lora_layers.LoRAEmbedding", None),
        ("dora_layers.DoRALinear", None),
        ("dora_layers.DoRAEmbedding", None),
    ],
)
def test_a_head_with_one_of_mlx_vlms_adapters_is_logit_free(wrapper, bits):
    file, name = wrapper.split(".")
    wrap = getattr(importlib.import_module(f"mlx_vlm.trainer.peft.{file}"), name).from_base
    model, args, kwargs = qwen2_vl(tied := "Embedding" in name)
    text = model.freeze().language_model
    parent, key = (text.model, "embed_tokens") if tied else (text, "lm_head")
    base = parent[key].to_quantized(bits=bits) if bits else parent[key]
    parent[key] = wrap(base, r=4, dropout=0.25, scale=2.0)
    assert check(model, args, kwargs).head is parent[key]


def test_a_head_with_mlx_vlms_legacy_adapter_is_stored_with_a_warning():
    from mlx_vlm.trainer.peft.lora import LoRaLayer

    model, args, kwargs = qwen2_vl()
    text = model.freeze().language_model
    text.lm_head = LoRaLayer(text.lm_head, rank=4, alpha=8)
    with pytest.warns(RuntimeWarning, match="storing the full logits"):
        assert check(model, args, kwargs).head is None


def test_a_head_whose_call_was_replaced_is_found_by_its_matmul(monkeypatch):
    """Quantization-aware training does this to every Linear."""
    call = nn.Linear.__call__
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: call(self, 2 * x))
    assert isinstance(check(*qwen2_vl()).head, mx.array)
