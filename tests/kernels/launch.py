"""Builds the series' kernels and launches them with a choice of variant, threads and layout."""

import math
import re

import numpy as np

from tests.kernels.reference import dtype_of
from tests.simulator import UTILS, allocate, compile_library, jit_source
from tests.wheels import ROOT

METAL_FILE = (ROOT / "src/mlx/backend/metal/kernels/cross_entropy.metal").read_text()
HEADER = jit_source("cross_entropy.h")
BLOCK_N_READS, N_READS = map(int, re.findall(r"N_READS = (\d+)", HEADER))
METAL_TYPES = {"float32": "float", "float16": "float16_t", "bfloat16": "bfloat16_t"}


def instantiation(name, function, *arguments):
    """What MLX's get_template_definition returns."""
    function = f"{function}<{', '.join(arguments)}>"
    return f'\ntemplate [[host_name("{name}")]] [[kernel]] decltype({function}) {function};\n'


def jit_library(function, dtype, header=HEADER):
    """The text that the JIT getter assembles. tests/series/test_host.py holds the two equal."""
    block = instantiation(f"block_{function}_{dtype}", function, METAL_TYPES[dtype], "false")
    looped = instantiation(f"looped_{function}_{dtype}", function, METAL_TYPES[dtype], "true")
    return UTILS + header + block + looped


def placed(array, offset=0):
    """A copy that begins `offset` elements past a 16 byte boundary."""
    copy = allocate(array.shape, array.dtype, offset * array.itemsize)
    copy[...] = array
    return copy


class Kernels:
    """The block variant if `threads` is None and a row fits it, and otherwise the looped one."""

    def __init__(self, jit=False, threads=None, header=HEADER):
        self.jit, self.threads, self.header = jit, threads, header

    def launch(self, function, arrays, only):
        logits = arrays[0]
        dtype, size = dtype_of(logits), logits.shape[-1]
        variant, threads = "looped", self.threads or 512
        if self.threads is None and size <= 4096:
            extent = size + 16 // logits.itemsize - 1
            variant, threads = "block", 32 * math.ceil(extent / (32 * BLOCK_N_READS))
        source = jit_library(function, dtype, self.header) if self.jit else METAL_FILE
        kernel = compile_library(source)[f"{variant}_{function}_{dtype}"]
        depth, height = (1, 1, *logits.shape[:-1])[-2:]
        kernel(arrays, (threads, height, depth), (threads, 1, 1), only=only)

    def forward(self, logits, targets, only=None):
        loss = allocate(targets.shape, np.float32)
        size = np.array(logits.shape[-1], np.int32)
        self.launch("cross_entropy", [logits, placed(targets), loss, size], only)
        return loss

    def backward(self, logits, targets, loss, cotangent, gradient, only=None):
        size = np.array(logits.shape[-1], np.int32)
        stride = np.array(cotangent.size > 1, np.int32)
        arrays = [logits, placed(targets), loss, placed(cotangent), gradient, size, stride]
        self.launch("cross_entropy_vjp", arrays, only)
        return gradient

    def __call__(self, logits, targets, cotangent, donate=False, offsets=(0, 0)):
        """The loss and the gradient. `offsets` misalign the logits and the gradient."""
        logits = placed(logits, offsets[0])
        gradient = logits if donate else placed(np.zeros_like(logits), offsets[1])
        loss = self.forward(logits, targets)
        return loss, self.backward(logits, targets, loss, cotangent, gradient)
