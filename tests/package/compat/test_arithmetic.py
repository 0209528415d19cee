import os
import subprocess
import sys

from tests.wheels import ROOT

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
    no_folder = os.environ | {"TMPDIR": __file__}
    command = [sys.executable, "-c", UNBUILDABLE]
    assert "temp_directory_path" in subprocess.check_output(
        command, cwd=ROOT, env=no_folder, text=True
    )
