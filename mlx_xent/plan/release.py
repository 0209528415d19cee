"""Takes the program's `Reduced` arrays off their passes for a moment, and puts them back.

That shows whether anything else holds those passes. It also lets a read get other values in all the
arrays that have been made from it, by a replay of the record.
"""

from collections.abc import Callable, Collection

import mlx.core as mx

from ..compat.arrays import overwrite
from ..compat.autodiff import NamedArrays
from ..compat.graph_state import is_evaluated
from ..steps import all_in_order
from .nodes import Constant, Op, RecordedRead, Source, Value
from .recording import Reduced, live_reduced_arrays, node_of, record_of, values_of


class Released:
    """The unevaluated arrays that are made from some reads, but for those that are to be `kept`.

    They hold placeholders until `restore` is called.
    """

    def __init__(self, reads: Collection[RecordedRead], kept: Collection[Reduced] = ()) -> None:
        kept_ids = {id(x) for x in kept}
        recorded = [(x, node) for x in live_reduced_arrays if (node := node_of(x))]
        order = all_in_order(node for _, node in recorded)
        self._affected: set[Value] = set()
        for node in order:
            is_of_read = isinstance(node, Source) and node.read in reads
            if is_of_read or (isinstance(node, Op) and not self._affected.isdisjoint(node.inputs)):
                self._affected.add(node)

        self._arrays = []
        for x, node in recorded:
            record = record_of(x)
            is_ours = node in self._affected and id(x) not in kept_ids
            if record is not None and is_ours and not is_evaluated(x):
                self._arrays.append((x, node, record.provenance))
        for x, node, _ in self._arrays:
            overwrite(x, mx.zeros(node.shape, node.dtype))
            x._forget()
        for node in self._affected:
            if isinstance(node, Op) and not node.is_planned_sum:
                node.array = None  # It came from a read that has joined others, and holds that one.

    def restore(self, outputs_of: Callable[[RecordedRead], NamedArrays] | None = None) -> None:
        """Give the arrays their values again: as before, or from new outputs (N, ...) of the reads.

        Those reads then leave the record. Any others can still be planned, also those behind
        the new outputs.
        """
        changed = set() if outputs_of is None else self._affected

        def has_values(node: Value) -> bool:
            return node not in changed and node.array is not None

        nodes: dict[Value, Value] = {}
        values: dict[Value, mx.array] = {}
        for node in all_in_order((node for _, node, _ in self._arrays), has_values):
            nodes[node] = node
            if has_values(node):
                values[node] = node.array
            elif isinstance(node, Source):
                assert outputs_of is not None
                outputs = outputs_of(node.read)[node.name]
                values[node] = outputs.astype(node.dtype).reshape(node.shape)
                nodes[node] = node_of(values[node]) or Constant(values[node])
                values[node] = values_of(values[node])
            else:
                values[node] = node.run(
                    [values[x] if isinstance(x, Value) else x for x in node.args]
                )
                if node in changed:
                    nodes[node] = _with_inputs(node, nodes, values[node])

        for x, node, provenance in self._arrays:
            _point_to(x, values[node], nodes[node], None if node in changed else provenance)


def _with_inputs(op: Op, nodes: dict[Value, Value], values: mx.array) -> Value:
    if all(isinstance(nodes[x], Constant) for x in op.inputs):
        return Constant(values)
    args = tuple(nodes[x] if isinstance(x, Value) else x for x in op.args)
    return Op(op.kind, op.fn, args, op.options, values)


def _point_to(x: Reduced, values: mx.array, node: Value, provenance: object) -> None:
    """Its new graph has none of the old records, so each read behind it learns of this one."""
    if isinstance(node, Constant):
        overwrite(x, values)
        return
    x._take_over(Reduced(values, node, provenance))
    for read in {each.read for each in all_in_order([node]) if isinstance(each, Source)}:
        read.later_uses.append(x._record)
