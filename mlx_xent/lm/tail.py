"""What a model does to its head's output. We can take over a scale, a soft-cap and an upcast."""

import io
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from ..arguments import LARGEST

NOT_SCALE_OR_CAP = "what follows its head is not a scale or a soft-cap"
_TRACED = "what follows its head depends on its parameters or its input"
_KNOWN = {"AsType", "Broadcast", "Divide", "Multiply", "Tanh"}


class Unsure(Exception):
    """The model's logits are not known to be a head's, scaled and capped."""


class Tail(NamedTuple):
    """`softcap * tanh(scale * z / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None

    def times(self, factor: float) -> "Tail":
        tail = Tail(self.scale * factor, self.softcap and self.softcap * factor)
        if not all(1 / LARGEST < x < LARGEST for x in (tail.scale, tail.softcap or 1)):
            raise Unsure(f"its logits are scaled by {factor:g}")
        return tail


class Output(mx.array):
    """A layer's output that knows where it came from for as long as it is only scaled.

    Any other op gives a plain array, and any other assignment makes it forget.
    """

    source: Any = None
    tail = Tail()

    @staticmethod
    def of(y: mx.array, source: Any, tail: Tail = Tail()) -> "Output":  # noqa: B008
        output = Output(y)
        output.source, output.tail = source, tail
        return output

    def astype(self, dtype: mx.Dtype, *args: Any, **kwargs: Any) -> mx.array:
        y = super().astype(dtype, *args, **kwargs)
        return Output.of(y, self.source, self.tail) if _widens(self.dtype, dtype) else y


def _follow(name: str, power: int | None) -> None:
    """Give `Output` an operator that multiplies by `other ** power`, or does something else."""

    def operator(self: Output, *others: Any) -> Any:
        y, source, tail = getattr(mx.array, name)(self, *others), None, self.tail
        if power and type(others[0]) in (int, float):
            factor: Any = mx.array(others[0], self.dtype).item()  # as MLX rounds it
            if factor > 0 and 1 / LARGEST < tail.scale * factor**power < LARGEST:
                source, tail = self.source, tail.times(factor**power)
        if not name.startswith(("__i", "__set")):
            return y if source is None else Output.of(y, source, tail)
        self.source, self.tail = source, tail
        return y

    setattr(Output, name, operator)


for _name in dir(mx.array):
    if _name in ("__mul__", "__rmul__", "__imul__", "__truediv__", "__itruediv__"):
        _follow(_name, 1 if "mul" in _name else -1)
    elif _name == "__setitem__" or (_name[:3] == "__i" and hasattr(mx.array, f"__{_name[3:]}")):
        _follow(_name, None)


def read_tail(run: Callable[[mx.array], tuple[mx.array, mx.array]], dtype: mx.Dtype) -> Tail:
    """`run` broadcasts a scalar in place of the head's output. It returns that, and the logits.

    So the graph behind the logits is a few nodes, which MLX lists without evaluating them.
    """
    events, graph = list[dict[str, Any]](), io.StringIO()

    def traced(z: mx.array) -> mx.array:
        # An export leaves out what only changes gradients, such as stop_gradient.
        stand_in, result = run(z)
        mx.export_to_dot(graph, 1 * result, stand_in=stand_in)
        if others := sorted(set(re.findall(r'label ="(\w+)', graph.getvalue())) - _KNOWN):
            if others == ["Copy"]:  # in which mx.grad may wrap its arguments
                raise Unsure(_TRACED)
            raise Unsure(f"{NOT_SCALE_OR_CAP}, but has {', '.join(others[:4])}")
        if '"stand_in" ->' not in graph.getvalue():  # but a copy of it, that a trace has made
            raise Unsure("its head is inside a compiled function")
        return result

    try:
        mx.export_function(events.append, traced, mx.zeros((), dtype))
    except Unsure:
        raise
    except Exception as error:
        raise Unsure(f"a copy of it could not be traced ({error})") from error

    found = {event["type"]: event for event in events}
    values: dict[str, Any] = {name: _number(x) for name, x in found["constants"]["constants"]}
    values[found["inputs"]["inputs"][0][0]] = Tail()
    for op in (event for event in events if event["type"] == "primitive"):
        name, _, after = op["outputs"][0]
        values[name] = _apply(op["name"], [values[x[0]] for x in op["inputs"]], dtype, after)
    if not isinstance(tail := values[found["outputs"]["outputs"][0][0]], Tail):
        raise Unsure(NOT_SCALE_OR_CAP)
    return tail


def _apply(op: str, inputs: list[Any], head_dtype: mx.Dtype, dtype: mx.Dtype) -> Any:
    """One op with a result in `dtype`, on tails and numbers."""
    match op, *inputs:
        case "Broadcast", x:
            return x
        case "AsType", Tail() as tail if _widens(head_dtype, dtype):
            return tail
        case "AsType", float(x):
            return float(mx.array(x).astype(dtype).item())  # type: ignore[arg-type]
        case ("Multiply", Tail() as tail, float(x)) | ("Multiply", float(x), Tail() as tail):
            return tail.times(x)
        case "Divide", Tail() as tail, float(x):
            return tail.times(1 / x if x else math.inf)
        case "Tanh", Tail(scale, None):
            return Tail(scale, 1.0)
    raise Unsure(NOT_SCALE_OR_CAP)


def _number(x: mx.array) -> float:
    if x.size != 1:
        raise Unsure(NOT_SCALE_OR_CAP)
    try:
        mx.async_eval(x := 1 * x)  # which refuses what an enclosing transform is tracing
    except ValueError as error:
        raise Unsure(_TRACED) from error
    return float(x.item())  # type: ignore[arg-type]


def _widens(before: mx.Dtype, after: mx.Dtype) -> bool:
    return mx.issubdtype(after, mx.floating) and mx.result_type(before, after) == after
