import mlx.core as mx

from .temporary import own_kernels


def test_each_test_process_compiles_into_its_own_folder():
    before = own_kernels()
    with mx.stream(mx.cpu):
        mx.eval(mx.compile(lambda x: mx.arctan(mx.cosh(x)))(mx.ones(3)))
    assert own_kernels() > before
