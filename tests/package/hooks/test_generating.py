"""While a model generates, its layers have no hooks. All else keeps working."""

import sys
from unittest.mock import patch

import mlx.core as mx
import pytest

from mlx_xent import Logits

from ..support.enabled import CHUNK, CHUNKS, INPUTS, Model, assert_same, both, enabled
from ..support.graphs import matmuls

pytestmark = pytest.mark.usefixtures("tuned", "compiled_caps")


def generate(model):
    for _ in range(10):
        model(INPUTS[:, :1])


def test_a_compiled_helper_follows_a_recipe_from_before_or_after_generating():
    model = Model()
    normalizer = mx.compile(lambda z: mx.logsumexp(z, -1), shapeless=True)
    with enabled():
        hidden, z = model.hidden(INPUTS), model(INPUTS)
        generate(model)
        assert matmuls(normalizer(z)) == CHUNKS
        assert matmuls(normalizer(Logits(hidden, model.head, max_logit_bytes=CHUNK))) == CHUNKS


def test_generating_does_not_trace_a_compiled_function_again():
    def run():
        model, x = Model(), mx.zeros(4)
        drawing = mx.compile(lambda x: x + mx.random.normal(x.shape))
        first = drawing(x)
        generate(model)
        return first, drawing(x), drawing(x)

    assert_same(*both(run))


def test_a_callable_that_has_every_attribute_can_be_compiled():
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
        with patch.object(
            sys.modules["mlx_xent.hooks.enable"], "set_hooks", side_effect=KeyboardInterrupt
        ):
            pytest.raises(KeyboardInterrupt, model, INPUTS)
        assert isinstance(model(INPUTS), Logits)
