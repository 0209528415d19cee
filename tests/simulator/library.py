"""Compiles Metal source for the host and launches its kernels on numpy arrays."""

import ctypes
import functools
import math
import platform

import numpy as np

from tests import wheels
from tests.simulator import source, strict
from tests.simulator.toolchain import HERE, ZIG, CompileError, cached, clang, link, run, target

MAX_THREADS = 1024

FLAGS = [
    *("-c", "-w", "-O1", "-fPIC", "-fno-stack-protector", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno"),
    *("-Xclang", "-ffloat16-excess-precision=none", "-Xclang", "-fbfloat16-excess-precision=none"),
    "-fvisibility=hidden",  # or macOS would merge the templates of different libraries
    "-fsanitize=thread,alignment,array-bounds",
    "-fno-sanitize-thread-func-entry-exit",
    *("-mllvm", "-tsan-instrument-read-before-write"),
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
]


class Fault(Exception):
    """A launch did something that is undefined or refused on a GPU."""


class Buffer(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("item_size", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
        ("initialized", ctypes.c_bool),
        ("must_write", ctypes.c_bool),
    ]


class Launch(ctypes.Structure):
    _fields_ = [
        ("kernel", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(Buffer)),
        ("n_buffers", ctypes.c_size_t),
        ("grid", ctypes.c_uint32 * 3),
        ("group_size", ctypes.c_uint32 * 3),
        ("chosen", ctypes.c_void_p),
        ("n_chosen", ctypes.c_size_t),
    ]


@functools.cache
def recipe():
    """The simulator's own code, on which everything that it builds depends."""
    names = ["library.py", "source.py", "strict.py", "toolchain.py", "include/entry.h"]
    return "".join((HERE / name).read_text() for name in names)


def build_runtime(path):
    flags = ["-c", "-O2", "-fPIC", "-mcpu=baseline", "-U_FORTIFY_SOURCE", "-Wall", "-Werror"]
    run(ZIG, "cc", *target(), *flags, HERE / "runtime.c", "-o", path.with_suffix(".o"))
    link(path.with_suffix(".o"), path)


@functools.cache
def runtime():
    path = cached("runtime.so", [recipe(), (HERE / "runtime.c").read_text()], build_runtime)
    # PyDLL holds the GIL, which guards the runtime's global state.
    library = ctypes.PyDLL(str(path), ctypes.RTLD_GLOBAL)
    library.sim_launch.restype = ctypes.c_char_p
    return library


def allocate(shape, dtype, offset=0):
    """An array that begins `offset` bytes past a 16 byte boundary."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    # The margins keep a small overrun from landing in another buffer.
    block = np.empty(size + 512, np.uint8)
    start = 256 - block.ctypes.data % 16 + offset
    return block[start : start + size].view(dtype).reshape(shape)


def extent(array):
    """The address of an array's lowest element and the bytes to the end of its highest."""
    if array.size == 0:
        return array.ctypes.data, 0
    spans = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = sum(span for span in spans if span < 0)
    return array.ctypes.data + low, sum(map(abs, spans)) + array.itemsize


class Kernel:
    def __init__(self, name, signature, function):
        self.name = name
        self.buffers = signature.buffers
        self.function = function

    def __call__(self, arrays, grid, threadgroup, *, initialized=False, only=None):
        """Launches `grid` threads, as dispatchThreads does, and raises Fault on any fault.

        `arrays` is a list or a dict by buffer index. Outputs must be written in full unless
        they are `initialized`, or `only` lists the positions of the threadgroups to run.
        """
        arrays = arrays if isinstance(arrays, dict) else dict(enumerate(arrays))
        indices = sorted(p.index for p in self.buffers)
        if sorted(arrays) != indices:
            raise Fault(f"{self.name}: takes buffers {indices} but got {sorted(arrays)}")
        if not 0 < math.prod(threadgroup) <= MAX_THREADS or max(grid) >= 2**32:
            raise Fault(f"{self.name}: cannot launch grid {grid} in threadgroups of {threadgroup}")

        inputs = [arrays[p.index] for p in self.buffers if not p.writable]
        buffers = (Buffer * len(self.buffers))()
        for i, p in enumerate(self.buffers):
            array = arrays[p.index]
            low, size = extent(array)
            filled = initialized or any(np.may_share_memory(array, x) for x in inputs)
            must_write = p.writable and not initialized and only is None
            buffers[i] = Buffer(
                p.name.encode(), low, size, array.itemsize, p.writable, filled, must_write
            )
        pointers = (ctypes.c_void_p * len(buffers))(
            *(arrays[p.index].ctypes.data for p in self.buffers)
        )

        kernel = ctypes.cast(self.function, ctypes.c_void_p)
        launch = Launch(kernel, buffers, len(buffers), tuple(grid), tuple(threadgroup))
        if only is not None:
            chosen = np.array(only, np.uint32).reshape(-1, 3)
            launch.chosen, launch.n_chosen = chosen.ctypes.data, len(chosen)
        if fault := runtime().sim_launch(ctypes.byref(launch), pointers):
            raise Fault(f"{self.name}: {fault.decode()}")


def check(metal, version=wheels.BASE_VERSION, warnings=True):
    """The strict pass alone: raises CompileError where Apple's compiler would fail."""
    strict.check(source.preprocess(metal, version), warnings)


@functools.cache
def compile_library(metal, version=wheels.BASE_VERSION, warnings=True):
    """The kernels of Metal source by host name, once it has passed the strict pass.

    Includes are found in src/, then in the headers of MLX `version`.
    """
    text = source.preprocess(metal, version)
    signatures = source.signatures(text)

    def build(path):
        strict.check(text, warnings)
        clang(source.to_host(text, signatures.values()), *FLAGS, "-o", path.with_suffix(".o"))
        link(path.with_suffix(".o"), path)

    path = cached("kernels.so", [recipe(), text, str(warnings)], build)
    runtime()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(f"the simulator does not model this function: {error}") from None
    return {
        name: Kernel(name, signature, library[f"sim_kernel_{i}"])
        for i, (name, signature) in enumerate(signatures.items())
    }
