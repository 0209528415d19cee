"""Looks at the ops behind unevaluated arrays, which MLX shows only as text for Graphviz.

The planner needs to know what a mask is made from, and whether two heads have the same weight.
Python has no handle on a node of MLX's graph, but `mx.export_to_dot` lists every op with its inputs
and outputs. See `test_a_graph_shows_the_ops_behind_an_array`.
"""

import io
import re
import threading
from collections.abc import Collection, Sequence
from typing import NamedTuple

import mlx.core as mx

# A line of the text starts an op, names one of its inputs, or names one of its outputs.
_LINE = re.compile(r'^(?:\{ \d+ \[label ="([^"]*)"|"(\w+)" -> \d+$|\d+ -> "(\w+)"$)', re.MULTILINE)

_COLLECTIVE = re.compile(r'(?:AllReduce|AllGather|ReduceScatter|Send|Recv)", shape')

# MLX walks the graph by recursion, and the usual stack overflows at a chain of 65,000 ops.
_STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()

# After these ops the elements are still in their order.
_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")


class _Op(NamedTuple):
    name: str
    inputs: list[str]


class Graph:
    """The graph of an array `x`, in which some `marked` arrays can be recognised."""

    def __init__(self, x: mx.array, marked: Sequence[mx.array] = ()) -> None:
        (self._name, *self._marked_names), text = _names_and_text([x, *marked])
        self._op_of = _parse(text)

    def op_names(self) -> set[str]:
        """Return the names of all ops that evaluating `x` would run."""
        arrays = _behind(self._op_of, [self._name])
        return {self._op_of[array].name for array in arrays if array in self._op_of}

    def has_marked(self, unless_behind: Collection[str] = ()) -> bool:
        """Whether `x` is made from a marked array, by a path that has no op with these names."""
        arrays = _behind(self._op_of, [self._name], barriers=unless_behind)
        return not arrays.isdisjoint(self._marked_names)


def has_collective(arrays: Sequence[mx.array]) -> bool:
    """Whether evaluating these arrays would exchange data with other ranks."""
    return bool(_COLLECTIVE.search(_export(*arrays)))


def are_behind(arrays: Sequence[mx.array], results: Sequence[mx.array]) -> list[bool]:
    """Return whether evaluating the results needs each array. No array may lead to another."""
    names, text = _names_and_text([*arrays, *results])
    # This is the graph of a whole training step, which is much quicker to search than to parse.
    return [f'\n"{name}" -> ' in text for name in names[: len(arrays)]]


def is_same_node(a: mx.array, b: mx.array) -> bool:
    """Whether two Python objects point to one node, which the text then gives only one name."""
    return '"a"' not in _export(a=a, b=b)


def are_surely_equal(a: mx.array, b: mx.array) -> bool:
    """Whether they are one array, or the same cast, reshape or double transpose of one."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    (left, right), text = _names_and_text([a, b])
    op_of = _parse(text)
    names: list[str] = []
    while left != right:
        if left not in op_of or right not in op_of or op_of[left].name != op_of[right].name:
            return False
        names.append(op_of[left].name)
        if not _gives_equal_arrays(names, a.shape):
            return False
        left, right = op_of[left].inputs[0], op_of[right].inputs[0]
    return True


def _gives_equal_arrays(op_names: list[str], shape: tuple[int, ...]) -> bool:
    """Whether a result's shape and dtype settle all options of these ops, which do not show."""
    others = [name for name in op_names if name != "AsType"]
    is_oblong = len(shape) == 2 and shape[0] != shape[1]
    allowed = ("Transpose",) if is_oblong and "Transpose" in others else _RESHAPES
    return op_names.count("AsType") <= 1 and all(name in allowed for name in others)


def _behind(op_of: dict[str, _Op], names: list[str], barriers: Collection[str] = ()) -> set[str]:
    """Return these arrays and all that they are made from, without passing the `barriers` ops."""
    found = set(names)
    waiting = list(names)
    while waiting:
        op = op_of.get(waiting.pop())
        if op is not None and op.name not in barriers:
            new = set(op.inputs) - found
            found |= new
            waiting += new
    return found


def _names_and_text(arrays: Sequence[mx.array]) -> tuple[list[str], str]:
    """Return the name that MLX gives each array, and the text of the ops behind them all.

    MLX takes names of our choice only as keywords, and at most 1024 of those, which is fewer than a
    large model has parameters. So the arrays become inputs of one op, which lists them in order.
    """
    # The op takes its first input's device, and only the CPU accepts every dtype.
    anchor = mx.zeros((1,), stream=mx.cpu)
    text = _export(root=mx.depends(anchor, list(arrays)))
    # An op is listed after its inputs, so the root has the last line with a label.
    root_label = text.rindex("[label")
    root_start = text.rindex("{ ", 0, root_label)
    _anchor_name, *names = _parse(text[root_start:])["root"].inputs
    return names, text[:root_start]


def _export(*arrays: mx.array, **named: mx.array) -> str:
    text = io.StringIO()
    thread = threading.Thread(target=mx.export_to_dot, args=(text, *arrays), kwargs=named)
    with _stack_size_lock:
        usual_size = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual_size)
    thread.join()
    if not text.getvalue().endswith("}"):
        raise RuntimeError("mlx_xent cannot read the graphs of this MLX.")
    return text.getvalue()


def _parse(text: str) -> dict[str, _Op]:
    """Return the op that makes each array. One that is evaluated, or a placeholder, has none."""
    op_of = {}
    op = _Op("", [])
    for name, input_name, output_name in _LINE.findall(text):
        if input_name:
            op.inputs.append(input_name)
        elif output_name:
            op_of[output_name] = op
        else:
            op = _Op(name, [])
    return op_of
