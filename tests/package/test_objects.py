"""What the package leans on in MLX's Python objects. These fail if that changes."""

import copy
import functools
import pickle

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_xent.compat import objects

from .graphs import primitives


class Box:
    pass


def test_a_handle_is_the_same_array_until_either_is_assigned_to():
    x = mx.arange(3.0) + 1
    own = objects.handle(objects.Subclass(x))
    assert type(own) is mx.array and primitives(own) == primitives(x)
    x += 1
    assert own.tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (2, 0)])
def test_overwriting_adds_no_op(shape):
    target, x = mx.zeros(shape), mx.exp(mx.ones(shape))
    objects.overwrite(target, x)
    assert primitives(target) == primitives(x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_subclass_is_saved_as_a_plain_array(clone):
    saved = clone(objects.Subclass(mx.arange(3)))
    assert type(saved) is mx.array and saved.tolist() == [0, 1, 2]


def test_the_in_place_operators():
    assert objects.IN_PLACE["__itruediv__"] == "__truediv__"
    assert {"__iadd__", "__isub__", "__imul__", "__ipow__", "__imatmul__"} <= set(objects.IN_PLACE)


def test_an_evaluated_array_lets_go_of_its_graph():
    x, kept = objects.until_evaluated(mx.ones(2) + 1, Box())
    assert kept() is not None
    mx.eval(x), mx.synchronize()
    assert kept() is None


@pytest.mark.parametrize("transform", [mx.grad, mx.compile, mx.vmap])
def test_which_arrays_are_traced(transform):
    def total(x):
        y = 2 * x
        assert not objects.is_traced(objects.untraced(y) + mx.ones(2))
        assert objects.is_traced(y) and objects.is_traced(y.argmax())
        return y.sum()

    transform(total)(mx.ones((2, 2)))


def test_compiling_is_off_for_a_while_and_then_as_it_was():
    calls = []
    count = mx.compile(lambda: calls.append(None))
    with objects.uncompiled():
        with objects.uncompiled():
            count()
        count(), count()
    count(), count()
    assert len(calls) == 4


def test_asking_whether_an_array_is_evaluated_does_not_evaluate_it():
    def total(x):
        y = 2 * x
        assert not objects.is_evaluated(y) and not objects.is_evaluated(y)
        mx.eval(z := y + 1)
        assert objects.is_evaluated(y)
        return z.sum()

    total(mx.ones(2))
    assert mx.grad(total)(mx.ones(2)).tolist() == [2, 2]


def test_a_draw_replaces_the_random_key():
    key = objects.random_key()
    mx.random.normal(key=mx.random.key(1))
    assert objects.random_key() is key
    mx.random.normal()
    assert objects.random_key() is not key


def test_only_a_function_without_state_is_pure():
    def cap(z, limit=30.0):
        return limit * mx.tanh(z / limit)

    limit, gain = 30.0, mx.array(2.0)
    assert objects.is_pure(cap) and objects.is_pure(objects.function_in(nn.softmax)[0])
    others = [
        lambda z: z * gain,
        lambda z: z * limit,
        lambda z, gain=gain: z * gain,
        lambda z: nn.Dropout()(z),
        lambda z: sum(mx.random.normal(z.shape) for _ in range(2)),
        lambda z: z + mx.random.normal(z.shape),
        lambda z: print(z),
        nn.Linear(2, 2),
    ]
    assert not any(map(objects.is_pure, others))


def test_what_shows_of_a_transform():
    fn, state = lambda x: x, [mx.array(1.0)]
    kinds = {
        "stateless": [mx.compile(fn), mx.compile(fn, shapeless=True)],
        "derivative": [mx.grad(fn), mx.value_and_grad(fn), mx.checkpoint(fn)],
        "other": [mx.compile(fn, inputs=state), mx.compile(fn, outputs=state), mx.vmap(fn)],
    }
    for kind, made in kinds.items():
        assert [objects.function_in(x) for x in made] == [(fn, kind)] * len(made)


def test_a_wrapper_does_not_pass_for_mlx():
    for fn in mx.exp, mx.array.__matmul__, nn.log_softmax, nn.losses.cross_entropy:
        assert objects.is_mlxs(fn)
        assert not objects.is_mlxs(functools.wraps(fn)(lambda *args: None))
