import mlx.core as mx
import pytest

from tests.simulator import CompileError, Fault, metal_kernel

GATHER = """
    uint3 p = thread_position_in_grid;
    y[p.y * x_shape[1] + p.x] = T(x[p.y * x_strides[0] + p.x * x_strides[1]]);
    if (p.x + p.y == 0) {
      offset[0] = reinterpret_cast<ulong>(x) % 16;
    }"""

# Each view of a 6 x 9 array, and the element at which it begins.
VIEWS = {
    "whole": (lambda x: x, 0),
    "rows": (lambda x: x[1:], 9),
    "columns": (lambda x: x[:, 3::2], 3),
    "transposed": (lambda x: x.T, 0),
    "reversed": (lambda x: x[::-1, ::-1], 53),
    "broadcast": (lambda x: mx.broadcast_to(x[2:3], (4, 9)), 18),
}


def gather(x, ensure_row_contiguous):
    kernel = metal_kernel("gather", ["x"], ["y", "offset"], GATHER, "", ensure_row_contiguous)
    return kernel(
        inputs=[x],
        template=[("T", x.dtype)],
        grid=(x.shape[1], x.shape[0], 1),
        threadgroup=(4, 4, 1),
        output_shapes=[x.shape, (1,)],
        output_dtypes=[x.dtype, mx.int32],
    )


def elementwise(body, x, header="", **options):
    kernel = metal_kernel(
        "map", ["x"], ["y"], f"uint i = thread_position_in_grid.x; {body}", header
    )
    launch = {"grid": (x.size, 1, 1), "threadgroup": (32, 1, 1)}
    (y,) = kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **launch, **options)
    return y


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("ensure_row_contiguous", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_views_keep_their_strides_and_alignment(name, ensure_row_contiguous, dtype):
    view, start = VIEWS[name]
    x = view(mx.arange(54).astype(dtype).reshape(6, 9))
    y, offset = gather(x, ensure_row_contiguous)
    copied = ensure_row_contiguous and name not in ["whole", "rows"]
    assert y.dtype == dtype and mx.array_equal(y, x)
    assert offset.item() == (0 if copied else start * dtype.size % 16)


def test_a_simulated_kernel_runs_inside_a_custom_vjp():
    @mx.custom_function
    def square(x):
        return elementwise("y[i] = x[i] * x[i];", x)

    @square.vjp
    def _(x, cotangent, output):
        return elementwise("y[i] = 2 * x[i];", x) * cotangent

    x = mx.arange(40.0)
    value, gradient = mx.value_and_grad(lambda x: square(3 * x).sum())(x)
    assert value == (9 * x * x).sum() and mx.array_equal(gradient, 18 * x)


def test_outputs_must_be_written_unless_initialized():
    body, x = "if (i % 2) y[i] = x[i];", mx.ones(8)
    assert elementwise(body, x, init_value=5).tolist() == [5, 1] * 4
    with pytest.raises(Fault, match="unwritten output"):
        elementwise(body, x)


def test_a_small_input_is_not_in_device_memory():
    header = "inline float first(const device float* p) { return p[0]; }\n"
    assert elementwise("y[i] = first(x);", mx.ones(8), header).tolist() == [1] * 8
    with pytest.raises(CompileError, match="no matching function"):
        elementwise("y[i] = first(x);", mx.ones(7), header)
