"""The GPU back end. Its kernels are written in Metal, and a prelude compiles them for CUDA too.

`backend.py` picks the kernels for each step, `plan.py` deals the rows to threads, `launch.py`
specialises a kernel and runs it, and `trials.py` tests the kernels before their first use.
"""

import mlx.core as mx

from .backend import GPU
from .trials import run_trials, trials_of_every_file, trials_of_remaining_branches

__all__ = ["GPU", "load"]


def load() -> GPU:
    """Return the back end for this machine's GPU, or raise a RuntimeError that says why not."""
    try:
        if mx.metal.is_available():
            gpu = GPU("metal", mx.fast.metal_kernel)
            run_trials([*trials_of_every_file(gpu), *trials_of_remaining_branches(gpu)])
        else:
            # CUDA gets fewer trials: NVRTC takes seconds for a kernel, and unlike Apple's compiler
            # it has been tested on this source.
            gpu = GPU("cuda", mx.fast.cuda_kernel)
            run_trials(trials_of_every_file(gpu))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise RuntimeError(f"the GPU kernels do not run on this MLX: {error}") from error
    return gpu
