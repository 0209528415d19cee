"""Tests MLX's transforms under `enable()`.

A `Logits` stays lazy through `compile`, `checkpoint` and a first derivative. Inside the other
transforms it is a plain array.
"""

import collections
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.core import jvp, vmap  # bound before the hooks are in place

from mlx_xent import Logits
from mlx_xent.compat.pacing import ballast_bytes

from ..support.enabled import (
    CHUNK,
    CHUNKS,
    INPUTS,
    TARGETS,
    VOCAB,
    Model,
    assert_same,
    both,
    enabled,
)
from ..support.graphs import matmuls
from ..support.memory import settled_memory

pytestmark = pytest.mark.usefixtures("tuned")
strict = pytest.mark.filterwarnings("error:mlx_xent")
crossing = pytest.mark.usefixtures("hooked_compiled_calls")

Pair = collections.namedtuple("Pair", "first second")
WRAPS = {"compile": lambda f: mx.compile(f), "checkpoint": lambda f: mx.checkpoint(f)}


def loss_of(z):
    return nn.losses.cross_entropy(z, TARGETS[:, : z.shape[1]]).mean()


def ending(z, temperature):
    """Gives the recipe an operand, a choice of rows and a choice of classes."""
    return (z / temperature)[:, :-1, mx.arange(VOCAB)[::-1]]


def is_lazy(z):
    return isinstance(z, Logits) and z.head is not None


def gradients(model, loss):
    """Returns the loss, and the gradients of the model and of a temperature."""

    def function(parameters, temperature):
        return loss(model.update(parameters), temperature)

    return mx.value_and_grad(function, (0, 1))(model.trainable_parameters(), mx.array([0.7]))


@strict
@crossing
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("name", WRAPS)
def test_logits_stay_lazy_as_an_argument_of_compile_or_checkpoint(name, quantized):
    model, seen = Model(size=64), []
    model.head = model.head.to_quantized() if quantized else model.head.unfreeze()

    def inner(tree, *, other):
        seen.append(is_lazy(tree["z"][0]) and is_lazy(other))
        return loss_of(tree["z"].first) + other.max(-1).mean()

    def loss(model, temperature):
        z = model(INPUTS)
        return WRAPS[name](inner)({"z": Pair(ending(z, temperature), 3)}, other=z)

    with mx.stream(mx.cpu):  # on Hopper GPUs, MLX's quantized matmul is wrong in float32
        want = gradients(model, loss)
    with enabled():
        assert_same(gradients(model, loss), want, 1e-4)
    assert seen[-1] and not seen[0]


@strict
@crossing
@pytest.mark.parametrize("name", WRAPS)
def test_logits_stay_lazy_as_a_result_of_compile_or_checkpoint(name):
    model, seen = Model().unfreeze(), []

    def inner(parameters, temperature):
        return {"z": [ending(model.update(parameters)(INPUTS), temperature)]}

    def loss(model, temperature):
        z = WRAPS[name](inner)(model.trainable_parameters(), temperature)["z"][0]
        seen.append(is_lazy(z))
        return loss_of(z)

    assert_same(*both(lambda: gradients(model, loss)))
    assert seen == [False, True]


@strict
@crossing
@pytest.mark.parametrize("name", WRAPS)
def test_returned_logits_that_share_an_operand_get_stock_mlxs_gradients(name):
    def inner(z, temperature):
        return z * mx.stop_gradient(temperature), z / temperature, temperature

    def loss(model, temperature):
        first, second, same = WRAPS[name](inner)(model(INPUTS), temperature)
        return loss_of(first) + 2 * loss_of(second) + 3 * same.sum()

    assert_same(*both(lambda: gradients(Model().unfreeze(), loss)))


@strict
@crossing
def test_logits_stay_lazy_as_an_extra_argument_or_result_of_a_derivative():
    model = Model()

    def run():
        def loss(temperature, z):
            return loss_of(ending(z, temperature)), z * 2

        (value, z), grad = mx.value_and_grad(loss)(mx.array(0.7), model(INPUTS))
        only = mx.grad(lambda z, t: loss(t, z)[0], argnames="t")(model(INPUTS), t=mx.array(0.7))
        return [value, grad, only[1], z.logsumexp(-1)], is_lazy(z)

    (got, was_lazy), (want, _) = both(run)
    assert was_lazy
    assert_same(got, want)


