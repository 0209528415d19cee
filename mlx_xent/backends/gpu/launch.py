"""One launcher for Metal and CUDA."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ...arithmetic import constant
from ..interface import Rows, Statistics, Terms
from ..merge import merge
from . import source
from .plan import THREADS, Plan, plan

# Metal hands a smaller input over in constant memory, which the helpers do not read.
_MIN_DEVICE_SIZE = 8


class GPU:
    """`name` is "metal" or "cuda", and `make_kernel` the `mx.fast` function for it."""

    def __init__(self, name: str, make_kernel: Callable[..., Any]) -> None:
        self.name = name
        self._make_kernel = make_kernel
        self._kernel = functools.cache(self._build)

    def statistics(self, rows: Rows) -> Statistics:
        statistics = Statistics(*self._launch(rows, None, None))
        return merge(statistics) if _plan(rows).parts > 1 else statistics

    def gradient(self, rows: Rows, statistics: Statistics, coefficients: Terms) -> mx.array:
        return self._launch(rows, statistics, coefficients)[0]

    def statistics_and_gradient(
        self, rows: Rows, coefficients: Terms
    ) -> tuple[Statistics, mx.array]:
        """Both from one kernel, which rereads a row while it is in the cache."""
        if _plan(rows).parts > 1:
            statistics = self.statistics(rows)
            return statistics, self.gradient(rows, statistics, coefficients)
        *fields, grad = self._launch(rows, None, coefficients)
        return Statistics(*fields), grad

    def _launch(
        self, rows: Rows, statistics: Statistics | None, coefficients: Terms | None
    ) -> list[mx.array]:
        """Returns the statistics unless they are given, then the gradient if it is asked for."""
        layout = _plan(rows)
        inputs = _inputs(rows, layout, statistics, coefficients)
        outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]] = {}
        if statistics is None:
            shape = rows.labels.shape if layout.parts == 1 else (layout.parts, *rows.labels.shape)
            for field in Statistics._fields[: 3 if rows.mix is None else 5]:
                outputs[f"row_{field}"] = shape, mx.float32
        if coefficients is not None:
            outputs["grad"] = rows.logits.shape, rows.logits.dtype

        transform = rows.scale != 1, rows.softcap is not None
        kernel = self._kernel(tuple(inputs), tuple(outputs), layout.lanes, *transform)
        return kernel(
            inputs=list(inputs.values()),
            template=[
                ("T", rows.logits.dtype),
                ("P", inputs.get("probabilities", rows.logits).dtype),
                ("NDIM", inputs["labels"].ndim),
            ],
            grid=layout.grid,
            threadgroup=(THREADS, 1, 1),
            output_shapes=[shape for shape, _ in outputs.values()],
            output_dtypes=[dtype for _, dtype in outputs.values()],
        )

    def _build(
        self,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        lanes: int,
        scaled: bool,
        capped: bool,
    ) -> Any:
        flags = {
            "THREADS": THREADS,
            "LANES": lanes,
            "SCALED": scaled,
            "CAPPED": capped,
            "SPREAD": "mix" in inputs,
            "PROBABILITIES": "probabilities" in inputs,
            "WEIGHTED": "class_weights" in inputs,
            "NLL": "nll" in inputs,
            "LSE_SQUARED": "lse_squared" in inputs,
            "STATISTICS": "row_max" in outputs,
            "GRADIENT": "grad" in outputs,
        }
        header = "".join(f"#define {flag} {int(value)}\n" for flag, value in flags.items())
        header += source.read("cross_entropy.h") + source.read("rows.h")
        body = source.read("body.metal")
        if self.name == "cuda":
            header = source.read("cuda_prelude.h") + source.to_cuda(header)
            body = source.to_cuda(body)
        return self._make_kernel(
            # CUDA caches a kernel by its name alone.
            name=f"xent_{zlib.crc32((header + body).encode()):08x}",
            input_names=inputs,
            output_names=outputs,
            source=body,
            header=header,
            ensure_row_contiguous=False,
        )


def _inner(rows: Rows) -> int:
    return math.prod(rows.logits.shape[rows.axis + 1 :])


def _plan(rows: Rows) -> Plan:
    return plan(rows.labels.size, rows.logits.shape[rows.axis], _inner(rows) > 1)


def _inputs(
    rows: Rows, layout: Plan, statistics: Statistics | None, coefficients: Terms | None
) -> dict[str, mx.array]:
    """The kernel's arguments by name. Only tiny ones are copied."""
    inputs = {"labels": rows.labels}
    if statistics is not None:
        given = statistics._replace(gap=None)._asdict()
        inputs |= {f"given_{name}": x for name, x in given.items() if x is not None}
    if coefficients is not None:
        inputs |= {name: x for name, x in coefficients._asdict().items() if x is not None}
    for name, x in ("logits", rows.logits), ("probabilities", rows.probabilities):
        if x is not None:
            last = rows.axis == x.ndim - 1
            inputs[name] = _in_device_memory(x if last else mx.moveaxis(x, rows.axis, -1))
    if rows.labels.ndim == 0:
        inputs = {name: x[None] for name, x in inputs.items()}

    if rows.mix is not None:
        inputs["mix"] = rows.mix
    if rows.class_weights is not None:
        inputs["class_weights"] = _in_device_memory(rows.class_weights)
    classes = rows.logits.shape[rows.axis]
    sizes = rows.labels.size, layout.parts, layout.steps, classes, _inner(rows)
    inputs["sizes"] = constant(sizes, mx.uint32)
    inputs["scalars"] = constant((rows.scale, rows.softcap or 1.0), mx.float32)
    return inputs


def _in_device_memory(x: mx.array) -> mx.array:
    if x.size >= _MIN_DEVICE_SIZE:
        return x
    return mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _MIN_DEVICE_SIZE)])
