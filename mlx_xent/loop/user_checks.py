"""The checks on a row function that a user has given to `map_logits`.

We call such a function once for each chunk, inside a vjp of our own, and perhaps again in the
backward pass. Ordinary Python can make that go wrong in silence. Take this function:

    def surrogate(z):
        actions = sample(z)
        log_p = -cross_entropy(z, actions)
        return mx.exp(log_p - mx.stop_gradient(log_p))  # 1, with the gradient of log_p

A second call draws other actions, so its gradient would belong to actions that the program never
saw. If `sample` uses MLX's random state we know that while the graph is built, and
`refuse_second_draw` raises. If it uses NumPy's, comparing outputs does not help, since both calls
give 1. So `nan_if_recompute_differs` also takes the gradient twice for a few made-up rows, and the
real gradient becomes NaN if those differ.

The other two checks are about the user's own derivative, which is being traced around us.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import mlx.core as mx

from ..compat.arithmetic import is_float, nan_where
from ..compat.autodiff import Arrays, NamedArrays, float_names, named_vjp, prefixed, unprefixed
from ..compat.graph_state import compilation_disabled, is_traced, try_to_evaluate, untraced
from ..heads.float16 import largest
from .chunks import PassInputs
from .row_function import RowFunction

_TRIAL_ROWS = 16


def refuse_second_draw() -> NoReturn:
    raise ValueError(
        "The function of map_logits draws random numbers, and this gradient has to call it again, "
        "which would draw others. Draw the noise outside and pass it as a row, as in "
        "map_logits(fn, logits, noise)."
    )


def nan_if_recompute_differs(
    fn: RowFunction,
    inputs: PassInputs,
    first: NamedArrays,
    second: NamedArrays,
    cotangents: NamedArrays,
) -> mx.array:
    """Return NaN if `fn` is no longer the function that gave the `first` outputs, and else 0."""
    pairs = [(second[name], first[name]) for name in second]
    if inputs.n_rows:
        trials = [_trial_gradients(fn, inputs, cotangents) for _ in range(2)]
        pairs += zip(*trials, strict=True)
    agree = mx.stack([_is_close(*pair) for pair in pairs]).all()
    return nan_where(~agree, mx.float32)


def can_precompute(fn: RowFunction, inputs: PassInputs) -> bool:
    """Whether the first output is one float for each row, and `fn` captures nothing traced.

    Our vjp would cut a captured array out of the user's derivative. To find out, `fn` is called on
    untraced inputs: then only a capture can make its result traced. Nothing is computed.
    """
    n = inputs.chunk_size.rows
    chunks = [head.with_rows(lambda x: x[:n]).logits() for head in inputs.heads]
    logits = list(untraced(dict(enumerate(chunks))).values())
    arrays = {name: x[:n] for name, x in inputs.per_row.items()} | inputs.shared
    arrays = untraced(arrays)
    with compilation_disabled():
        value = fn.forward(logits, arrays)["value"]
    return value.ndim == 1 and is_float(value) and not is_traced(value)


@contextmanager
def inputs_stay_traced(inputs: PassInputs) -> Iterator[None]:
    """Raise if a derivative inside the user's function clears the inputs' mark of tracing.

    That matters only where an `mx.eval` can come, which would then drop their graph. The inputs are
    the outputs of one op, so any one of them tells.
    """
    arrays = inputs.heads[0].arrays if inputs.heads else inputs.per_row
    x = next(iter(arrays.values()))
    was_traced = is_traced(x)
    yield
    if was_traced and not is_traced(x) and try_to_evaluate(x):
        raise ValueError(
            "fn has a derivative or a checkpoint of its own, which captures fn's arrays. MLX could "
            "then silently lose the outer derivative. Pass them all as primals of mx.vjp or as "
            "arguments of the checkpoint, compile the step, or call fn on the logits themselves."
        )


def _trial_gradients(fn: RowFunction, inputs: PassInputs, cotangents: NamedArrays) -> Arrays:
    """Return gradients for a few rows of made-up logits, which cost no matmul."""
    n = min(_TRIAL_ROWS, inputs.chunk_size.rows, inputs.n_rows)
    rows = mx.arange(n) * inputs.n_rows // n
    logits = {}
    for i, head in enumerate(inputs.heads):
        made_up_row = mx.sin(mx.arange(head.classes)).astype(head.dtype)
        logits[i] = mx.tile(made_up_row, (n, 1))  # (n, V)
    others = {name: x[rows] for name, x in inputs.per_row.items()} | inputs.shared
    arrays = prefixed("logits", logits) | prefixed("other", others)
    ones = {name: mx.ones_like(cotangent[rows]) for name, cotangent in cotangents.items()}

    def forward(arrays: NamedArrays) -> NamedArrays:
        return fn.forward(list(unprefixed("logits", arrays).values()), unprefixed("other", arrays))

    return list(named_vjp(forward, arrays, float_names(arrays), ones).values())


def _is_close(x: mx.array, reference: mx.array) -> mx.array:
    """Whether they are equal up to rounding, which `mx.compile` may do differently each time."""
    if not is_float(reference):  # Rounding may turn a rare tie.
        return (x != reference).sum() <= reference.size // 100
    tolerance = max(1e-4, 4 * mx.finfo(reference.dtype).eps)
    is_exempt = mx.logical_or(x == reference, mx.isnan(reference))
    error = largest(mx.where(is_exempt, 0, mx.abs(x - reference)))
    return error <= tolerance * largest(mx.where(mx.isfinite(reference), reference, 0))
