import os
import sys

import mlx.core as mx
import pytest

from .package.support.process import run_python
from .temporary import own_kernels


def test_each_test_process_compiles_into_its_own_folder():
    before = own_kernels()
    with mx.stream(mx.cpu):
        mx.eval(mx.compile(lambda x: mx.arctan(mx.cosh(x)))(mx.ones(3)))
    assert own_kernels() > before


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac keeps its own compiler")
def test_a_kernel_is_built_once_for_all_processes(tmp_path):
    """If MLX changed its command, bin/g++ would pass it on, and the tests would just be slow."""
    program = (
        "import mlx.core as mx; from tests.temporary import use_own_folder; use_own_folder();"
        "mx.set_default_device(mx.cpu); print(mx.compile(lambda x: -mx.abs(x))(mx.array(2)).item())"
    )
    built = []
    for _ in range(2):
        done = run_python(program, os.environ | {"TESTS_KERNELS": str(tmp_path)})
        assert done.stdout == "-2\n", done.stderr
        (kernel,) = tmp_path.glob("*/*.so")
        built.append(kernel.stat().st_ino)
    assert built[0] == built[1]
