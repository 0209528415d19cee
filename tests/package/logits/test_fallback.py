"""Tests that a step with an unknown op on its logits costs about what it does on stock MLX."""

import random

import mlx.core as mx
import mlx.nn as nn
import pytest

from ..support.enabled import Model, assert_same, enabled
from ..support.memory import extra_bytes
from ..support.planned import (
    make_batch,
    make_step,
    on_both,
    with_work,
)
from ..support.seeds import seeds

pytestmark = [
    pytest.mark.filterwarnings("ignore:mlx_xent is storing"),
    pytest.mark.usefixtures("tuned"),
]

LOGITS = ["model(inputs)", "model(inputs).astype(mx.float32)", "model(inputs) / 2"]
# Each gives a float for each row.
KNOWN = [
    "nn.losses.cross_entropy(z, targets)",
    "nn.losses.cross_entropy(z, targets, label_smoothing=0.1)",
    "-mx.take_along_axis(nn.log_softmax(z), targets[..., None], -1)[..., 0]",
    "mx.logsumexp(z, -1) ** 2 / 9",
    "-(mx.softmax(z, -1) * nn.log_softmax(z)).sum(-1)",
    "(z.argmax(-1) == targets).astype(mx.float32)",
    "mx.topk(z, 3).mean(-1)",
    "mx.roll(nn.losses.cross_entropy(z, targets), 1, 1)",
    "mx.pad(nn.losses.cross_entropy(z[:, :-1], targets[:, 1:]), [(0, 0), (0, 1)])",
]
UNKNOWN = [
    "mx.roll(z, 1, -1)[..., :9].mean(-1)",
    "z.var(-1)",
    "mx.einsum('btv,btv->bt', z, z) / z.shape[-1]",
    "mx.cummax(mx.softmax(z, -1), -1).mean(-1)",
    "mx.logsumexp(z.transpose(0, 2, 1), 1)",
    "mx.linalg.norm(nn.log_softmax(z), axis=-1) / 99",
    "mx.stack([z[0], z[1]]).max(-1)",
    "(z - z.mean(1, keepdims=True)).square().mean(-1)",
    "z.at[0].add(1.0).logsumexp(-1)",
]
SUMS = ["{}.mean()", "({} * mask).sum() / mask.sum()", "mx.where(mask, {}, 0).mean(-1).sum()"]


def random_program(seed):
    """Return a loss with reads before and after its unknown ops, some of them summed at once."""
    generator = random.Random(seed)
    rows = generator.choices(KNOWN, k=generator.randint(1, 3))
    rows += generator.choices(UNKNOWN, k=generator.randint(1, 2))
    generator.shuffle(rows)
    lines, later = [f"z = {generator.choice(LOGITS)}", "total, metrics = 0, []"], []
    for i, expression in enumerate(rows):
        lines.append(f"x{i} = {expression}")
        term = generator.choice(SUMS).format(f"x{i}")
        is_metric = i > 0 and generator.random() < 0.3
        use = f"metrics.append({term})" if is_metric else f"total = total + {term}"
        generator.choice([lines, later]).append(use)
    header = "def loss(model, inputs, targets, mask):"
    source = "\n    ".join([header, *lines, *later, "return total, metrics"])
    print(source)
    names = {"mx": mx, "nn": nn}
    exec(source, names)
    return names["loss"]


def step_of(seed, model, compiled=False):
    """The seed also tells whether to train."""
    loss = random_program(seed)
    if seed % 3 == 2:
        return lambda *batch: loss(model, *batch)
    return make_step(model.unfreeze() if seed % 3 else model, loss, compiled)


@pytest.mark.parametrize("seed", seeds(24, 90))
def test_a_random_program_with_unknown_ops_gives_stocks_results_in_stocks_matmuls(seed):
    got, want, work, stock_work = on_both(
        lambda: [with_work(step_of(seed, Model())(*make_batch(6)))]
    )
    assert_same(got, want)
    assert work == stock_work


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 3, 4, 6, 7])
def test_a_compiled_random_program_with_unknown_ops_takes_stocks_matmuls(seed):
    def run():
        step = step_of(seed, Model(), compiled=True)
        return [with_work(step(*make_batch(6, i))) for i in range(2)]

    got, want, work, stock_work = on_both(run)
    assert_same(got, want)
    assert work == stock_work


@pytest.mark.parametrize("seed", seeds(6, 90))
def test_a_random_program_with_unknown_ops_has_about_stocks_peak(seed):
    dtype = mx.bfloat16 if seed % 2 else mx.float32

    def peaks(count):
        step = step_of(seed, Model(vocab=2048, size=8, dtype=dtype))
        batch = make_batch(99, shape=(2, 128))
        for i in range(count):
            yield extra_bytes(step, *batch, ballasts=0, needs_warm_up=i == 0)

    # A peak is highest if MLX's host thread gets as far ahead as it can, and on a busy machine it
    # often does not. So the highest peaks are compared, and stock MLX is measured up to 50 times.
    with enabled(64 << 10):
        ours = max(peaks(3))
    # A fused loss takes the logits before their scale, which stock MLX can overwrite.
    # It also keeps a few statistics for each row.
    one_copy = 2 * 128 * (2048 + 16) * 4
    assert any(ours < max(1.25 * stocks, stocks + one_copy) for stocks in peaks(50))


def test_a_read_after_an_evaluation_of_the_logits_does_not_run_the_head_again():
    def run():
        inputs, targets, _ = make_batch(0)
        z = Model()(inputs)
        before = nn.losses.cross_entropy(z, targets).mean()
        mx.eval(z)
        return [with_work([before, z.argmax(-1), (z / 2).logsumexp(-1)])]

    got, want, work, _ = on_both(run)
    assert_same(got, want)
    assert work == [0]


def test_a_teachers_pass_is_dropped_too_when_the_students_logits_are_stored():
    def run():
        inputs, _, _ = make_batch(0)
        z, q = Model(0)(inputs), Model(1)(inputs)
        kl = nn.losses.kl_div_loss(nn.log_softmax(z), nn.log_softmax(q))
        return [with_work([kl, z.var(-1)])]

    got, want, work, stock_work = on_both(run)
    assert_same(got, want)
    assert work == stock_work == [2]
