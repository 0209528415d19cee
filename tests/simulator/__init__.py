"""Runs unmodified Metal kernels on the CPU, and fails on what a GPU leaves undefined."""

from tests.simulator.custom_kernel import metal_kernel
from tests.simulator.library import Fault, allocate, check, compile_library
from tests.simulator.source import UTILS, jit_source
from tests.simulator.toolchain import CompileError

__all__ = [
    "UTILS",
    "CompileError",
    "Fault",
    "allocate",
    "check",
    "compile_library",
    "jit_source",
    "metal_kernel",
]
