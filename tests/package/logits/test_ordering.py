"""Tests the ops that scoring and sampling use along the classes, and heads with added tokens.

Each gives stock MLX's values and gradients, and stores no logits.
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.nn.losses import cross_entropy
from mlx.utils import tree_flatten
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p

from ..support.compare import ROUNDING, to_numpy
from ..support.enabled import VOCAB, Model, assert_same, both, enabled
from ..support.memory import extra_bytes
from ..support.planned import ONE_ROW, make_batch, make_step, on_both, with_work

pytestmark = [
    pytest.mark.filterwarnings("error:mlx_xent"),
    pytest.mark.usefixtures("tuned", "hooked_compiled_calls"),
]

K, ADDED = 5, 3


def filtered_entropy(kept):
    """It is continuous in the logits that a filter keeps, and finite whichever those are."""
    return mx.logsumexp(kept, -1) - mx.maximum(kept, -30).mean(-1)


def top_k_by_scatter(z, _):
    dropped = mx.stop_gradient(mx.argpartition(-z, K - 1, -1)[..., K:])
    return filtered_entropy(mx.put_along_axis(z, dropped, mx.array(-mx.inf, z.dtype), -1))


def top_k_by_threshold(z, _):
    return filtered_entropy(mx.where(z < mx.sort(z, -1)[..., -K, None], -mx.inf, z))


def top_k_by_last_of_the_best(z, _):
    return filtered_entropy(mx.where(z < mx.sort(z)[..., -K:][..., 0, None], -mx.inf, z))


def top_p_by_inverse_order(z, _):
    log_p = nn.log_softmax(z)
    order = mx.stop_gradient(mx.argsort(log_p, -1))
    cumulative = mx.cumsum(mx.take_along_axis(mx.exp(log_p), order, -1), -1)
    positions = mx.arange(z.shape[-1], dtype=order.dtype)
    inverse = mx.put_along_axis(mx.zeros_like(order), order, positions, -1)
    is_kept = mx.take_along_axis(cumulative, mx.stop_gradient(inverse), -1) > 0.3
    return filtered_entropy(mx.where(is_kept, log_p, -mx.inf))


def top_p_in_sorted_order(z, _):
    descending = -mx.sort(-z)
    before = mx.softmax(descending, -1).cumsum(-1, inclusive=False)
    return filtered_entropy(mx.where(before < 0.7, descending, -mx.inf))


def top_k_log_probabilities(z, _):
    best = mx.stop_gradient(mx.argpartition(z, -K, -1)[..., -K:])
    return mx.take_along_axis(nn.log_softmax(z), best, -1).sum(-1)


def best_in_order(z, _):
    best = mx.stop_gradient(mx.argpartition(z, -K, -1)[..., -K:])
    order = mx.stop_gradient(mx.argsort(-mx.take_along_axis(z, best, -1), axis=-1))
    in_order = mx.stop_gradient(mx.take_along_axis(best, order, -1))
    return (mx.take_along_axis(nn.log_softmax(z), in_order, -1) * mx.arange(K)).sum(-1)


def loss_and_top_5_accuracy(z, targets):
    is_hit = (mx.argsort(z)[..., -K:] == targets[..., None]).any(-1)
    return cross_entropy(z, targets) + is_hit


def mlx_lms_sampling_filters(z, _):
    """These are compiled with the random state, long before `enable()`."""
    support = mx.stop_gradient(nn.log_softmax(z))
    support = apply_top_k(apply_min_p(apply_top_p(support, 0.9), 0.01), 2 * K)
    return filtered_entropy(mx.where(mx.isfinite(support), z, -mx.inf))


def margin(z, _):
    top_two = mx.sort(z)[..., -2:]
    return top_two[..., 1] - top_two[..., 0]


def with_a_logit_bias(z, targets):
    biased = z.at[..., mx.array([3, 5, 3])].add(mx.array([1.0, -2.0, 4.0]))
    return cross_entropy(biased.at[:, :, 7:9].multiply(2).at[..., 0].maximum(1.5), targets)


def several_samples_by_a_broadcast(z, targets):
    samples = mx.stack([targets, targets // 2, targets // 3], -1)[..., None]
    repeated = mx.broadcast_to(nn.log_softmax(z)[..., None, :], (*samples.shape[:3], z.shape[-1]))
    return mx.take_along_axis(repeated, samples, -1).squeeze(-1).mean(-1)


# Each gives a float for each row.
ORDERINGS = [
    top_k_by_scatter,
    top_k_by_threshold,
    top_k_by_last_of_the_best,
    top_p_by_inverse_order,
    top_p_in_sorted_order,
    top_k_log_probabilities,
    loss_and_top_5_accuracy,
    margin,
    best_in_order,
    mlx_lms_sampling_filters,
    with_a_logit_bias,
    several_samples_by_a_broadcast,
    pytest.param(lambda z, _: mx.partition(z, -K)[..., -K:].mean(-1), id="partition"),
    pytest.param(lambda z, _: mx.cumsum(z / 9, -1, reverse=True).max(-1), id="cumsum"),
]


class WithAddedTokens(Model):
    """A frozen head, and a small trained one for some more classes."""

    def __init__(self, join, **options):
        super().__init__(**options)
        self.added = nn.Linear(self.head.weight.shape[1], ADDED)
        self.added.set_dtype(self.head.weight.dtype)
        self.join = join

    def __call__(self, tokens):
        hidden = self.hidden(tokens)
        return self.join(self.head(hidden), self.added(hidden))


def assigned(index, columns=slice(None)):
    def join(z, added):
        z[..., index] = added[..., columns]
        return z

    return join


JOINS = {
    "after": lambda z, added: mx.concatenate([z, added], axis=-1),
    "before": lambda z, added: mx.concat((added, z), -1),
    "between": lambda z, added: mx.concatenate([z[..., :9], added, z[..., 12:]], axis=2),
    "a slice": assigned(slice(-ADDED, None)),
    "some columns": assigned(mx.array([7, 1, 40])),
    "one column": assigned(-1, 0),
}


def mean_of(rows):
    return lambda model, inputs, targets, mask: (rows(model(inputs), targets) * mask).mean()


def stored_share(make_model, rows):
    """Return the peak of a step, as a share of its logits."""
    vocab, shape = 4096, (4, 128)
    n_bytes = vocab * shape[0] * shape[1] * 4
    with enabled(n_bytes // 128):
        step = make_step(make_model(vocab=vocab, size=8), mean_of(rows))
        batch = make_batch(512, shape=shape)
        return extra_bytes(step, *batch, ballasts=4, needs_warm_up=False) / n_bytes


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", ORDERINGS)
def test_an_op_that_orders_the_classes_gives_stocks_values_and_gradients(rows, compiled):
    def run():
        model = Model().unfreeze()
        return make_step(model, mean_of(rows), compiled)(*make_batch(9))

    assert_same(*both(run, 6 * ONE_ROW))


@pytest.mark.parametrize("rows", ORDERINGS)
def test_an_op_that_orders_the_classes_stores_no_logits(rows):
    assert stored_share(Model, rows) < 0.5


@pytest.mark.parametrize("rows", ORDERINGS)
def test_scoring_by_the_order_of_the_classes_projects_each_row_that_counts_once(rows):
    got, want, work, _ = on_both(lambda: [with_work(mean_of(rows)(Model(), *make_batch(4)))])
    assert_same(got, want)
    assert work == [4]


@pytest.mark.parametrize("is_repeated", [True, False])
def test_a_gather_of_positions_projects_only_those_if_all_classes_have_one_index(is_repeated):
    def run():
        index = mx.tile(mx.array([6, 2])[:, None, None], (1, 1, VOCAB))
        index[1, 0, -1] = 2 if is_repeated else 3
        z = mx.take_along_axis(Model()(make_batch(0)[0]), index, axis=1)
        return [with_work(z.logsumexp(-1))]

    got, want, work, _ = on_both(run)
    assert_same(got, want)
    assert work == [2 if is_repeated else 1]  # The whole head is one matmul.


@pytest.mark.parametrize(
    "shape",
    [(-1, VOCAB), (2, -1, VOCAB), (2, 8, 2 * VOCAB), (2, 8, 4, -1), (2, 8, 2, 2, -1)],
    ids=str,
)
def test_a_gather_of_repeated_rows_gives_stocks_values_after_a_reshape(shape):
    def run():
        z = Model()(make_batch(0)[0])
        z = mx.broadcast_to(z[:, :, None], (2, 8, 2, VOCAB)).reshape(shape)
        return [mx.take_along_axis(z, mx.random.randint(0, z.shape[-1], (*z.shape[:-1], 1)), -1)]

    assert_same(*both(run, ONE_ROW))


def test_a_gather_of_positions_broadcasts_a_single_class():
    def run():
        z = Model()(make_batch(0)[0])[..., :1]
        return [mx.take_along_axis(z, mx.full((2, 1, 3), 5), axis=1)]

    got, want = both(run, ONE_ROW)
    assert got[0].shape == (2, 1, 3)
    assert_same(got, want)


def test_at_gives_stocks_values_and_errors_for_any_index():
    def run():
        z = Model()(make_batch(0)[0])
        at = z.at
        z /= 2
        with pytest.raises(ValueError, match="indices"):
            z.at.add(1)
        updates = [
            z.at[0].add(1),
            z.at[:, 1, 2].subtract(z[:, 0, 0]),
            z.at[..., :2].add(z[..., 2:4]),
        ]
        return [
            x.logsumexp(-1) for x in (*updates, at[..., [1, 1]].divide(2), z.at[...].minimum(0))
        ]

    assert_same(*both(run, ONE_ROW))


def test_sorting_along_the_rows_gives_stocks_values():
    inputs, _, _ = make_batch(0)
    ops = [lambda z: mx.sort(z, 1), lambda z: mx.argsort(z, None), lambda z: mx.cumsum(z)]
    assert_same(*both(lambda: [op(Model()(inputs)) for op in ops], ONE_ROW))


@pytest.mark.parametrize("join", JOINS)
def test_added_tokens_give_stocks_gradients_in_as_many_matmuls_on_the_rows_that_count(join):
    def run():
        step = make_step(WithAddedTokens(JOINS[join]), mean_of(cross_entropy))
        inputs, targets, mask = make_batch(4)
        return [with_work(step(inputs, targets.at[:, ::2].maximum(VOCAB - 1), mask))]

    got, want, work, stock_work = on_both(run)
    assert_same(got, want)
    of_added_head = 3
    assert stock_work == [2 + of_added_head] and work == [2 * 4 + of_added_head]


@pytest.mark.parametrize("join", JOINS)
def test_added_tokens_store_no_logits(join):
    assert stored_share(lambda **size: WithAddedTokens(JOINS[join], **size), cross_entropy) < 0.5


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("join", ["after", "some columns"])
def test_in_half_precision_added_tokens_have_gradients_about_as_accurate_as_stocks(join, dtype):
    def gradients(as_dtype):
        model = WithAddedTokens(JOINS[join], dtype=dtype)
        model.set_dtype(as_dtype)
        loss = mean_of(lambda z, targets: cross_entropy(z.astype(mx.float32), targets))
        return tree_flatten(make_step(model, loss)(*make_batch(12))[1])

    results = *both(lambda: gradients(dtype), 4 * ONE_ROW), gradients(mx.float32)
    for named in zip(*results, strict=True):
        got, stocks, exact = (to_numpy(x) for _, x in named)
        error, stocks_error = np.linalg.norm(got - exact), np.linalg.norm(stocks - exact)
        assert error <= 1.5 * stocks_error + ROUNDING[dtype][0] * np.linalg.norm(exact)


def test_two_whole_heads_that_are_joined_along_the_classes_share_a_pass():
    def run():
        first, second, (inputs, targets, mask) = Model(0), Model(1), make_batch(4)
        z = mx.concatenate([first(inputs), second(inputs)], -1)
        return [with_work((cross_entropy(z, 2 * targets) * mask).sum())]

    got, want, work, _ = on_both(run)
    assert_same(got, want)
    assert work == [2 * 4]
