"""One launcher for Metal and CUDA. A kernel is specialised by the arguments it is given."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from . import source
from .plan import THREADS

Inputs = dict[str, mx.array]
Outputs = dict[str, tuple[tuple[int, ...], mx.Dtype]]

# The flags that tell the source which arguments it has.
_HAS = {
    "SPREAD": "mix",
    "PROBABILITIES": "probabilities",
    "WEIGHTED": "class_weights",
    "ROW_WEIGHTS": "weights",
    "NLL": "nll",
    "LSE_SQUARED": "lse_squared",
    "STATISTICS": "found",
    "GRADIENT": "grad",
    "REDUCE": "summed_count",
}
_DEFAULTS = {
    "N_READS": 1,
    "LANES": 1,
    "SCALED": 0,
    "CAPPED": 0,
    "RAW_TARGETS": 0,
    "FORMULA": 0,
    "MEAN": 0,
}


class Launcher:
    """`make_kernel` is the `mx.fast` function for Metal, or for CUDA."""

    def __init__(self, make_kernel: Callable[..., Any], for_cuda: bool) -> None:
        self._make_kernel, self._for_cuda = make_kernel, for_cuda
        self._kernel = functools.cache(self._build)

    def __call__(
        self, body: str, grid: tuple[int, int, int], inputs: Inputs, outputs: Outputs, **flags: int
    ) -> list[mx.array]:
        kernel = self._kernel(body, tuple(inputs), tuple(outputs), **flags)
        # CUDA tells specialisations apart by their template arguments alone.
        dtypes = {"T": "logits", "P": "probabilities", "L": "labels"}
        template: list[tuple[str, mx.Dtype | int]] = [
            (key, inputs[name].dtype if name in inputs else mx.float32)
            for key, name in dtypes.items()
        ]
        return kernel(
            inputs=list(inputs.values()),
            template=[*template, ("NDIM", inputs["labels"].ndim if "labels" in inputs else 0)],
            grid=grid,
            threadgroup=(THREADS, 1, 1),
            output_shapes=[shape for shape, _ in outputs.values()],
            output_dtypes=[dtype for _, dtype in outputs.values()],
        )

    def _build(
        self, body: str, inputs: tuple[str, ...], outputs: tuple[str, ...], **flags: int
    ) -> Any:
        present = {flag: name in inputs + outputs for flag, name in _HAS.items()}
        flags = {"THREADS": THREADS} | _DEFAULTS | present | flags
        header = "".join(f"#define {flag} {int(value)}\n" for flag, value in flags.items())
        header += "".join(
            map(
                source.read,
                ["cross_entropy.h", "rows.h", "statistics.h", "gradient.h", "formula.h"],
            )
        )
        text = source.read(body)
        if self._for_cuda:
            header = source.read("cuda_prelude.h") + source.to_cuda(header)
            text = source.to_cuda(text)
        return self._make_kernel(
            name=f"xent_{zlib.crc32(repr((header, text, inputs, outputs)).encode()):08x}",
            input_names=inputs,
            output_names=outputs,
            source=text,
            header=header,
            ensure_row_contiguous=False,
        )
