import os
from pathlib import Path

from .temporary import use_own_folder

use_own_folder()

# On CUDA, MLX would run float32 matmuls with 10 bits of mantissa.
os.environ["MLX_ENABLE_TF32"] = "0"


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=Path,
        default=Path(__file__).parent / "data" / "loss_cases.json",
        help="the cases that drive every back end, in the format of tests/data/loss_cases.json",
    )
