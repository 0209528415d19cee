"""Builds the series' kernels and launches them with a choice of threads and layout."""

import math

import numpy as np

from benchmarks.series_on_cuda import group_size
from tests.kernels.reference import dtype_of
from tests.simulator import UTILS, allocate, compile_library, jit_source
from tests.wheels import BASE_VERSION, ROOT

METAL_FILE = (ROOT / "src/mlx/backend/metal/kernels/cross_entropy.metal").read_text()
HEADER = jit_source("cross_entropy.h")
METAL_TYPES = {"float32": "float", "float16": "float16_t", "bfloat16": "bfloat16_t"}


def instantiation(name, function, *arguments):
    """What MLX's get_template_definition returns."""
    function = f"{function}<{', '.join(arguments)}>"
    return f'\ntemplate [[host_name("{name}")]] [[kernel]] decltype({function}) {function};\n'


def jit_library(function, dtype, header=HEADER):
    """The text that the JIT getter assembles. tests/series/test_host.py holds the two equal."""
    return UTILS + header + instantiation(f"{function}_{dtype}", function, METAL_TYPES[dtype])


def placed(array, offset=0):
    """A copy that begins `offset` elements past a 16 byte boundary."""
    copy = allocate(array.shape, array.dtype, offset * array.itemsize)
    copy[...] = array
    return copy


class Kernels:
    """As built with MLX `version`. `threads` defaults to what the host code would choose."""

    def __init__(self, jit=False, threads=None, header=HEADER, version=BASE_VERSION):
        self.jit, self.threads, self.header, self.version = jit, threads, header, version

    def kernel(self, function, dtype):
        source = jit_library(function, dtype, self.header) if self.jit else METAL_FILE
        return compile_library(source, self.version)[f"{function}_{dtype}"]

    def launch(self, function, arrays, only):
        logits = arrays[0]
        threads = self.threads or group_size(logits.shape[-1] * logits.itemsize)
        grid = (threads * math.prod(logits.shape[:-1]), 1, 1)
        self.kernel(function, dtype_of(logits))(arrays, grid, (threads, 1, 1), only=only)

    def forward(self, logits, targets, only=None):
        loss = allocate(targets.shape, np.float32)
        size = np.array(logits.shape[-1], np.int32)
        self.launch("cross_entropy", [logits, placed(targets), loss, size], only)
        return loss

    def backward(self, logits, targets, loss, cotangent, gradient, only=None):
        size = np.array(logits.shape[-1], np.int32)
        arrays = [logits, placed(targets), loss, placed(cotangent), gradient, size]
        self.launch("cross_entropy_vjp", arrays, only)
        return gradient

    def __call__(self, logits, targets, cotangent, donate=False, offsets=(0, 0)):
        """The loss and the gradient. `offsets` misalign the logits and the gradient."""
        logits = placed(logits, offsets[0])
        gradient = logits if donate else placed(np.zeros_like(logits), offsets[1])
        loss = self.forward(logits, targets)
        return loss, self.backward(logits, targets, loss, cotangent, gradient)
