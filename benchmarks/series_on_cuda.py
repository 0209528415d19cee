"""The series' kernels, compiled for CUDA and launched as its host code launches them."""

import functools
from typing import Any

import mlx.core as mx

from mlx_xent.arithmetic import ceildiv, constant
from mlx_xent.backends.gpu import source

# These match cross_entropy.cpp.
LOOPED_LIMIT = 4096
LOOPED_GROUP_SIZE = 512
BLOCK_N_READS = 16

# CUDA's limit is on y and z where Metal's is on x, so the rows go along x here.
PLACE = """make_uint3(0, blockIdx.x, 0), make_uint3(1, gridDim.x, 1),
    thread_index_in_simdgroup, simdgroup_index_in_threadgroup, simdgroups_per_threadgroup"""
CALLS = {
    "cross_entropy": (["logits", "targets", "sizes"], "logits, targets, out, sizes[0]"),
    "cross_entropy_vjp": (
        ["logits", "targets", "loss", "cotangent", "sizes"],
        "logits, targets, loss, cotangent, out, sizes[0], sizes[1]",
    ),
}


@functools.cache
def kernel(name: str) -> Any:
    inputs, arguments = CALLS[name]
    return mx.fast.cuda_kernel(
        name=f"series_{name}",
        input_names=inputs,
        output_names=["out"],
        header=source.read("cuda_prelude.h") + source.to_cuda(source.read("cross_entropy.h")),
        source=f"::{name}<T, LOOPED>({arguments}, {PLACE});",
    )


def launch(name: str, inputs: list[mx.array], shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    logits, targets = inputs[:2]
    classes = logits.shape[-1]
    looped = classes > LOOPED_LIMIT
    extent = classes + 16 // logits.itemsize - 1
    threads = LOOPED_GROUP_SIZE if looped else 32 * ceildiv(extent, 32 * BLOCK_N_READS)
    return kernel(name)(
        inputs=[*inputs, constant((classes, 1), mx.int32)],
        template=[("T", logits.dtype), ("LOOPED", looped)],
        grid=(targets.size * threads, 1, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[shape],
        output_dtypes=[dtype],
    )[0]


def forward(logits: mx.array, targets: mx.array) -> mx.array:
    return launch("cross_entropy", [logits, targets], targets.shape, mx.float32)


def backward(primals: list[mx.array], cotangent: mx.array, loss: mx.array) -> list[mx.array]:
    logits, targets = primals
    grad = launch("cross_entropy_vjp", [*primals, loss, cotangent], logits.shape, logits.dtype)
    return [grad, mx.zeros_like(targets)]


cross_entropy: Any = mx.custom_function(forward)
cross_entropy.vjp(backward)
