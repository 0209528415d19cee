"""The GPU back end: kernels in Metal, which a prelude also compiles for CUDA."""

import math

import mlx.core as mx

from ..interface import Rows, Terms
from .backend import GPU

__all__ = ["GPU", "load"]


def load() -> GPU:
    """The back end for this machine's GPU, or a RuntimeError that says why there is none."""
    try:
        if mx.metal.is_available():
            gpu = GPU("metal", mx.fast.metal_kernel)
        else:
            gpu = GPU("cuda", mx.fast.cuda_kernel)
        _try_out(gpu)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise RuntimeError(f"the GPU kernels do not run on this MLX: {error}") from error
    return gpu


def _try_out(gpu: GPU) -> None:
    """Kernels compile when they are evaluated, too late to fall back. So run one now."""
    classes = 4096
    rows = Rows(mx.zeros((1, classes)), mx.array([0]), axis=1)
    _, grad = gpu.statistics_and_gradient(rows, Terms(mx.ones(1), None, None))
    if not math.isclose(got := grad[0, 1].item(), 1 / classes, rel_tol=1e-4):  # type: ignore[arg-type]
        raise RuntimeError(f"a softmax of 1/{classes} came out as {got}")
