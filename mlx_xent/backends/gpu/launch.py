"""One launcher for Metal and CUDA. A kernel is specialised by the arguments it is given."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from ...compat.arithmetic import constant
from . import source
from .plan import THREADS

Inputs = dict[str, mx.array]
Outputs = dict[str, tuple[tuple[int, ...], mx.Dtype]]


class Arguments(NamedTuple):
    """What a kernel reads. The source sees each by its name, the numbers as local constants."""

    arrays: Inputs
    uints: dict[str, int]
    floats: dict[str, float]


_HEADERS = ["cross_entropy.h", "rows.h", "statistics.h", "gradient.h", "formula.h", "divergence.h"]
# The arrays whose dtypes are template arguments.
_TYPES = {"logits": "T", "probabilities": "P", "labels": "L", "student": "S", "teacher": "U"}
# The flags that tell the source which arrays it has.
_HAS = {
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
_DEFAULTS = {
    "NDIM": 0,  # the axes that number the rows
    "N_READS": 1,
    "LANES": 1,
    "SCALED": 0,
    "CAPPED": 0,
    "RAW_TARGETS": 0,
    "STATISTICS": 0,
    "ENTROPY": 0,
    "JS": 0,
    "FORMULA": 0,
    "MEAN": 0,
}


class Launcher:
    """`make_kernel` is the `mx.fast` function for Metal, or for CUDA."""

    def __init__(self, make_kernel: Callable[..., Any], for_cuda: bool) -> None:
        self._make_kernel, self._for_cuda = make_kernel, for_cuda
        self._kernel = functools.cache(self._build)

    def __call__(
        self,
        body: str,
        grid: tuple[int, int, int],
        arguments: Arguments,
        outputs: Outputs,
        **flags: int,
    ) -> list[mx.array]:
        arrays, uints, floats = arguments
        names = tuple(arrays), tuple(uints), tuple(floats), tuple(outputs)
        kernel = self._kernel(body, *names, **flags)
        return kernel(
            inputs=[
                *arrays.values(),
                constant(tuple(uints.values()), mx.uint32),
                constant(tuple(floats.values()) or (0.0,), mx.float32),
            ],
            # CUDA tells specialisations apart by their template arguments alone.
            template=[
                (key, arrays[name].dtype if name in arrays else mx.float32)
                for name, key in _TYPES.items()
            ],
            grid=grid,
            threadgroup=(THREADS, 1, 1),
            output_shapes=[shape for shape, _ in outputs.values()],
            output_dtypes=[dtype for _, dtype in outputs.values()],
        )

    def _build(self, body: str, *names: tuple[str, ...], **flags: int) -> Any:
        arrays, uints, floats, outputs = names
        present = {flag: name in arrays + outputs for flag, name in _HAS.items()}
        flags = {"THREADS": THREADS} | _DEFAULTS | present | flags
        header = "".join(f"#define {flag} {int(value)}\n" for flag, value in flags.items())
        header += "".join(map(source.read, _HEADERS))
        text = "".join(f"const uint {name} = uints[{i}];\n" for i, name in enumerate(uints))
        text += "".join(f"const float {name} = floats[{i}];\n" for i, name in enumerate(floats))
        text += source.read(body)
        if self._for_cuda:
            header = source.read("cuda_prelude.h") + source.to_cuda(header)
            text = source.to_cuda(text)
        return self._make_kernel(
            name=f"xent_{zlib.crc32(repr((header, text, names)).encode()):08x}",
            input_names=(*arrays, "uints", "floats"),
            output_names=outputs,
            source=text,
            header=header,
            ensure_row_contiguous=False,
        )
