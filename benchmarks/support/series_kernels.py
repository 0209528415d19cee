"""Runs the kernels of a cross_entropy.h on a stock MLX, as custom kernels on Metal or on CUDA.

The header is the series', or MLX's own. Its text is not changed, except that a custom kernel
declares its own parameters. So the body of each kernel is put behind lines that define the
parameters as the series' host code would set them.
"""

import functools
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_xent.backends.gpu import source
from mlx_xent.compat.arithmetic import ceildiv, constant

FORWARD, BACKWARD = "cross_entropy", "cross_entropy_vjp"

# These are as in cross_entropy.cpp.
SIMD_SIZE = 32
MAX_GROUP_SIZE = 512
SHARED_GROUP_SIZE = 128
BYTES_PER_THREAD = 64

# MLX passes a custom kernel any shorter array in `constant` memory, and the kernels take `device`.
MIN_ROWS = 8

MLX_HEADER = Path(mx.__file__).with_name("include") / "mlx/backend/metal/kernels/cross_entropy.h"

# These are each kernel's buffers, in the order of its parameters. The last is its output.
_BUFFERS = {
    FORWARD: ["all_logits", "all_targets", "all_losses"],
    BACKWARD: ["all_logits", "all_targets", "all_losses", "all_cotangents", "all_gradients"],
}
_BUFFERS_WITH_CLASSES = "all_logits", "all_gradients"

_KERNEL = re.compile(
    r"^template <(?P<template>[^<>]*)>\n"
    r"\[\[kernel\]\] void (?P<name>\w+)\((?P<parameters>[^{]*)\) {"
    r"(?P<body>.*?)^}",
    re.MULTILINE | re.DOTALL,
)

# A custom kernel has outputs of its own, so one launch stands in for the host code's dispatches.
# The threadgroup after those of the first dispatch is the second, with its offsets and its size.
# Metal makes that last threadgroup smaller, and CUDA has threads left over.
_DISPATCH = """
uint n_classes = sizes[0], first_groups = sizes[1], first_threads = sizes[2];
uint second_row = sizes[3], second_threads = sizes[4];
bool is_second = threadgroup_position_in_grid.x == first_groups;
uint group_index = is_second ? 0 : threadgroup_position_in_grid.x;
uint group_size = is_second ? second_threads : first_threads;
size_t first_row = is_second ? second_row : 0;
uint thread_index = thread_position_in_threadgroup.x;
if (thread_index >= group_size) return;
"""
_ATTRIBUTES = {
    "threadgroup_position_in_grid": "group_index",
    "thread_position_in_threadgroup": "thread_index",
    "threads_per_threadgroup": "group_size",
}

# MLX's own header takes these from the headers around it. A bare log is at best the fast one,
# and a kernel's body would find another `Limits`, which is that of MLX's CUDA back end.
_MLX_UTILS_ON_CUDA = """
#define Limits MetalLimits
template <typename T> struct Limits {
  static constexpr T min = -cuda::std::numeric_limits<T>::infinity();
  static constexpr T finite_min = cuda::std::numeric_limits<T>::lowest();
};
inline uint ceildiv(uint a, uint b) { return (a + b - 1) / b; }
#define log __logf
"""


class Dispatch(NamedTuple):
    first_row: int
    groups: int
    threads: int


