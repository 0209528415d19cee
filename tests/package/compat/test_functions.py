"""Tests what the package can see inside a function, which MLX or Python may change."""

import functools

import mlx.core as mx
import mlx.nn as nn

from mlx_xent.compat.functions import MadeBy, is_mlx_function, is_pure, unwrap_transform


def test_only_a_function_without_state_is_pure():
    def cap(z, limit=30.0):
        return limit * mx.tanh(z / limit)

    limit, gain = 30.0, mx.array(2.0)
    assert is_pure(cap) and is_pure(unwrap_transform(nn.softmax)[0])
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
    assert not any(map(is_pure, others))


def test_a_transformed_function_shows_its_function_and_transform():
    fn, state = lambda x: x, [mx.array(1.0)]
    examples = {
        MadeBy.STATELESS_COMPILE: [mx.compile(fn), mx.compile(fn, shapeless=True)],
        MadeBy.GRAD_OR_CHECKPOINT: [mx.grad(fn), mx.value_and_grad(fn), mx.checkpoint(fn)],
        MadeBy.OTHER: [mx.compile(fn, inputs=state), mx.compile(fn, outputs=state), mx.vmap(fn)],
    }
    for made_by, transformed in examples.items():
        assert [unwrap_transform(x) for x in transformed] == [(fn, made_by)] * len(transformed)


def test_a_wrapper_does_not_pass_for_mlxs_function():
    for fn in mx.exp, mx.array.__matmul__, nn.log_softmax, nn.losses.cross_entropy:
        assert is_mlx_function(fn)
        assert not is_mlx_function(functools.wraps(fn)(lambda *args: None))
