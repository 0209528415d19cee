"""A head and its loss, forward plus backward, logit-free and on stored logits."""

from functools import partial
from typing import Any

import mlx.core as mx

from mlx_xent.commands import head_workloads
from mlx_xent.loop.chunking import default_chunk_bytes

from .support import harness, openblas

# Each line of the table has one of `head_workloads.WORKLOADS`, and keywords for `rivals`.
LINES: dict[str, tuple[str, dict[str, Any]]] = {
    "frozen": ("frozen", {}),
    "frozen, not compiled": ("frozen", {"compiled": False}),
    "frozen, small chunks": ("frozen", {"share_of_chunk": 1 / 4}),
    "frozen, sparse at 1/8": ("frozen", {"sparse_gradient": 1 / 8}),
    "frozen, 75% masked": ("a quarter count", {}),
    "4-bit": ("4-bit", {}),
    "trained": ("trained", {}),
    "trained, small chunks": ("trained", {"share_of_chunk": 1 / 4}),
}


def matmuls(shape: tuple[int, ...], dtype: mx.Dtype, rows: int, is_trained: bool) -> Any:
    """Return a step of only the matmuls that any loop over chunks of `rows` rows has to do."""
    hidden = mx.random.normal(shape[:2], dtype)  # (N, H)
    weight = mx.random.normal((shape[2], shape[1]), dtype, scale=shape[1] ** -0.5)  # (V, H)
    mx.eval(hidden, weight)

    def step(hidden: mx.array, weight: mx.array) -> list[mx.array]:
        dx, dw = [], list[mx.array]()
        for x in mx.split(hidden, list(range(rows, len(hidden), rows))):
            z = x @ weight.T
            dx.append(z @ weight)
            dw = [mx.addmm(dw[0], z.T, x) if dw else z.T @ x] if is_trained else []
        return dx + dw

    return partial(mx.compile(step), hidden, weight)


def rivals(
    work: str,
    shape: tuple[int, ...],
    dtype: mx.Dtype,
    compiled: bool = True,
    share_of_chunk: float = 1,
    **options: Any,
) -> dict[str, harness.Rival]:
    make_step, stored = head_workloads.head_steps(work, shape, compiled, dtype)
    row_bytes = shape[2] * dtype.size
    size = int(share_of_chunk * (harness.chunk_bytes(shape[2]) or default_chunk_bytes(row_bytes)))
    steps = {"stored": stored, "mlx_xent": make_step(size, **options)}
    if options and not harness.ON_GPU:  # where MLX's own loss is too slow to be the rival
        steps = {"exact": make_step(size), "sparse": steps["mlx_xent"]}
    for step in steps.values():
        mx.eval(step())  # which compiles
    by_name: Any = {name: partial(harness.measure_turn, step) for name, step in steps.items()}
    if harness.ON_GPU and work in ("frozen", "trained") and compiled and not options:
        floor = partial(matmuls, shape, dtype, size // row_bytes, work == "trained")
        # Its arrays are made anew for each turn, so that they are in no other rival's peak.
        by_name["its matmuls alone"] = lambda: harness.measure_turn(floor())
    return by_name


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--shape", type=harness.parse_shape, default=(8192, 2048, 128256))
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: the setting's")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    openblas.restart_with_openblas()
    results = harness.Results(args)
    dtype = getattr(mx, args.dtype) if args.dtype else harness.head_dtype()
    for line, (work, options) in LINES.items():
        name = line + (f", {args.dtype}" if args.dtype else "")
        results.race(partial(rivals, work, args.shape, dtype, **options), name, args.rounds)


if __name__ == "__main__":
    main()
