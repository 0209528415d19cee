"""Divides the seeds of a random test between the default run and the slow one."""

import pytest


def seeds(default, total):
    """The seeds below `total`, of which all but the first `default` are marked as slow."""
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(default, total)]
    return [*range(default), *slow]
