"""Tests what the package relies on in the Python object around an array, which MLX may change."""

import copy
import pickle

import mlx.core as mx
import pytest

from mlx_xent.compat import arrays

from ..support.graphs import primitives


class Box:
    pass


def test_a_plain_array_is_the_same_node_until_either_is_edited():
    x = mx.arange(3.0) + 1
    plain = arrays.plain_array(arrays.ArraySubclass(x))
    assert type(plain) is mx.array and primitives(plain) == primitives(x)
    x += 1
    assert plain.tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (2, 0)])
def test_overwriting_an_array_adds_no_op(shape):
    target, x = mx.zeros(shape), mx.exp(mx.ones(shape))
    arrays.overwrite(target, x)
    assert primitives(target) == primitives(x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_array_subclass_is_saved_as_a_plain_array(clone):
    saved = clone(arrays.ArraySubclass(mx.arange(3)))
    assert type(saved) is mx.array and saved.tolist() == [0, 1, 2]


def test_each_in_place_operator_is_found_with_its_pure_form():
    assert arrays.IN_PLACE_OPERATORS["__itruediv__"] == "__truediv__"
    common = {"__iadd__", "__isub__", "__imul__", "__ipow__", "__imatmul__"}
    assert common <= arrays.IN_PLACE_OPERATORS.keys()


def test_an_array_keeps_a_value_until_it_is_evaluated_or_unused():
    x, kept = arrays.keep_until_evaluated(mx.ones(2) + 1, Box())
    assert kept() is not None
    mx.eval(x)
    mx.synchronize()
    assert kept() is None

    x, kept = arrays.keep_until_evaluated(mx.ones(2) + 1, Box())
    user = mx.sort(x)
    del x
    assert kept() is not None
    del user
    assert kept() is None
