"""Goes back to stock MLX's graph when an op is about to store most of a head's logits.

The reads so far have passes of their own, which would run the head again. So every array that the
program has of that call is made anew from the layer's own output, with each step taken once:

    loss = cross_entropy(z, t).mean()    # has a pass
    noise = unknown_op(z)                # now `loss` uses the same stored `z`

That is only done if no pass has left a trace elsewhere: in a value that has been evaluated, or in
the result of an op that we did not record. Otherwise storage.py keeps the two in agreement.
"""

import functools
from collections.abc import Collection

import mlx.core as mx

from ..compat.arrays import overwrite
from ..compat.graph_state import is_evaluated
from ..loop.backward import SelectRows
from ..loop.head_call import HeadCall, Projection
from ..plan.nodes import RecordedRead
from ..plan.recording import Reduced, arrays_made_from, reads_of_call
from ..plan.release import Released
from ..steps import Node, Step
from . import storage
from .array import Logits, has_head, refresh
from .recipe import Operand, Recipe, run_step
from .reduced import provenance_of


def before_storing(op_name: str, logits: Logits) -> None:
    """Call this before an op takes `logits` as an array."""
    refresh(logits)
    recipe = logits.recipe
    if not has_head(logits) or recipe.settings.group is not None:
        return
    if recipe.is_narrow and not _is_one_of_many_parts(recipe):
        return
    for projection in recipe.projections:
        if projection.call.head.observer is not None:
            projection.call.head.observer.note_op(op_name)
    calls = [p.call for p in recipe.projections if 2 * p.n_rows >= p.call.n_rows]
    if calls:
        _fall_back(calls)


def _is_one_of_many_parts(recipe: Recipe) -> bool:
    """Whether the program has most of the classes in slices, which would take a pass each."""
    projection = recipe.projections[0]
    recipes = [x.recipe for x in storage.live_logits]
    parts = [each for each in recipes if each.is_narrow and projection in each.projections]
    return 2 * sum(each.row_size for each in parts) > projection.call.head.classes


def _fall_back(first_calls: list[HeadCall]) -> None:
    all_logits = list(storage.live_logits)
    refresh(*all_logits)
    all_logits = list(filter(has_head, all_logits))
    calls = _connected_calls(first_calls, all_logits)
    all_logits = [x for x in all_logits if x.recipe.projections[0].call in calls]
    reads = {read for call in calls for read in reads_of_call(call)}
    for logits in all_logits:
        if logits.recipe.is_narrow:  # Its array comes from a pass, which it no longer needs.
            logits._become(logits.recipe, logits.recipe.whole_array())
    if any(map(_is_settled, calls)):
        return

    as_written = _with_recipes_as_written(reads, calls)
    stock = _StockGraph()
    if not _replace_outputs(reads, stock):
        return
    # A fused loss rounds in its own way, and these may yet be compared with the stored logits.
    for x, recipe in as_written:
        overwrite(x, stock.values(recipe.node).reshape(x.shape))
    projections = {p for logits in all_logits for p in logits.recipe.projections}
    for projection in projections:
        projection.output.array = stock.values(projection)
        # If nothing else has changed, the leases will show whether the program keeps the result.
        projection.output.is_taken = bool(reads) or len(projections) > 1
    for logits in all_logits:
        recipe = logits.recipe
        logits._become(recipe, stock.values(recipe.node).reshape(recipe.shape))
    refresh(*all_logits)


def _connected_calls(first_calls: list[HeadCall], all_logits: list[Logits]) -> Collection[HeadCall]:
    """Add the calls that share a read or a `Logits` with these, such as a teacher's."""
    of_logits = [{p.call for p in logits.recipe.projections} for logits in all_logits]
    calls = list(dict.fromkeys(first_calls))
    for call in calls:  # The list grows as the loop goes.
        of_reads = [{p.call for p in read.flat.projections} for read in reads_of_call(call)]
        together = [each for each in (*of_logits, *of_reads) if call in each]
        calls += set().union(*together).difference(calls)
    return calls


def _replace_outputs(reads: Collection[RecordedRead], stock: "_StockGraph") -> bool:
    """Give the reads outputs from the stored logits, unless an unknown op holds their passes."""
    released = Released.of_reads(reads)
    outputs_of = functools.cache(lambda read: read.of_whole_logits(stock.rows, stock.widened))

    def replace_unless_held() -> bool:
        uses = [use for read in reads for use in (*read.first_uses, *read.later_uses)]
        is_free = all(use() is None for use in uses)
        released.restore(outputs_of if is_free else None)
        return is_free

    return released.meanwhile(replace_unless_held)


def _with_recipes_as_written(
    reads: Collection[RecordedRead], calls: Collection[HeadCall]
) -> list[tuple[Reduced, Recipe]]:
    """Return the program's `Reduced` arrays of these calls whose own ops we can run again."""
    found = [(x, provenance_of(x)) for x in arrays_made_from(reads)]
    return [
        (x, provenance.recipe)
        for x, provenance in found
        if provenance and provenance.is_as_written
        if provenance.recipe.projections[0].call in calls
    ]


def _is_settled(call: HeadCall) -> bool:
    """Whether the program may have values of this call that we cannot replace."""
    projections = [p for reference in call.storage.projections if (p := reference()) is not None]
    is_partly_stored = any(map(storage.is_stored, projections))
    # Every read depends on the anchor, so that is evaluated with the first of them.
    return call.storage.has_unrecorded_reads or is_partly_stored or is_evaluated(call.anchor)


class _StockGraph:
    """The values of recipes' nodes for all their rows, as the program's own ops give them."""

    def __init__(self) -> None:
        self._values: dict[Node, mx.array] = {}
        self._rows: dict[Node, mx.array] = {}
        self._widened: dict[Node, mx.array] = {}
        self._outputs: dict[HeadCall, mx.array] = {}

    def values(self, node: Node) -> mx.array:
        """A selection of rows keeps its leading axes here, so that it stays a view."""
        if node not in self._values:
            self._values[node] = self._build(node)
        return self._values[node]

    def rows(self, node: Node) -> mx.array:
        """Return its values with one leading axis, as a step takes them."""
        if node not in self._rows:
            values = self.values(node)
            is_selection = isinstance(node, Projection) or getattr(node, "selected_from", None)
            self._rows[node] = values.reshape(-1, values.shape[-1]) if is_selection else values
        return self._rows[node]

    def widened(self, node: Node) -> mx.array:
        """Return its rows in float32. All users share the cast, so their gradients meet there."""
        if node not in self._widened:
            self._widened[node] = self.rows(node).astype(mx.float32)
        return self._widened[node]

    def _build(self, node: Node) -> mx.array:
        if isinstance(node, Projection):
            if node.call not in self._outputs:
                self._outputs[node.call] = node.call.stock_output()
            return functools.reduce(_apply, node.selections, self._outputs[node.call])
        if isinstance(node, Operand):
            values = (
                node.array if node.row_shape is None else node.array.reshape(-1, *node.row_shape)
            )
            return values.astype(node.dtype or values.dtype)
        assert isinstance(node, Step)
        if node.selected_from is not None:
            of_all_rows, selection = node.selected_from
            return selection(self.rows(of_all_rows).flatten(1))
        if node.name == "cast_float" and node.args[1] == mx.float32:
            return self.widened(node.args[0])
        return run_step(node, [self.rows(x) if isinstance(x, Node) else x for x in node.args])


def _apply(x: mx.array, selection: SelectRows) -> mx.array:
    return selection(x)
