"""Tests that `total += loss` stays an edit in place, though the hooks may swap `total`."""

import types

import mlx.core as mx
import pytest

from ..support.enabled import assert_same, both
from ..support.planned import ONE_ROW, make_batch, make_model, masked_loss


def by_a_second_variable(loss):
    total = other_name = mx.array(0.0)
    total += loss()
    total += loss()
    return total, other_name


def by_a_list(loss):
    totals = [mx.array(0.0)]
    total = totals[0]
    total += loss()
    total -= 3 * loss()
    return total, totals[0]


def by_an_attribute(loss):
    total = mx.array(0.0)
    owner = types.SimpleNamespace(total=total)
    owner.total += loss()
    owner.total += loss()
    return owner.total, total


def by_the_caller(loss):
    def add_twice(total):
        total += loss()
        total += loss()
        return total

    total = mx.array(0.0)
    return add_twice(total), total


def by_a_later_name(loss):
    total = mx.array(0.0)
    total += loss()
    other_name = total
    total += loss()
    return total, other_name


@pytest.mark.parametrize(
    "share", [by_a_second_variable, by_a_list, by_an_attribute, by_the_caller, by_a_later_name]
)
def test_a_sum_in_place_reaches_every_name_of_its_array(share):
    model, batch = make_model(), make_batch(4)
    got, want = both(lambda: share(lambda: masked_loss(model, *batch)), ONE_ROW)
    assert_same(got, want)
    assert got[0] is got[1]