@pytest.mark.parametrize("options", [{}, {"argnums": (1, 0)}])
def test_the_gradient_with_respect_to_logits_is_stock_mlxs(options):
    loss = lambda z, t: loss_of(z / t)  # noqa: E731
    assert_same(*both(lambda: mx.grad(loss, **options)(Model()(INPUTS), mx.array(0.7))))


@crossing
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_compiled_function_is_traced_once_for_each_of_a_few_recipes(when):
    traces, model = [], Model()
    make = lambda: mx.compile(lambda z: traces.append(is_lazy(z)) or loss_of(z))  # noqa: E731
    compiled = make()
    cases = [
        lambda z: z[mx.array([0, 2, 1])] / mx.array(0.5),
        lambda z: z[mx.array([1, 1, 0])] / mx.array(2.0),  # other arrays
        lambda z: z * 2,
        lambda z: z * 3,
        lambda z: z + 3,
        lambda z: z + 4,  # and no more
        lambda z: z + 5,
        lambda z: z * 2,
    ]
    want = [loss_of(case(model(INPUTS))) for case in cases]
    with enabled():
        compiled = compiled if when == "before" else make()
        assert_same([compiled(case(model(INPUTS))) for case in cases], want)
    assert traces == [True] * 4 + [False]


@crossing
def test_a_compiled_model_gives_each_call_its_own_logits_and_is_plain_afterwards():
    model = Model()
    with enabled():
        compiled = mx.compile(model)
        assert isinstance(compiled, Model) and compiled.eval() is model and not compiled.training
        for tokens in INPUTS, TARGETS:
            assert is_lazy(z := compiled(tokens))
            assert_same(loss_of(z), loss_of(model(tokens).array()))
    assert type(compiled(INPUTS)) is mx.array


@crossing
def test_a_compiled_function_may_capture_the_head_of_its_argument():
    model = Model()
    run = lambda: mx.compile(lambda z: model.head.weight[z.argmax(-1)])(model(INPUTS))  # noqa: E731
    assert_same(*both(run))


@crossing
def test_a_trace_keeps_no_hidden_states():
    model, tokens = Model(size=64, vocab=128), mx.zeros((64, 64), mx.int32)
    with enabled(1 << 20):
        compiled = mx.compile(lambda z: nn.losses.cross_entropy(z, tokens).mean())
        before = settled_memory()
        mx.eval(compiled(model(tokens)))
        assert settled_memory() - before < tokens.size * 64 * 4 / 2 + ballast_bytes()


def test_a_derivative_may_edit_a_container_that_holds_logits():
    def loss(temperature, batch):
        batch["seen"] = True
        return loss_of(batch.pop("z") / temperature)

    with enabled():
        mx.grad(loss)(mx.array(0.7), batch := {"z": Model()(INPUTS)})
    assert batch == {"seen": True}


@crossing
def test_an_edit_of_logits_inside_compile_does_not_reach_the_caller():
    @mx.compile
    def doubled(z):
        z *= 2
        return z

    def run():
        z = Model()(INPUTS)
        return loss_of(doubled(z)), loss_of(z)

    assert_same(*both(run))


@strict
@crossing
def test_a_checkpointed_loss_takes_stocks_matmuls():
    def run():
        model = Model()
        loss = nn.utils.checkpoint(model, lambda: loss_of(model(INPUTS)))
        return nn.value_and_grad(model, loss)()

    got, want = both(run)
    assert matmuls(got) == matmuls(want) * CHUNKS
    assert_same(got, want)


