"""`cross_entropy` matches PyTorch in float64 on random shapes, strides, dtypes and options."""

import mlx.core as mx
import numpy as np

from ..conftest import backends_and_seeds
from ..support.reference import check, every_option, probabilities, problem, restride


def check_random_problem(seed):
    rng = np.random.default_rng(seed)
    dtypes = [mx.float32, mx.float16, mx.bfloat16]
    rows = rng.integers(1, 5, rng.integers(0, 4)).tolist()
    classes = int(2 ** rng.uniform(0, 13.5))
    axis = int(rng.integers(0, len(rows) + 1))
    shape = (*rows[:axis], classes, *rows[axis:])

    logits, targets = problem(shape, dtypes[rng.integers(3)], axis, seed)
    if rng.random() < 0.3:
        targets = restride(probabilities(shape, axis, dtypes[rng.integers(3)]), rng)
    if rng.random() < 0.5:
        logits = restride(logits, rng)
    options = {k: v for k, v in every_option(rows, classes, seed).items() if rng.random() < 0.5}
    reduction = str(rng.choice(["none", "mean", "sum"]))
    check(logits, targets, axis=axis, reduction=reduction, **options)


@backends_and_seeds((12, 60), simulated=(3, 24))
def test_cross_entropy_of_random_shapes_strides_and_options_matches_float64(backend, seed):
    check_random_problem(seed)