def dispatches(
    rows: int, row_bytes: int, limit: int = MAX_GROUP_SIZE, shared: int = SHARED_GROUP_SIZE
) -> list[Dispatch]:
    """Return what cross_entropy.cpp dispatches, for up to 2**22 rows.

    `limit` is the most threads in a threadgroup, and `shared` is the size of one that short rows
    share. tests/series/test_host.py holds this equal to the host code.
    """
    row_threads = ceildiv(row_bytes, BYTES_PER_THREAD)
    if row_threads > SIMD_SIZE:
        return [Dispatch(0, rows, min(SIMD_SIZE * ceildiv(row_threads, SIMD_SIZE), limit))]
    row_threads = 1 << (row_threads - 1).bit_length()
    threads = min(shared, limit)
    groups, left = divmod(rows, threads // row_threads)
    both = Dispatch(0, groups, threads), Dispatch(rows - left, min(left, 1), left * row_threads)
    return [dispatch for dispatch in both if dispatch.groups]


def series_header() -> str:
    return source.load("cross_entropy.h")


def mlx_header_for_cuda() -> str:
    """Return the Metal kernels of MLX 0.32.3 or later, from the include folder of its wheel."""
    defines = MLX_HEADER.with_name("defines.h").read_text("utf-8")
    (n_reads,) = re.findall(r"CROSS_ENTROPY_N_READS = \d+;", defines)
    return f"constexpr int {n_reads}{_MLX_UTILS_ON_CUDA}{MLX_HEADER.read_text('utf-8')}"


def custom_source(header: str, name: str, for_cuda: bool) -> tuple[str, str]:
    """Return the `header` and `source` arguments of a custom kernel that runs the kernel `name`."""
    (kernel,) = (match for match in _KERNEL.finditer(header) if match["name"] == name)
    header = _KERNEL.sub("", header)
    lines = [_DISPATCH]
    for kind, parameter, default in re.findall(r"(\w+) (\w+) = (\w+)", kernel["template"]):
        keywords = "using" if kind == "typename" else "constexpr int"
        lines.append(f"{keywords} {parameter} = {default};")

    # The parameters are the buffers, the size of a row, and then those that have an attribute.
    parameters = [text.strip() for text in kernel["parameters"].split(",")]
    n_buffers = len(_BUFFERS[name])
    pointers, (axis_size, *positions) = parameters[:n_buffers], parameters[n_buffers:]
    lines.append(f"int {axis_size.split()[-1]} = n_classes;")
    for position in positions:
        declaration, attribute = position.removesuffix("]]").split(" [[")
        lines.append(f"{declaration} = {_ATTRIBUTES.get(attribute, attribute)};")
    addresses = [
        f"{buffer} + first_row" + (" * n_classes" if buffer in _BUFFERS_WITH_CLASSES else "")
        for buffer in _BUFFERS[name]
    ]
    if not for_cuda:
        lines += [f"{x} = {address};" for x, address in zip(pointers, addresses, strict=True)]
        return header, "\n".join(lines) + kernel["body"]

    # Metal assumes that a kernel's buffers do not overlap, and so may move a load ahead of a
    # store. CUDA has to be told so, on the parameters of a function.
    restricted = ", ".join(pointers).replace("*", "* __restrict__")
    lines.append(f"[&]({restricted}) {{{kernel['body']}}}({', '.join(addresses)});")
    prelude = source.load("cuda_prelude.h") + "#define thread_position_in_threadgroup threadIdx\n"
    return prelude + source.to_cuda(header), source.to_cuda("\n".join(lines))


@functools.cache
def _custom_kernel(header: str, name: str) -> Any:
    for_cuda = mx.cuda.is_available()
    header, body = custom_source(header, name, for_cuda)
    make_kernel = mx.fast.cuda_kernel if for_cuda else mx.fast.metal_kernel
    *inputs, output = _BUFFERS[name]
    # MLX tells kernels apart by name.
    unique_name = f"{name}_{zlib.crc32((header + body).encode()):08x}"
    return make_kernel(unique_name, [*inputs, "sizes"], [output], body, header)


class Kernels:
    """The two kernels of a header, launched as by the series' host code.

    `sizes` are keywords for `dispatches`. `loss(logits, targets)` can be differentiated.
    """

    def __init__(self, header: str, **sizes: int) -> None:
        self.header = header
        self.sizes = sizes
        # A kernel that is named here gives each row a threadgroup of this size instead.
        self.threads: dict[str, int] = {}
        self.loss: Any = mx.custom_function(self.forward)
        self.loss.vjp(self.backward)

    def plan(self, logits: mx.array) -> list[Dispatch]:
        rows, classes = logits.shape
        return dispatches(rows, classes * logits.itemsize, **self.sizes)

    def launch(self, name: str, inputs: list[mx.array], like: mx.array, dtype: mx.Dtype) -> Any:
        logits = inputs[0]  # (rows, classes)
        rows, classes = logits.shape
        plan = [Dispatch(0, rows, self.threads[name])] if self.threads else self.plan(logits)
        first, last = plan[0], plan[-1]
        sizes = classes, first.groups, first.threads, last.first_row, last.threads
        (output,) = _custom_kernel(self.header, name)(
            inputs=[*inputs, constant(sizes, mx.uint32)],
            template=[("T", logits.dtype)],
            grid=(sum(dispatch.groups * dispatch.threads for dispatch in plan), 1, 1),
            threadgroup=(first.threads, 1, 1),
            output_shapes=[like.shape],
            output_dtypes=[dtype],
        )
        return output

    def forward(self, logits: mx.array, targets: mx.array) -> mx.array:
        return self.launch(FORWARD, [logits, targets], targets, mx.float32)

    def backward(
        self, primals: list[mx.array], cotangent: mx.array, loss: mx.array
    ) -> list[mx.array]:
        logits, targets = primals
        grad = self.launch(BACKWARD, [logits, targets, loss, cotangent], logits, logits.dtype)
        return [grad, mx.zeros_like(targets)]


def thread_limit(header: str, dtype: mx.Dtype) -> int:
    """Return the largest threadgroup that both kernels can have on this GPU.

    On Metal that depends on the chip and on a kernel's registers. The host code asks the pipeline,
    which Python cannot reach, but MLX refuses a threadgroup that is too large.
    """
    logits = mx.zeros((MIN_ROWS, 65536), dtype)  # Such a row takes the largest threadgroup.
    targets, ones = mx.zeros(MIN_ROWS, mx.int32), mx.ones(MIN_ROWS)
    for limit in range(1024, SIMD_SIZE, -SIMD_SIZE):
        kernels = Kernels(header, limit=limit)
        try:
            mx.eval(kernels.forward(logits, targets))
            mx.eval(kernels.backward([logits, targets], ones, ones))
        except ValueError as error:
            if "threads per threadgroup" not in str(error):
                raise
        else:
            return limit
    return SIMD_SIZE
