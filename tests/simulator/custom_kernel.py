"""`mx.fast.metal_kernel`, run in the simulator."""

import ctypes
import functools

import mlx.core as mx
import numpy as np

from tests.simulator.library import allocate, compile_library, extent
from tests.simulator.source import UTILS


def to_numpy(x):
    """A view of an array's memory, strides included. bfloat16 comes as its bits."""
    return np.asarray(memoryview(x.view(mx.uint16) if x.dtype == mx.bfloat16 else x))


@functools.cache
def allocator_offset():
    """How far past a 16 byte boundary this MLX's buffers begin. Metal's begin on one."""
    return to_numpy(mx.arange(64)).ctypes.data % 16


def to_device(x, ensure_row_contiguous):
    """A copy of an input with the strides and alignment that it would have on Metal."""
    array = to_numpy(x)
    if array.size == 0 or (ensure_row_contiguous and not array.flags.c_contiguous):
        copy = allocate(array.shape, array.dtype)
        copy[...] = array
        return copy
    low, size = extent(array)
    block = allocate(size, np.uint8, (low - allocator_offset()) % 16)
    ctypes.memmove(block.ctypes.data, low, size)
    return np.ndarray(array.shape, array.dtype, block, array.ctypes.data - low, array.strides)


def generated_source(kernel, inputs, **arguments):
    """The name and source that MLX would hand to Apple's compiler. Exporting runs nothing."""
    records = []
    placeholders = [mx.zeros(x.shape, x.dtype) for x in inputs]
    mx.export_function(
        records.append, lambda *xs: kernel(inputs=list(xs), **arguments), *placeholders
    )
    (record,) = (r for r in records if r.get("name") == "CustomKernel")
    return record["arguments"][:2]


def metal_kernel(name, input_names, output_names, source, header="", ensure_row_contiguous=True):
    """Like `mx.fast.metal_kernel`, but a call evaluates its inputs and runs at once."""
    real = mx.fast.metal_kernel(
        name, input_names, output_names, source, header, ensure_row_contiguous
    )

    def call(*, inputs, output_shapes, output_dtypes, grid, threadgroup, init_value=None, **rest):
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        host_name, text = generated_source(
            real,
            inputs,
            output_shapes=output_shapes,
            output_dtypes=output_dtypes,
            grid=grid,
            threadgroup=threadgroup,
            **rest,
        )
        # As on a Mac, a warning does not stop a kernel that is compiled at run time.
        kernel = compile_library(UTILS + text, warnings=False)[host_name]

        arrays = {}
        for key, x in zip(input_names, inputs, strict=True):
            arrays[key] = array = to_device(x, ensure_row_contiguous)
            arrays[f"{key}_shape"] = np.array(array.shape, np.int32)
            arrays[f"{key}_strides"] = np.array(array.strides, np.int64) // array.itemsize
            arrays[f"{key}_ndim"] = np.array(array.ndim, np.int32)
        for key, shape, dtype in zip(output_names, output_shapes, output_dtypes, strict=True):
            fill = to_numpy(mx.array(init_value or 0).astype(dtype))
            arrays[key] = allocate(shape, fill.dtype)
            arrays[key][...] = fill

        bound = {p.index: arrays[p.name] for p in kernel.buffers}
        kernel(bound, grid, threadgroup, initialized=init_value is not None)
        outputs = [mx.array(arrays[key]) for key in output_names]
        return [
            x.view(dtype) if dtype == mx.bfloat16 else x
            for x, dtype in zip(outputs, output_dtypes, strict=True)
        ]

    return call
