"""Divergences and token statistics, forward plus backward of the mean, beside their peers.

A shape is rows x classes for stored logits, or rows x hidden size x classes for frozen heads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_xent import Logits, cross_entropy, js_div, kl_div, token_stats

from .support import harness
from .support.baselines import copy

GRID = [(8192, 2048, 128256), (4096, 128256)]
ENTROPY_BONUS = 0.01


def plain_kl(student: mx.array, teacher: mx.array, _: mx.array) -> mx.array:
    log_q, log_p = (nn.log_softmax(z.astype(mx.float32)) for z in (student, teacher))
    return (mx.exp(log_p) * (log_p - log_q)).sum(-1).mean()


def token_stats_loss(logits: Any, _: Any, targets: mx.array, bonus: bool) -> tuple[mx.array, ...]:
    stats: Any = token_stats(logits, targets)
    loss = -(stats.logprob + ENTROPY_BONUS * stats.entropy if bonus else stats.logprob).mean()
    return loss, stats.entropy, stats.argmax


OURS: dict[str, Callable[..., Any]] = {
    "cross_entropy": lambda student, _, targets: cross_entropy(student, targets, reduction="mean"),
    "token_stats": partial(token_stats_loss, bonus=False),
    "token_stats, entropy bonus": partial(token_stats_loss, bonus=True),
    "kl_div": lambda student, teacher, _: kl_div(student, teacher, reduction="mean"),
    "js_div": lambda student, teacher, _: js_div(student, teacher, reduction="mean"),
}


def measure_stored(add: Callable[..., None], shape: tuple[int, ...]) -> None:
    student, teacher = (mx.random.normal(shape).astype(mx.bfloat16) for _ in range(2))
    arguments = student, teacher, mx.random.randint(0, shape[1], shape[:1])
    mx.eval(arguments)
    add(harness.measure_mlx, partial(copy, student), method="copy")
    for method, loss in (OURS | {"KL in MLX ops": plain_kl}).items():
        step = mx.compile(mx.value_and_grad(loss))
        add(harness.measure_mlx, partial(step, *arguments), method=method)


def measure_heads(add: Callable[..., None], shape: tuple[int, ...], chunk_mib: list[int]) -> None:
    rows, size, classes = shape
    hidden = [mx.random.normal((rows, size)).astype(mx.bfloat16) for _ in range(2)]
    heads = [nn.Linear(size, classes, bias=False).freeze() for _ in range(2)]
    for head in heads:
        head.weight = (mx.random.normal((classes, size)) * size**-0.5).astype(mx.bfloat16)
    targets = mx.random.randint(0, classes, (rows,))
    mx.eval(hidden, [head.weight for head in heads], targets)

    def measure(loss: Callable[..., Any], project: Callable[..., Any], **labels: Any) -> None:
        def function(*hidden: mx.array) -> Any:
            return loss(*map(project, hidden, heads), targets)

        add(
            harness.measure_mlx, partial(mx.compile(mx.value_and_grad(function)), *hidden), **labels
        )

    def matmuls() -> tuple[mx.array, mx.array]:
        return heads[0](hidden[0]) @ heads[0].weight, heads[1](hidden[1])

    add(harness.measure_mlx, matmuls, method="the three matmuls alone")
    for method, loss in OURS.items():
        measure(loss, Logits, method=method)
    for mib in chunk_mib:
        chunked = partial(Logits, max_logit_bytes=mib << 20)
        measure(OURS["kl_div"], chunked, method="kl_div", chunk_mib=mib)
    measure(plain_kl, lambda x, head: head(x), method="KL in MLX ops")


def measure_torch(add: Callable[..., None], shape: tuple[int, ...]) -> None:
    import torch

    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda" if harness.ON_GPU else "cpu")
    student, teacher = normal(shape[:2]).requires_grad_(), normal(shape[:2])
    heads = [normal(shape[2], shape[1]) * shape[1] ** -0.5 for _ in range(2) if len(shape) == 3]
    targets = torch.randint(shape[-1], shape[:1], device=student.device)

    def log_softmax(x: Any, side: int) -> Any:
        return (x @ heads[side].T if heads else x).float().log_softmax(-1)

    def kl() -> tuple[Any]:
        log_q, log_p = log_softmax(student, 0), log_softmax(teacher, 1)
        return ((log_p.exp() * (log_p - log_q)).sum(-1).mean(),)

    def stats() -> tuple[Any, ...]:
        log_p = log_softmax(student, 0)
        entropy = -(log_p.exp() * log_p).sum(-1).detach()
        return -log_p.gather(-1, targets[:, None]).mean(), entropy, log_p.argmax(-1)

    torch.compiler.reset()
    methods = {
        "KL, torch.compile": torch.compile(kl, dynamic=False),
        "token_stats, torch.compile": torch.compile(stats, dynamic=False),
    }
    if heads and harness.ON_GPU:
        from liger_kernel.transformers import LigerFusedLinearJSD

        liger = LigerFusedLinearJSD(jsd_beta=0.0)  # which is KL
        methods["KL, Liger"] = lambda: (liger(student, heads[0], teacher, heads[1], None),)
    for method, loss in methods.items():
        add(
            harness.measure_torch,
            lambda f=loss: torch.autograd.grad(f()[0], student),
            method=method,
        )


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shapes", type=harness.parse_shape, nargs="+", default=GRID)
    parser.add_argument("--chunk-mib", type=int, nargs="*", default=[64, 128, 512])
    parser.add_argument("--mlx-only", action="store_true", help="leave out the PyTorch peers")
    args = parser.parse_args()
    results = harness.Results(args)
    for shape in args.shapes:
        add = partial(results.add, shape=shape)
        if len(shape) == 2:
            measure_stored(add, shape)
        else:
            measure_heads(add, shape, args.chunk_mib)
        mx.clear_cache()
        if not args.mlx_only:
            measure_torch(add, shape)


if __name__ == "__main__":
    main()
