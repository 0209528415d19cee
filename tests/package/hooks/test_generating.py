"""Tests generation under `enable()`: layers lose their hooks for a while, and all else works."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.nn.losses import cross_entropy

from mlx_xent import Logits

from ..support.enabled import CHUNK, CHUNKS, INPUTS, TARGETS, Model, assert_same, both, enabled
from ..support.graphs import matmuls
from ..support.memory import extra_bytes

pytestmark = pytest.mark.usefixtures("tuned")
strict = pytest.mark.filterwarnings("error:mlx_xent")


def generate(model):
    for _ in range(10):
        model(INPUTS[:, :1])


def test_a_compiled_helper_follows_a_recipe_from_before_or_after_generating(hooked_compiled_calls):
    model = Model()
    normalizer = mx.compile(lambda z: mx.logsumexp(z, -1), shapeless=True)
    with enabled():
        hidden, z = model.hidden(INPUTS), model(INPUTS)
        generate(model)
        assert matmuls(normalizer(z)) == CHUNKS
        assert matmuls(normalizer(Logits(hidden, model.head, max_logit_bytes=CHUNK))) == CHUNKS


def test_generating_does_not_trace_a_compiled_function_again(hooked_compiled_calls):
    def run():
        model, x = Model(), mx.zeros(4)
        drawing = mx.compile(lambda x: x + mx.random.normal(x.shape))
        first = drawing(x)
        generate(model)
        return first, drawing(x), drawing(x)

    assert_same(*both(run))


def test_a_callable_that_has_every_attribute_can_be_compiled(hooked_compiled_calls):
    class Doubler(dict):
        __getattr__ = dict.get

        def __call__(self, x):
            return 2 * x

    with enabled():
        generate(Model())
        assert mx.compile(Doubler())(mx.ones(1)) == 2


def test_the_hooks_come_back_after_ctrl_c(hooked_compiled_calls):
    with enabled():
        generate(model := Model())
        with patch.object(
            sys.modules["mlx_xent.hooks.enable"], "set_hooks", side_effect=KeyboardInterrupt
        ):
            pytest.raises(KeyboardInterrupt, model, INPUTS)
        assert isinstance(model(INPUTS), Logits)


@strict
def test_layers_have_no_hooks_while_every_thread_generates():
    model, original = Model(), nn.Linear.__call__

    def generating_removes_hooks():
        generate(model)
        return nn.Linear.__call__ is original

    with enabled(), ThreadPoolExecutor(1) as other:
        hidden = model.hidden(INPUTS)
        # The main thread may be on its way to a head, so the hooks have to stay.
        assert not other.submit(generating_removes_hooks).result()
        assert generating_removes_hooks() and isinstance(model(INPUTS), Logits)
        loss = lambda x: cross_entropy(model.head(x), TARGETS).mean()  # noqa: E731
        assert generating_removes_hooks() and matmuls(mx.grad(loss)(hidden)) == 2 * CHUNKS


@strict
@pytest.mark.parametrize(
    "pick",
    [
        lambda z: z[:, -1],
        lambda z: z.astype(mx.float32)[:, -1:, :],
        lambda z: mx.take_along_axis(z, mx.array([7, 200])[:, None, None], axis=1),
    ],
)
def test_a_prefill_projects_only_the_rows_that_are_used(pick):
    model, prompt = Model(vocab=8192), mx.random.randint(0, 8192, (2, 256))
    run = lambda prompt: mx.sort(pick(model(prompt)), axis=-1)  # noqa: E731
    assert_same(*both(lambda: run(prompt), 1 << 20))
    with enabled(1 << 20):
        assert extra_bytes(run, prompt, ballasts=0) < 1 << 20
