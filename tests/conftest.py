import gc
import os
from pathlib import Path

import pytest

from .temporary import use_fast_compiler, use_own_folder

use_own_folder()
use_fast_compiler()

# The tests run two at a time, and the idle threads of PyTorch and NumPy would spin on the
# other test's core.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

# On CUDA, MLX would run float32 matmuls with 10 bits of mantissa.
os.environ["MLX_ENABLE_TF32"] = "0"


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=Path,
        default=Path(__file__).parent / "data" / "loss_cases.json",
        help="the cases that drive every back end, in the format of tests/data/loss_cases.json",
    )


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each measurement of memory collects garbage, and need not search all that came before."""
    gc.collect()
    gc.freeze()
