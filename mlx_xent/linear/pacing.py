"""All that leans on MLX's scheduler. tests/package/test_memory.py fails if that changes."""

import mlx.core as mx

# MLX stops encoding while more than 10 tasks are unfinished. A CPU stream counts a task
# for every 10 dispatches, and an op with a kernel dispatches twice.
_FILLER_OPS = 60


def after(arrays: list[mx.array], finished: list[mx.array]) -> list[mx.array]:
    """`arrays`, such that what uses them is allocated only once `finished` is computed.

    A dependency alone orders the work but not the memory. MLX allocates an op's output
    when it encodes the op, many ops ahead of the device, and frees the inputs once the
    device is done. So queue enough tiny CPU ops behind `finished` to make the host wait.
    """
    token = mx.depends(mx.zeros((1,), mx.uint8), finished)
    for _ in range(_FILLER_OPS):
        token = mx.cumsum(token, 0, stream=mx.cpu)  # an op that mx.compile does not fuse
    return mx.depends(arrays, token)
