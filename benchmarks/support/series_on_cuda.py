"""Runs Metal cross-entropy kernels on CUDA: the series' cross_entropy.h, or MLX's own.

The header is compiled for CUDA, and launched as the series' host code launches it.
"""

import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_xent.backends.gpu import source
from mlx_xent.compat.arithmetic import ceildiv, constant

INPUTS = {
    "cross_entropy": ["logits", "targets"],
    "cross_entropy_vjp": ["logits", "targets", "loss", "cotangent"],
}
ATTRIBUTES = {
    "threadgroup_position_in_grid": "group",
    "thread_position_in_threadgroup": "threadIdx.x",
    "threads_per_threadgroup": "threads",
    "thread_index_in_simdgroup": "threadIdx.x % 32",
    "simdgroup_index_in_threadgroup": "threadIdx.x / 32",
}

MLX_HEADER = "mlx/backend/metal/kernels/cross_entropy.h"

# What MLX's own header takes from the headers around it. A bare log is at best the fast one.
MLX_UTILS = """
template <typename T> struct Limits {
  static constexpr T min = -cuda::std::numeric_limits<T>::infinity();
  static constexpr T finite_min = cuda::std::numeric_limits<T>::lowest();
};
inline uint ceildiv(uint a, uint b) { return (a + b - 1) / b; }
#define log __logf
"""


# A custom kernel has outputs of its own, so one launch stands in for the host code's dispatches.
# The threadgroup after the first dispatch's is the second, with its offsets and its size.
BODY = """
bool is_second = blockIdx.x == sizes[1];
uint group = is_second ? 0 : blockIdx.x;
uint threads = is_second ? sizes[3] : blockDim.x;
size_t row = is_second ? sizes[2] : 0;
if (threadIdx.x < threads) ::{name}<T>({arguments});
"""


class Dispatch(NamedTuple):
    first_row: int
    groups: int
    threads: int


def dispatches(rows: int, row_bytes: int, limit: int = 512) -> list[Dispatch]:
    """As in cross_entropy.cpp, for up to 2**22 rows. tests/series/test_host.py holds them equal."""
    team = ceildiv(row_bytes, 64)
    if team > 32:
        return [Dispatch(0, rows, min(32 * ceildiv(team, 32), limit))]
    team = 1 << (team - 1).bit_length()
    threads = min(128, limit)
    groups, left = divmod(rows, threads // team)
    both = Dispatch(0, groups, threads), Dispatch(rows - left, min(left, 1), left * team)
    return [dispatch for dispatch in both if dispatch.groups]


def mlx_header(include: Path) -> str:
    """The Metal kernels of MLX 0.32.3 or later, from the include folder of its wheel."""
    header = include / MLX_HEADER
    defines = header.with_name("defines.h").read_text("utf-8")
    (n_reads,) = re.findall(r"CROSS_ENTROPY_N_READS = \d+;", defines)
    return f"constexpr int {n_reads}{MLX_UTILS}{header.read_text('utf-8')}"


class Kernels:
    """The two kernels of a header. `threads` gives each row a threadgroup, by kernel name."""

    def __init__(self, header: str) -> None:
        self.header = header
        self.threads: dict[str, int] = {}
        self.built: dict[str, Any] = {}
        self.loss: Any = mx.custom_function(self.forward)
        self.loss.vjp(self.backward)

    def cuda(self, name: str) -> tuple[str, str]:
        """The header and the body of a kernel for `mx.fast.cuda_kernel`."""
        parameters = self.header.split(f"void {name}(")[1].split("{")[0]
        places = [ATTRIBUTES[word] for word in re.findall(r"\[\[(\w+)\]\]", parameters)]
        wide = ["logits", "out"] if name == "cross_entropy_vjp" else ["logits"]
        pointers = [f"{x} + row{' * sizes[0]' * (x in wide)}" for x in [*INPUTS[name], "out"]]
        header = source.load("cuda_prelude.h") + source.to_cuda(self.header)
        return header, BODY.format(name=name, arguments=", ".join([*pointers, "sizes[0]", *places]))

    def launch(self, name: str, inputs: list[mx.array], like: mx.array, dtype: mx.Dtype) -> Any:
        if name not in self.built:
            header, body = self.cuda(name)
            # MLX tells kernels apart by name.
            unique = f"{name}_{zlib.crc32(header.encode()):08x}"
            self.built[name] = mx.fast.cuda_kernel(
                unique, [*INPUTS[name], "sizes"], ["out"], body, header
            )
        logits, targets = inputs[:2]
        rows, classes = targets.size, logits.shape[-1]
        plan = dispatches(rows, classes * logits.itemsize)
        if name in self.threads:
            plan = [Dispatch(0, rows, self.threads[name])]
        first, last = plan[0], plan[-1]
        sizes = classes, first.groups, last.first_row, last.threads
        return self.built[name](
            inputs=[*inputs, constant(sizes, mx.int32)],
            template=[("T", logits.dtype)],
            grid=(sum(dispatch.groups for dispatch in plan) * first.threads, 1, 1),
            threadgroup=(first.threads, 1, 1),
            output_shapes=[like.shape],
            output_dtypes=[dtype],
        )[0]

    def forward(self, logits: mx.array, targets: mx.array) -> mx.array:
        return self.launch("cross_entropy", [logits, targets], targets, mx.float32)

    def backward(
        self, primals: list[mx.array], cotangent: mx.array, loss: mx.array
    ) -> list[mx.array]:
        logits, targets = primals
        grad = self.launch("cross_entropy_vjp", [*primals, loss, cotangent], logits, logits.dtype)
        return [grad, mx.zeros_like(targets)]


cross_entropy = Kernels(source.load("cross_entropy.h")).loss