@strict
@crossing
@pytest.mark.parametrize("name", WRAPS)
def test_reads_inside_and_outside_a_transform_sum_their_gradients_in_float32(name):
    weight = mx.random.normal((VOCAB, 32)).astype(mx.bfloat16)
    hidden, tally = (0.5 * weight[TARGETS]), []

    def normalizer(z):
        return tally.append(1) or mx.logsumexp(z, -1)

    def loss(hidden):
        head = nn.Embedding(VOCAB, 32).update({"weight": weight.astype(hidden.dtype)})
        z = head.as_linear(hidden).astype(mx.float32)
        chosen = mx.take_along_axis(z, TARGETS[..., None], -1)
        return WRAPS[name](normalizer)(z).sum() - chosen.sum()

    want = mx.grad(loss)(hidden.astype(mx.float32))
    got, stock = both(lambda: mx.grad(loss)(hidden), CHUNK // 2)
    assert mx.linalg.norm(got - want) <= 1.5 * mx.linalg.norm(stock - want)


def smoothed(z):
    """MLX's own kernel, which does not smooth, has no jvp and no second derivative."""
    return nn.losses.cross_entropy(z, TARGETS, label_smoothing=0.1).mean()


def head_loss(hidden, model=Model()):  # noqa: B008
    model.embed(INPUTS)
    return smoothed(model.head(hidden))


def exported(fn, x, path):
    mx.export_function(str(path / "f.mlxfn"), fn, x)
    with mx.exporter(str(path / "g.mlxfn"), fn) as export:
        export(x)
    return [mx.import_function(str(path / f"{name}.mlxfn"))(2 * x) for name in "fg"]


def second(fn, x):
    return mx.grad(lambda x: mx.grad(fn)(x).square().sum())(x)


def shapeless(fn, x, _):
    compiled = mx.compile(lambda x: Model().head(x).max(-1), shapeless=True)
    return compiled(x), compiled(x[:2, :5])


OLD_VMAP = mx.vmap(head_loss)
PLAIN = {
    "vmap": lambda f, x, _: mx.vmap(f)(mx.stack([x, 2 * x])),
    "vmap of grad": lambda f, x, _: mx.vmap(mx.grad(f))(mx.stack([x, 2 * x])),
    "jvp": lambda f, x, _: mx.jvp(f, [x], [x]),
    "jvp by keywords": lambda f, x, _: mx.jvp(fun=f, primals=[x], tangents=[x]),
    "imported names": lambda f, x, _: (jvp(f, [x], [x]), vmap(f)(x[None])),
    "second": lambda f, x, _: second(f, x),
    "second by vjp": lambda f, x, _: mx.vjp(mx.grad(f), [x], [x]),
    "second of a checkpoint": lambda f, x, _: second(mx.checkpoint(f), x),
    "second of a compiled": lambda f, x, _: second(mx.compile(f), x),
    "export": exported,
    "shapeless": shapeless,
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_head_gives_stock_mlxs_result_inside_a_transform_that_needs_plain_logits(name, tmp_path):
    hidden = Model().hidden(INPUTS)
    assert_same(*both(partial(PLAIN[name], head_loss, hidden, tmp_path)))


@crossing
def test_a_head_gives_stock_mlxs_result_inside_a_vmap_that_is_older_than_the_hooks():
    assert_same(*both(lambda: OLD_VMAP(Model().hidden(INPUTS)[None])))


def test_captured_logits_give_stock_mlxs_result_inside_vmap_and_jvp():
    def run():
        z, temperatures = Model()(INPUTS), mx.array([0.5, 2.0])
        loss = lambda t: smoothed(z / t) + (z * t).max(-1).sum()  # noqa: E731
        return mx.vmap(loss)(temperatures), mx.jvp(loss, [temperatures[0]], [temperatures[1]])

    assert_same(*both(run))


@strict
@crossing
def test_a_derivative_that_is_older_than_the_hooks_stores_nothing():
    model = Model()
    step = nn.value_and_grad(model, lambda: loss_of(model(INPUTS)))
    got, want = both(step)
    assert matmuls(got) == 2 * CHUNKS
    assert_same(got, want)


@pytest.mark.parametrize(
    "bad",
    [
        lambda z: mx.grad(3),
        lambda z: mx.grad(loss_of, argnums="0"),
        lambda z: mx.grad(loss_of, argnums=-1),
        lambda z: mx.grad(lambda x: z * x)(mx.array(1.0)),
        lambda z: mx.value_and_grad(lambda x: (z * x, z))(mx.array(1.0)),
        lambda z: mx.compile(lambda z, x: loss_of(z))(z, object()),
    ],
)
def test_a_bad_call_of_a_hooked_transform_raises_mlxs_error(bad):
    def run():
        with pytest.raises((TypeError, ValueError)) as error:
            bad(Model()(INPUTS))
        return error.type, str(error.value)

    got, want = both(run)
    assert got == want


@crossing
@pytest.mark.parametrize("name", WRAPS)
def test_a_steps_keywords_survive_indexing_and_a_transform(name):
    """The step of a reduction has its axis as a keyword, and would reduce the rows without it."""

    def run():
        z = Model()(INPUTS)
        return WRAPS[name](lambda z: z.sum(-1))((z - z.max(-1, keepdims=True))[:, 1:])

    assert_same(*both(run))
