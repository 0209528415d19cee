"""Builds and launches a kernel, on Metal or on CUDA.

A `.metal` file is the body of a kernel, and has `#if` branches for its options. The launcher
declares the arguments and defines the flags, so it builds one kernel for each combination of a
body, the names of its arguments, and its flags.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from ...compat.arithmetic import constant
from . import source
from .plan import THREADS

Inputs = dict[str, mx.array]
Outputs = dict[str, tuple[tuple[int, ...], mx.Dtype]]  # the shape and dtype of each, by name


class Arguments(NamedTuple):
    """A kernel's inputs. The source sees each by its name, and the numbers as local constants."""

    arrays: Inputs
    uints: dict[str, int]
    floats: dict[str, float]


_HEADERS = ["cross_entropy.h", "rows.h", "statistics.h", "gradient.h", "formula.h", "divergence.h"]

# The dtype of each of these arrays is a template argument, with this name in the source.
_TEMPLATE_NAMES = {
    "logits": "T",
    "probabilities": "P",
    "labels": "L",
    "student": "S",
    "teacher": "U",
}

# Each of these flags is 1 if the kernel has the input or output that it names.
_PRESENCE_FLAGS = {
    "SPREAD": "mix",
    "PROBABILITIES": "probabilities",
    "WEIGHTED": "class_weights",
    "ROW_WEIGHTS": "weights",
    "NLL": "nll",
    "LSE_SQUARED": "lse_squared",
    "LSE": "lse",
    "ENTROPY_TERM": "entropy",
    "MASKED": "mask",
    "ARGMAX": "argmax",
    "GRADIENT": "grad",
    "STUDENT_GRADIENT": "student_grad",
    "TEACHER_GRADIENT": "teacher_grad",
    "REDUCE": "summed_count",
}

# The caller sets these flags. Every kernel includes all the headers, so each needs a default.
_DEFAULT_FLAGS = {
    "NDIM": 0,  # how many axes number the rows
    "N_READS": 1,  # how many logits one vector load takes, as in MLX's own kernels
    "LANES": 1,  # how many threads share a part of a row
    "SCALED": 0,  # whether the logits have a scale
    "CAPPED": 0,  # whether they have a soft cap
    "RAW_TARGETS": 0,  # whether "labels" are the user's targets, which are yet to be checked
    "STATISTICS": 0,  # whether to compute the statistics, which are otherwise inputs
    "ENTROPY": 0,  # whether the statistics have `pz_sum`
    "JS": 0,  # whether the divergence is JS, and not KL
    "FORMULA": 0,  # whether the kernel computes the terms' coefficients from a `Formula`
    "MEAN": 0,  # whether to divide by the mean's denominator
}


class Launcher:
    """Launches kernels, and keeps each one that it has built.

    `make_kernel` is `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`.
    """

    def __init__(self, make_kernel: Callable[..., Any], for_cuda: bool) -> None:
        self._make_kernel = make_kernel
        self._for_cuda = for_cuda
        self._cached_kernel = functools.cache(self._build_kernel)

    def __call__(
        self,
        body_file: str,
        grid: tuple[int, int, int],
        arguments: Arguments,
        outputs: Outputs,
        **flags: int,
    ) -> list[mx.array]:
        """Launch the kernel whose body is in `body_file`, and return `outputs` in their order."""
        arrays, uints, floats = arguments
        kernel = self._cached_kernel(
            body_file, tuple(arrays), tuple(uints), tuple(floats), tuple(outputs), **flags
        )
        uint_values = tuple(uints.values())
        float_values = tuple(floats.values()) if floats else (0.0,)  # Never bind an empty array.
        return kernel(
            inputs=[
                *arrays.values(),
                constant(uint_values, mx.uint32),
                constant(float_values, mx.float32),
            ],
            # CUDA tells specialisations apart by their template arguments alone.
            template=[
                (template_name, arrays[name].dtype if name in arrays else mx.float32)
                for name, template_name in _TEMPLATE_NAMES.items()
            ],
            grid=grid,
            threadgroup=(THREADS, 1, 1),
            output_shapes=[shape for shape, _ in outputs.values()],
            output_dtypes=[dtype for _, dtype in outputs.values()],
        )

    def _build_kernel(
        self,
        body_file: str,
        array_names: tuple[str, ...],
        uint_names: tuple[str, ...],
        float_names: tuple[str, ...],
        output_names: tuple[str, ...],
        **flags: int,
    ) -> Any:
        """Assemble the source for these arguments and flags, and hand it to MLX."""
        present = array_names + output_names
        presence_flags = {flag: name in present for flag, name in _PRESENCE_FLAGS.items()}
        flags = {"THREADS": THREADS} | _DEFAULT_FLAGS | presence_flags | flags
        header = "".join(f"#define {flag} {int(value)}\n" for flag, value in flags.items())
        header += "".join(map(source.load, _HEADERS))

        body = _declare_constants("uint", uint_names)
        body += _declare_constants("float", float_names)
        body += source.load(body_file)
        if self._for_cuda:
            header = source.load("cuda_prelude.h") + source.to_cuda(header)
            body = source.to_cuda(body)

        # MLX caches compiled kernels by name, so each specialisation needs its own.
        names = array_names, uint_names, float_names, output_names
        checksum = zlib.crc32(repr((header, body, names)).encode())
        return self._make_kernel(
            name=f"xent_{checksum:08x}",
            input_names=(*array_names, "uints", "floats"),
            output_names=output_names,
            source=body,
            header=header,
            ensure_row_contiguous=False,
        )


def _declare_constants(c_type: str, names: tuple[str, ...]) -> str:
    """Return source lines that name each element of the input "uints" or "floats"."""
    return "".join(f"const {c_type} {name} = {c_type}s[{i}];\n" for i, name in enumerate(names))
