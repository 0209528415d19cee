"""A head and its loss, compiled, forward plus backward in bfloat16, beside its peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mlx_xent.commands import head_workloads

from .support import harness

GRID = [(8192, 2048, 128256), (8192, 2304, 256000)]


def measure_mlx(
    add: Callable[..., None], shape: tuple[int, ...], work: str, chunk_mib: list[int]
) -> None:
    make_step, stored = head_workloads.head_steps(work, shape)
    add(harness.measure_mlx, stored, method="MLX matmul + fused")
    add(harness.measure_mlx, make_step(), method="mlx_xent")
    for mib in chunk_mib:
        add(harness.measure_mlx, make_step(mib << 20), method="mlx_xent", chunk_mib=mib)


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
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shapes", type=harness.parse_shape, nargs="+", default=GRID)
    parser.add_argument("--chunk-mib", type=int, nargs="*", default=[64, 128, 256, 1024])
    parser.add_argument("--mlx-only", action="store_true", help="leave out the PyTorch peers")
    args = parser.parse_args()
    results = harness.Results(args)
    for shape in args.shapes:
        for work in "trained", "frozen":
            add = partial(results.add, shape=shape, work=work)
            measure_mlx(add, shape, work, args.chunk_mib)
            if not args.mlx_only:
                measure_torch(add, shape, work == "trained")


if __name__ == "__main__":
    main()
