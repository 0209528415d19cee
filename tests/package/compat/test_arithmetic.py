"""Tests that an error on the way from MLX to NumPy is raised, and does not abort the process."""

import os

from ..support.process import run_python

UNBUILDABLE = """
import mlx.core as mx
from mlx_xent.compat.arithmetic import to_numpy

mx.set_default_device(mx.cpu)
try:
    to_numpy(mx.compile(lambda x: mx.exp(-x))(mx.ones(3)))
except RuntimeError as error:
    print(error)
"""


def test_to_numpy_raises_when_a_kernel_cannot_be_built():
    done = run_python(UNBUILDABLE, env=os.environ | {"TMPDIR": __file__})  # It is not a folder.
    assert done.returncode == 0, done.stderr
    assert "temp_directory_path" in done.stdout
