"""Builds the series' kernels and launches them with a choice of threads and layout."""

import numpy as np

from benchmarks.support.series_kernels import Dispatch, dispatches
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
    """As built with MLX `version`, and launched as the host code would under a thread `limit`.

    `threads` gives each row a threadgroup of that size instead.
    """

    def __init__(self, jit=False, limit=512, threads=None, header=HEADER, version=BASE_VERSION):
        self.jit, self.limit, self.threads = jit, limit, threads
        self.header, self.version = header, version

    def kernel(self, function, dtype):
        source = jit_library(function, dtype, self.header) if self.jit else METAL_FILE
        return compile_library(source, self.version)[f"{function}_{dtype}"]

    def launch(self, function, arrays, only):
        """`arrays` have a row per row. `only` runs the one threadgroup that holds that row."""
        rows, size = arrays[0].shape
        plan = dispatches(rows, size * arrays[0].itemsize, self.limit)
        plan = [Dispatch(0, rows, self.threads)] if self.threads else plan
        ends = [dispatch.first_row for dispatch in plan[1:]] + [rows]
        for (first, groups, threads), end in zip(plan, ends, strict=True):
            chosen = only and [((only - first) * groups // (end - first), 0, 0)]
            bound = [x[first:end] for x in arrays] + [np.array(size, np.int32)]
            kernel = self.kernel(function, dtype_of(arrays[0]))
            kernel(bound, (groups * threads, 1, 1), (threads, 1, 1), only=chosen)

    def forward(self, logits, targets, only=None):
        loss = allocate(targets.shape, np.float32)
        self.launch("cross_entropy", [logits, placed(targets), loss], only)
        return loss

    def backward(self, logits, targets, loss, cotangent, gradient, only=None):
        arrays = [logits, placed(targets), loss, placed(cotangent), gradient]
        self.launch("cross_entropy_vjp", arrays, only)
        return gradient

    def __call__(self, logits, targets, cotangent, donate=False, offsets=(0, 0)):
        """The loss and the gradient. `offsets` misalign the logits and the gradient."""
        logits = placed(logits, offsets[0])
        gradient = logits if donate else placed(np.zeros_like(logits), offsets[1])
        loss = self.forward(logits, targets)
        return loss, self.backward(logits, targets, loss, cotangent, gradient)
