"""Takes the program's `Reduced` arrays off their passes for a moment, and puts them back.

That shows whether anything else holds those passes. It also lets a read get other values in all the
arrays that have been made from it, by a replay of the record.
"""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import mlx.core as mx

from ..compat.arrays import overwrite
from ..compat.autodiff import NamedArrays
from ..steps import all_in_order
from .nodes import Constant, Op, RecordedRead, Source, Value, nodes_made_from, reads_behind
from .recording import Reduced, arrays_made_from, node_of, record_of, values_of

T = TypeVar("T")


class Released:
    """Some arrays that have nodes, with all that it takes to give them their values again.

    Args:
        reads: Those whose outputs may be replaced.
    """

    def __init__(self, arrays: Iterable[Reduced], reads: Collection[RecordedRead] = ()) -> None:
        records = [(x, record) for x in arrays if (record := record_of(x))]
        self._arrays = [(x, each.node, each.provenance) for x, each in records if each.node]
        self._affected = set(nodes_made_from(reads))

    @staticmethod
    def of_reads(reads: Collection[RecordedRead], kept: Collection[Reduced] = ()) -> "Released":
        """Take all that the program has made from these reads, but for the arrays to be `kept`."""
        kept_ids = {id(x) for x in kept}
        return Released([x for x in arrays_made_from(reads) if id(x) not in kept_ids], reads)

    def meanwhile(self, action: Callable[[], T]) -> T:
        """Put placeholders into the arrays and call `action`, which has to give them values again.

        If it raises, as at Ctrl-C, they get their old values. This is no context manager, since an
        interrupt may come between a `with` statement and its `__exit__`.
        """
        try:
            for x, node, _ in self._arrays:
                overwrite(x, mx.zeros(node.shape, node.dtype))
                x._forget()
            for node in self._affected:
                if isinstance(node, Op) and not node.is_planned_sum:
                    node.array = None  # It came from a read that has joined others, and holds that.
            return action()
        except BaseException:
            self.restore()
            raise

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
    for read in reads_behind([node]):
        read.later_uses.append(x._record)
