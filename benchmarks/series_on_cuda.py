"""A cross_entropy.h, compiled for CUDA and launched as the series' host code launches it."""

import re
import zlib
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_xent.arithmetic import ceildiv, constant
from mlx_xent.backends.gpu import source

INPUTS = {
    "cross_entropy": ["logits", "targets"],
    "cross_entropy_vjp": ["logits", "targets", "loss", "cotangent"],
}
ATTRIBUTES = {
    "threadgroup_position_in_grid": "blockIdx.x",
    "thread_position_in_threadgroup": "threadIdx.x",
    "threads_per_threadgroup": "blockDim.x",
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


def group_size(row_bytes: int) -> int:
    """As in cross_entropy.cpp. tests/series/test_host.py holds the two equal."""
    return min(32 * ceildiv(row_bytes, 32 * 64), 512)


def mlx_header(include: Path) -> str:
    """The Metal kernels of MLX 0.32.3 or later, from the include folder of its wheel."""
    header = include / MLX_HEADER
    defines = header.with_name("defines.h").read_text("utf-8")
    (n_reads,) = re.findall(r"CROSS_ENTROPY_N_READS = \d+;", defines)
    return f"constexpr int {n_reads}{MLX_UTILS}{header.read_text('utf-8')}"


class Kernels:
    """The two kernels of a header. `threads` overrides a kernel's threadgroup size, by its name."""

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
        arguments = ", ".join([*INPUTS[name], "out", "sizes[0]", *places])
        header = source.read("cuda_prelude.h") + source.to_cuda(self.header)
        return header, f"::{name}<T>({arguments});"

    def launch(self, name: str, inputs: list[mx.array], like: mx.array, dtype: mx.Dtype) -> Any:
        if name not in self.built:
            header, body = self.cuda(name)
            # MLX tells kernels apart by name.
            unique = f"{name}_{zlib.crc32(header.encode()):08x}"
            self.built[name] = mx.fast.cuda_kernel(
                unique, [*INPUTS[name], "sizes"], ["out"], body, header
            )
        logits, targets = inputs[:2]
        classes = logits.shape[-1]
        threads = self.threads.get(name) or group_size(classes * logits.itemsize)
        return self.built[name](
            inputs=[*inputs, constant((classes,), mx.int32)],
            template=[("T", logits.dtype)],
            grid=(targets.size * threads, 1, 1),
            threadgroup=(threads, 1, 1),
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


cross_entropy = Kernels(source.read("cross_entropy.h")).loss
