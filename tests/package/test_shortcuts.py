"""While generating, compiled activations skip the hooks, and nothing else may."""

import gc
import importlib
import runpy
import sys
import weakref
from unittest.mock import patch

import mlx.core as mx
import pytest

from mlx_xent import Logits
from mlx_xent.compat.objects import TRANSFORMED
from mlx_xent.hooks import switch
from mlx_xent.logits import scope

from .enabled import CHUNK, CHUNKS, INPUTS, Model, assert_same, both, enabled
from .graphs import matmuls

pytestmark = pytest.mark.usefixtures("tuned", "compiled_caps")

SOURCE = """
from functools import partial

import mlx.core as mx
import mlx.nn as nn

shapeless, factor = partial(mx.compile, shapeless=True), 2

@shapeless
def gated(x): return nn.silu(x) * x

@shapeless
def normalizer(z): return mx.logsumexp(z, -1)

@shapeless
def operator(x): return x @ mx.swapaxes(x, 1, 2)

@shapeless
def function(x): return mx.matmul(x, mx.swapaxes(x, 1, 2))

@shapeless
def layer(x): return nn.Identity()(x)

@shapeless
def capturing(x): return factor * x

@mx.vmap
def mapped(x): return nn.silu(x)

@mx.compile
def drawing(x): return x + nn.init.normal()(x)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports SOURCE anew."""
    (tmp_path / "activations.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scope, "recipes", set())  # other tests keep some
    yield lambda: importlib.reload(importlib.import_module("activations"))
    sys.modules.pop("activations", None)


def generate(model):
    for _ in range(10):
        model(INPUTS[:, :1])


def is_hooked(fn, x):
    files = set()
    fn(x)
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    fn(x)
    sys.setprofile(None)
    return files != {__file__}


@pytest.mark.parametrize("when", ["before", "after"])
def test_only_an_activation_skips_the_hooks(load, when):
    model, module = Model(), load()
    with enabled():
        module, x = load() if when == "after" else module, model.hidden(INPUTS)
        assert is_hooked(module.gated, x)
        generate(model)
        assert not is_hooked(module.gated, x)
        for name in "operator", "function", "layer", "capturing", "mapped":
            assert is_hooked(getattr(module, name), x), name
        got = [module.gated(x), TRANSFORMED.__call__(module.gated, x)]
        assert_same(got, [x**2 * mx.sigmoid(x)] * 2)


def test_a_recipe_from_before_or_after_is_still_followed(load):
    model, normalizer = Model(), load().normalizer
    with enabled():
        hidden, z = model.hidden(INPUTS), model(INPUTS)
        generate(model)
        assert [matmuls(normalizer(z)) for _ in range(2)] == [CHUNKS] * 2
        del z
        assert not is_hooked(normalizer, hidden)
        assert matmuls(normalizer(Logits(hidden, model.head, max_logit_bytes=CHUNK))) == CHUNKS


def test_a_function_that_draws_is_not_traced_again(load):
    def run():
        model, drawing, x = Model(), load().drawing, mx.zeros(4)
        first = drawing(x)
        generate(model)
        return first, drawing(x), drawing(x)

    assert_same(*both(run))


def test_a_callable_that_has_every_attribute(load):
    class Doubler(dict):
        __getattr__ = dict.get

        def __call__(self, x):
            return 2 * x

    with enabled():
        generate(Model())
        assert mx.compile(Doubler())(mx.ones(1)) == 2


def test_the_hooks_come_back_after_ctrl_c():
    with enabled():
        generate(model := Model())
        with patch.object(switch, "set_hooks", side_effect=KeyboardInterrupt):
            pytest.raises(KeyboardInterrupt, model, INPUTS)
        assert isinstance(model(INPUTS), Logits)


def test_a_script_is_not_kept_alive(load, tmp_path):
    with enabled():
        generate(model := Model())
        names = runpy.run_path(str(tmp_path / "activations.py"), {"model": model})
        names["gated"](mx.zeros(4))
        alive = weakref.ref(model)
        del names, model
        gc.collect()
        assert alive() is None
