"""Puts each head's totals into words."""

import functools
from collections import defaultdict

import mlx.core as mx

from . import ledger
from .usage import HeadStats, Omission, StoringOp, Usage, every_head

PREFIX = "mlx_xent: "

_NO_HEAD = [
    "no head was found, so nothing was saved. Among the causes:",
    "  The last layer's output size is not the vocabulary's. Give that size with --classes.",
    "  The work is in a child process. Call mlx_xent.enable() there.",
    "  The step was compiled and run before enable(). Call that first.",
]

# With MLX 0.32.2 on a Python before 3.12, the hooks cannot tell these two causes apart.
_NO_USE = (
    "nothing that was computed from its logits was evaluated, "
    "except perhaps in a step that was compiled before enable()."
)

_EVALUATING = "Evaluate only results that have a few numbers for each row."
_MOVING_AXES = "Keep the classes on the last axis until you have reduced them."
_JOINING = "Take the loss of each part, and join those."
_COMPARING = "Take the threshold from the same logits, and do not evaluate it first."
_HINTS = {
    **dict.fromkeys(["eval", "async_eval", "tolist", "__repr__"], _EVALUATING),
    **dict.fromkeys(["transpose", "swapaxes", "moveaxis", "T"], _MOVING_AXES),
    **dict.fromkeys(["concatenate", "stack"], _JOINING),
    **dict.fromkeys(["__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"], _COMPARING),
    "categorical": "Select the positions first, as in logits[:, -1].",
}
_ANY_OP = "If it treats each row on its own, mlx_xent.map_logits can run it by chunks."
_UNSEEN_OP = "NumPy, a custom kernel or a transform may have taken them."


def report() -> str:
    """Return what each head has cost under `enable()`, and MLX's peak memory, as `run` prints it.

    Example:
        >>> print(mlx_xent.report())
    """
    return as_text([*lines_of_heads(), peak_memory(mx.get_peak_memory())])


def as_text(lines: list[str]) -> str:
    return "\n".join(PREFIX + line for line in lines)


def lines_of_heads(has_failed: bool = False) -> list[str]:
    """Heads of one size that are called from one line share their lines.

    If a program `has_failed` before it has called a head, its own error is the cause to show.
    """
    ledger.settle_all()
    alike: dict[object, list[HeadStats]] = defaultdict(list)
    for head in every_head:
        alike[head.hidden_size, head.classes, head.place].append(head)
    lines = [line for heads in alike.values() for line in _lines_of(heads)]
    return lines if lines or has_failed else _NO_HEAD


def peak_memory(n_bytes: int) -> str:
    return f"peak memory {_size(n_bytes)}."


def _lines_of(heads: list[HeadStats]) -> list[str]:
    first = heads[0]
    noun = "head" if len(heads) == 1 else f"{len(heads)} heads"
    title = f"{noun} of {first.hidden_size} x {first.classes} classes, called at {first.place}"
    usage = functools.reduce(Usage.plus, (head.usage for head in heads))
    omitted = {why: max(head.omitted.get(why, 0) for head in heads) for why in Omission}

    lines = [*_lines_of_logits(usage), _line_of_work(usage)] if usage.stock_rows else []
    which = "other calls" if lines else "its calls"
    lines += [_line_of_omission(why, which, size) for why, size in omitted.items() if size]
    return [title, *(f"  {line}" for line in lines or [_NO_USE])]


def _lines_of_logits(usage: Usage) -> list[str]:
    whole, stored = _size(usage.whole_bytes), _size(usage.stored_bytes)
    op = usage.storing_op
    culprit = "an unknown op" if op is None else f"{op.name} at {op.place}"
    if usage.stored_bytes >= usage.whole_bytes:
        return [f"logits: STORED, all {stored}, by {culprit}", _hint(op)]
    if 2 * usage.stored_bytes >= usage.whole_bytes:
        return [f"logits: STORED, {stored} of {whole}, by {culprit}", _hint(op)]
    if 2 * usage.result_bytes >= usage.whole_bytes:
        size = _size(usage.result_bytes)
        return [f"logits: STORED in parts; results with many classes took {size} of {whole}"]
    if usage.stored_bytes:
        return [f"logits: only {stored} of {whole} were stored, by {culprit}"]
    if usage.chunk_bytes >= usage.whole_bytes:
        hint = "hint: A smaller --max-logit-bytes trades time for memory."
        return [f"logits: all {whole} fit in one chunk, so they were in memory at once", hint]
    chunk = _size(usage.chunk_bytes)
    return [f"logits: not stored; they would have taken {whole}, and a chunk took {chunk}"]


def _hint(op: StoringOp | None) -> str:
    return "hint: " + (_UNSEEN_OP if op is None else _HINTS.get(op.name.split(".")[-1], _ANY_OP))


def _line_of_work(usage: Usage) -> str:
    rows = f"rows projected: {usage.rows / usage.stock_rows:.0%}"
    if usage.has_unknown_work:
        return f"{rows}; matmul work: unknown"
    return f"{rows}; matmul work: {usage.work / usage.stock_work:.2f} times stock MLX's"


def _line_of_omission(why: Omission, which: str, n_bytes: int) -> str:
    calls = f"{which}, with logits of up to {_size(n_bytes)},"
    if why is Omission.SMALL:
        return f"{calls} were too small to gain anything, and were left to MLX."
    if why is Omission.PLAIN:
        return (
            f"{calls} were left to MLX: they were compiled before enable(), or ran under vmap, "
            "jvp, an export, a shapeless trace or a second derivative. With MLX 0.32.2 on a "
            "Python before 3.12, a checkpoint has the same effect."
        )
    return (
        f"what {calls} stored and cost is unknown: they were compiled before enable(), "
        "or by MLX 0.32.2 on a Python before 3.12."
    )


def _size(n_bytes: int) -> str:
    if n_bytes >= 2**30:
        return f"{n_bytes / 2**30:.2f} GiB"
    return f"{n_bytes / 2**20:.1f} MiB" if n_bytes >= 2**17 else f"{n_bytes / 2**10:.1f} KiB"
