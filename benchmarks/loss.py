"""cross_entropy, forward plus backward of the mean, beside its peers on the default device.

With options, each method has label smoothing, class weights, z-loss and a tenth of the
labels ignored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_xent

from .support import harness
from .support.baselines import copy, unfused_cross_entropy

GRID = [(4096, 128256), (8192, 32000), (65536, 1000), (262144, 10), (8, 262144)]
SMOOTHING, Z_LOSS = 0.1, 1e-4


def targets_and_weights(shape: tuple[int, ...], options: bool) -> tuple[Any, Any]:
    """Return the targets and the class weights, which are the same for every method."""
    rng = np.random.default_rng(0)
    targets = rng.integers(shape[1], size=shape[0], dtype=np.int32)
    if options:
        targets[5::10] = -100
    return targets, rng.uniform(0.5, 2, shape[1]).astype(np.float32)


def composed_with_options(logits: mx.array, targets: mx.array, weights: mx.array) -> mx.array:
    """What an MLX user writes for the options, since no fused kernel has them."""
    counts, targets = targets >= 0, mx.maximum(targets, 0)
    logits = logits.astype(mx.float32)
    lse = mx.logsumexp(logits, -1)
    nll = lse - mx.take_along_axis(logits, targets[:, None], -1)[:, 0]
    spread = lse * weights.mean() - (logits * weights).mean(-1)
    loss = (1 - SMOOTHING) * weights[targets] * nll + SMOOTHING * spread + Z_LOSS * lse**2
    return (loss * counts).sum() / (weights[targets] * counts).sum()


def mlx_methods(options: bool) -> dict[str, Callable[..., mx.array]]:
    ours = partial(mlx_xent.cross_entropy, reduction="mean")
    if options:
        ours = partial(ours, label_smoothing=SMOOTHING, z_loss=Z_LOSS)
        return {
            "mlx_xent": lambda x, t, w: ours(x, t, class_weights=w),
            "MLX unfused": composed_with_options,
        }
    methods = {
        "mlx_xent": lambda x, t, _: ours(x, t),
        "MLX unfused": lambda x, t, _: unfused_cross_entropy(x, t).mean(),
    }
    if harness.ON_GPU:
        return methods | {"MLX fused": lambda x, t, _: mx.fast.cross_entropy(x, t).mean()}
    return methods | {"MLX nn.losses": lambda x, t, _: nn.losses.cross_entropy(x, t).mean()}


def measure_mlx(
    add: Callable[..., None], shape: tuple[int, ...], dtype: str, options: bool
) -> None:
    logits = mx.random.normal(shape).astype(getattr(mx, dtype))
    arguments = [logits, *map(mx.array, targets_and_weights(shape, options))]
    mx.eval(arguments)
    if not options:
        add(harness.measure_mlx, partial(copy, logits), method="copy")
    for method, loss in mlx_methods(options).items():
        step = mx.value_and_grad(loss)
        add(harness.measure_mlx, partial(step, *arguments), method=method)
        if harness.ON_GPU or method == "mlx_xent":
            compiled = partial(mx.compile(step), *arguments)
            add(harness.measure_mlx, compiled, method=f"{method}, compiled")


def measure_torch(
    add: Callable[..., None], shape: tuple[int, ...], dtype: str, options: bool
) -> None:
    import torch

    device = "cuda" if harness.ON_GPU else "cpu"
    logits = torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True)
    targets, weights = (torch.tensor(x, device=device) for x in targets_and_weights(shape, options))
    targets = targets.long()
    extra: dict[str, Any] = {"weight": weights, "label_smoothing": SMOOTHING} if options else {}

    def eager(x: Any) -> Any:
        x = x.float()
        loss = torch.nn.functional.cross_entropy(x, targets, **extra)
        if options:
            loss = loss + Z_LOSS * (x.logsumexp(-1).square() * (targets >= 0)).mean()
        return loss

    torch.compiler.reset()
    methods = {"PyTorch": eager, "torch.compile": torch.compile(eager, dynamic=False)}
    if harness.ON_GPU:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        liger = LigerCrossEntropyLoss(**extra, lse_square_scale=Z_LOSS * options)
        methods["Liger"] = lambda x: liger(x, targets)
    for method, loss in methods.items():
        add(
            harness.measure_torch,
            lambda f=loss: torch.autograd.grad(f(logits), logits),
            method=method,
        )


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shapes", type=harness.parse_shape, nargs="+", default=GRID)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--mlx-only", action="store_true", help="leave out the PyTorch peers")
    args = parser.parse_args()
    results = harness.Results(args)
    for shape in args.shapes:
        for dtype in args.dtypes:
            for options in False, True:
                add = partial(results.add, shape=shape, dtype=dtype, options=options)
                measure_mlx(add, shape, dtype, options)
                if not args.mlx_only:
                    measure_torch(add, shape, dtype, options)


if __name__ == "__main__":
    main()
