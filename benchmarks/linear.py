"""linear_cross_entropy, forward plus backward of the mean in bfloat16, beside its peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_xent

from . import harness

GRID = [(8192, 2048, 128256), (8192, 2304, 256000)]


def plain(hidden: mx.array, weight: mx.array, targets: mx.array) -> mx.array:
    return mx.fast.cross_entropy(hidden @ weight.T, targets).mean()


def measure_mlx(
    add: Callable[..., None], shape: tuple[int, ...], trainable: bool, chunk_mib: list[int]
) -> None:
    rows, size, classes = shape
    hidden = mx.random.normal((rows, size)).astype(mx.bfloat16)
    weight = (mx.random.normal((classes, size)) * size**-0.5).astype(mx.bfloat16)
    arguments = hidden, weight, mx.random.randint(0, classes, (rows,))
    mx.eval(arguments)

    def measure(loss: Callable[..., mx.array], compiled: bool, **labels: Any) -> None:
        if trainable:
            step = mx.value_and_grad(loss, argnums=(0, 1))
        else:
            step = mx.value_and_grad(lambda h, w, t: loss(h, mx.stop_gradient(w), t))
        add(
            harness.measure_mlx,
            partial(mx.compile(step) if compiled else step, *arguments),
            **labels,
        )

    ours = partial(mlx_xent.linear_cross_entropy, reduction="mean")
    for method, loss in ("MLX matmul + fused", plain), ("mlx_xent", ours):
        measure(loss, False, method=method)
        measure(loss, True, method=f"{method}, compiled")
    for mib in chunk_mib:
        chunked = partial(ours, max_logit_bytes=mib << 20)
        measure(chunked, True, method="mlx_xent, compiled", chunk_mib=mib)


def measure_torch(add: Callable[..., None], shape: tuple[int, ...], trainable: bool) -> None:
    import torch
    from cut_cross_entropy import linear_cross_entropy as cce
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    rows, size, classes = shape
    hidden = torch.randn(rows, size, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = torch.randn(classes, size, dtype=torch.bfloat16, device="cuda") * size**-0.5
    targets = torch.randint(classes, (rows,), device="cuda")
    inputs = [hidden, weight.requires_grad_()] if trainable else [hidden]

    def eager() -> Any:
        return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets)

    torch.compiler.reset()
    methods = {
        "PyTorch": eager,
        "torch.compile": torch.compile(eager, dynamic=False),
        "Liger": partial(LigerFusedLinearCrossEntropyLoss(), weight, hidden, targets),
        "Cut Cross-Entropy": partial(cce, hidden, weight, targets),
        "Cut Cross-Entropy, exact": partial(cce, hidden, weight, targets, filter_eps=None),
    }
    for method, loss in methods.items():
        add(harness.measure_torch, lambda f=loss: torch.autograd.grad(f(), inputs), method=method)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", type=harness.shape, nargs="+", default=GRID)
    parser.add_argument("--chunk-mib", type=int, nargs="*", default=[64, 128, 256, 512, 1024])
    parser.add_argument("--mlx-only", action="store_true", help="leave out the PyTorch peers")
    args = parser.parse_args()
    results = harness.Results(args)
    for shape in args.shapes:
        for trainable in True, False:
            add = partial(results.add, shape=shape, trainable=trainable)
            measure_mlx(add, shape, trainable, args.chunk_mib)
            if not args.mlx_only:
                measure_torch(add, shape, trainable)


if __name__ == "__main__":
    main()
