"""Finds the functions whose passes have to round exactly alike.

At a *kink*, as where `abs` gets 0 or where two classes tie for a `max`, a gradient jumps, and the
last bit of a logit decides which side is taken. A matmul rounds by its shape, so passes with
different chunks may take different sides.

Take `(z - z[:1]).abs()`, in which the whole first sequence is at the kink. The head gets one
gradient through `z`, and another through the operand `z[:1]`, from another pass. The two cancel
only if both passes take the same side.

Where an operand comes from does not show whether it repeats a logit: a copy of the weight gives the
same scores as the weight. So the passes of every read with a kink round alike, if its gradients
take more than one. `Read.passes_may_disagree` finds such a read.
"""

from collections.abc import Container, Iterable

from ..steps import Node, Step

# Any step that is not named here is taken to have a kink.
_SMOOTH_STEPS = """
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __pow__ __rpow__
    __neg__ add subtract multiply divide power negative square sqrt rsqrt reciprocal
    exp expm1 log log1p log2 log10 logaddexp sin cos tanh sigmoid erf where stop_gradient
    sum mean cumsum logsumexp softmax log_softmax gather column concatenated multi_target_logprob
    cast_float _scale_and_cap _index _assigned _look_up _reshape_rows
"""
_SMOOTH = frozenset(_SMOOTH_STEPS.split())
# The values of these steps do not jump, so they matter only if a gradient goes through them.
_CONTINUOUS = _SMOOTH | {"max", "min", "maximum", "minimum", "abs", "__abs__", "clip"}


def has_kinks(nodes: Iterable[Node], stopped: Container[Node] = ()) -> bool:
    """Whether the gradient of these nodes can jump. No gradient reaches the `stopped` ones."""
    steps = [x for x in nodes if isinstance(x, Step)]
    return any(x.name not in (_CONTINUOUS if x in stopped else _SMOOTH) for x in steps)
