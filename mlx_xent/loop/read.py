"""A run of the loop as a differentiable op. Autodiff never enters the chunks.

    hidden, weight -> Source's token -> each read -> its outputs

A read's rule only notes its cotangents. The source's rule runs after them all, knows which of the
head's arrays are differentiated, and turns the notes into their gradients.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import mlx.core as mx

from ..compat import autodiff
from ..compat.arithmetic import accurate_sum, constant
from ..compat.autodiff import Arrays, Named, constants, fused, not_differentiable, tagged, untagged
from ..compat.objects import can_be_evaluated, is_traced, random_key, until_evaluated
from ..heads.head import Head
from .backward import Backward, Note, head_gradients
from .chunks import Gradients, Inputs, RowFunction, Wanted, sweep
from .stored import Storage, StoredOutput, whole_output

Pick = Callable[[mx.array], mx.array]

_FIRST_ORDER_ONLY = (
    "Logits and linear_cross_entropy support first derivatives only. For jvp, vmap or second "
    "order, store the logits: logits.array(), or cross_entropy(head(hidden), ...)."
)
_UNSUPPORTED = autodiff.unsupported(_FIRST_ORDER_ONLY)


class Watcher(Protocol):
    """Is told what becomes of a head's output."""

    def was_read(self) -> None: ...

    def was_stored(self) -> None: ...


@dataclass(frozen=True)
class _Noted:
    note: Note
    causes: Arrays


@dataclass(frozen=True, eq=False)
class Source:
    """A head with all its rows, in their leading axes, which any number of reads share."""

    head: Head
    hidden: mx.array  # as the user gave it, and the layer
    layer: Any
    is_training: bool
    watcher: Watcher | None
    token: mx.array
    # Takes a note and what its gradients depend on, and returns the cotangent for the token.
    note: Callable[[Note, Arrays], mx.array]
    storage: Storage = field(default_factory=Storage)

    @staticmethod
    def of(
        head: Head, hidden: mx.array, layer: Any, is_training: bool, watcher: Watcher | None = None
    ) -> "Source":
        # Python cannot collect a cycle through MLX's graph. So `rule` must not hold the source, nor
        # a note, whose cotangents come from the token. The token's cotangent keeps a note alive,
        # and MLX drops that even if the backward pass ends in an exception.
        notes = list["weakref.ref[_Noted]"]()

        def note(note: Note, causes: Arrays) -> mx.array:
            cotangent, noted = until_evaluated(constant((0,), mx.float32), _Noted(note, causes))
            notes.append(noted)
            return cotangent

        def rule(arrays: Named, _: Any, __: Named, wanted: set[str]) -> Named:
            taken = [noted for reference in notes if (noted := reference())]
            notes.clear()
            names = [name for name in arrays if name in wanted]
            grads = head_gradients(head.updated(constants(arrays)), [n.note for n in taken], names)
            causes = [*arrays.values(), *(x for noted in taken for x in noted.causes)]
            return not_differentiable(grads, causes, _FIRST_ORDER_ONLY)

        arrays = {name: head.arrays[name] for name in autodiff.floats(head.arrays)}
        token = {"token": constant((0,), mx.float32)}
        made = fused(lambda _: (token, ()), _UNSUPPORTED, arrays, rule, tapped=arrays)
        return Source(head, hidden, layer, is_training, watcher, made["token"], note)


@dataclass(frozen=True, eq=False)
class Projection:
    """The head's output for some of a source's rows."""

    source: Source
    n_rows: int
    picks: tuple[Pick, ...] = ()
    has_repeats: bool = False
    stored: StoredOutput = field(default_factory=StoredOutput)
    # By a key that says which rows, so that reads of the same ones are seen to be.
    _parts: MutableMapping[Any, "Projection"] = field(default_factory=weakref.WeakValueDictionary)

    def picked(
        self, pick: Pick, n_rows: int, may_repeat: bool = False, key: Any = None
    ) -> "Projection":
        new = Projection(self.source, n_rows, (*self.picks, pick), self.has_repeats or may_repeat)
        return new if key is None else self._parts.setdefault(key, new)

    def rows_of(self, x: mx.array) -> mx.array:
        """From the source's rows (..., c) to these (N, c)."""
        return _rows(self.picks, self.n_rows, x)

    def noter(self) -> Callable[[Note, Arrays], mx.array]:
        """Passes on to the source a note on some of these rows. It keeps no array of the head's."""
        picks, n_rows, has_repeats, outer = (
            self.picks,
            self.n_rows,
            self.has_repeats,
            self.source.note,
        )

        def note(note: Note, causes: Arrays) -> mx.array:
            rows_of = lambda x: note.rows_of(_rows(picks, n_rows, x))  # noqa: E731
            return outer(
                note._replace(rows_of=rows_of, has_repeats=has_repeats or note.has_repeats), causes
            )

        return note

    def output(self) -> mx.array:
        """The head's output for these rows (N, V), as the array that is stored if it has to be."""
        if self.stored.array is None:
            chunking = self.source.storage.chunking
            self.set_output(whole_output(self.head(chunking and chunking.bytes), chunking))
        assert self.stored.array is not None
        return self.stored.array.reshape(self.n_rows, self.source.head.classes)

    def set_output(self, logits: mx.array) -> None:
        self.stored.array = logits
        self.source.storage.projections.append(weakref.ref(self))

    def head(self, max_bytes: int | None = None) -> Head:
        return self.source.head.rows(self.rows_of).with_norms(max_bytes)


def _rows(picks: tuple[Pick, ...], n_rows: int, x: mx.array) -> mx.array:
    for pick in picks:
        x = pick(x)
    return x.reshape(n_rows, x.shape[-1])


@contextmanager
def _kept_traced(inputs: Inputs) -> Iterator[None]:
    """Raises if a derivative in a user's function has unmarked them, and an eval can come.

    They are the outputs of one op, so any one tells.
    """
    x = next(iter((inputs.heads[0].arrays if inputs.heads else inputs.rows).values()))
    was_traced = is_traced(x)
    yield
    if was_traced and not is_traced(x) and can_be_evaluated(x):
        raise ValueError(
            "fn has a derivative or a checkpoint of its own, which captures fn's arrays. MLX could "
            "then silently lose the outer derivative. Pass them all as primals of mx.vjp or as "
            "arguments of the checkpoint, compile the step, or call fn on the logits themselves."
        )


@dataclass(frozen=True)
class Read:
    """`fn` of the rows of some projections, whose heads `inputs` holds."""

    fn: RowFunction
    projections: list[Projection]
    inputs: Inputs
    # Whether stored logits would get this read's gradient in float32. None with a group.
    is_wide: bool | None
    stopped: Collection[int] = ()  # the projections that no gradient reaches

    def run(self, ahead: Wanted, dtype: mx.Dtype, total: bool) -> Named:
        """The outputs. `ahead` is what to precompute, for a "value" of this dtype."""
        fixed = self._fixed()
        key = random_key() if self.fn.is_users else None
        ones = {"value": mx.ones(self.inputs.n_rows, dtype)} if ahead.names else {}
        with _kept_traced(fixed.inputs) if self.fn.is_users else nullcontext():
            outputs, ready = sweep(self.fn, fixed.inputs, ahead, ones, [])
        if total:
            outputs["value"] = accurate_sum(outputs["value"])
        drew = self.fn.is_users and random_key() is not key
        return self._with_rule(fixed, outputs, [ready], drew)

    def standing_for(self, outputs: Named) -> Named:
        """Outputs that were computed without the loop, but are to get their gradient from it."""
        return self._with_rule(self._fixed(), constants(outputs), [], drew=False)

    def _fixed(self) -> "Read":
        heads, rows, shared, *sizes = self.inputs
        arrays = [constants(x) for x in (rows, shared, *(head.arrays for head in heads))]
        rows, shared, *own = not_differentiable(arrays, [], _FIRST_ORDER_ONLY)
        heads = [head.updated(x) for head, x in zip(heads, own, strict=True)]
        return replace(self, inputs=Inputs(heads, rows, shared, *sizes))

    def _with_rule(self, fixed: "Read", found: Named, ready: list[Gradients], drew: bool) -> Named:
        def rule(arrays: Named, _: Any, cotangents: Named, wanted: set[Any]) -> Named:
            first, given = constants(untagged("output", arrays)), constants(cotangents)
            counts = fixed.inputs.rows.get("counts")
            if counts is not None and not fixed.fn.fills:  # the others' may be anything
                given = {k: mx.where(counts, c, 0) if c.ndim == 1 else c for k, c in given.items()}
            after = list(first.values())
            taken = ready.pop() if ready else None  # or the graph would keep the sums alive
            read = Backward(fixed.fn, fixed.inputs, first, given, taken, after, drew)
            causes = [*arrays.values(), *cotangents.values()]

            cancels = fixed.is_wide or any(name in fixed.fn.cancels for name in given)
            joins = None if fixed.is_wide is None or drew else cancels
            of_tokens = {
                ("token", i): p.noter()(Note(read, i, lambda x: x, False, joins), causes)
                for i, p in enumerate(fixed.projections)
                if ("token", i) in wanted
            }
            names = [name for name in untagged("own", arrays) if ("own", name) in wanted]
            grads = tagged("own", read.gradients(Wanted(None, names)))
            # The outputs pass theirs on, to whatever `fn` has captured.
            grads |= tagged("output", cotangents)
            return not_differentiable(grads, causes, _FIRST_ORDER_ONLY) | of_tokens

        own = self.inputs.rows | self.inputs.shared
        tapped = tagged("own", {name: own[name] for name in autodiff.floats(own)})
        tokens = {i: p.source.token for i, p in enumerate(self.projections)}
        tapped |= tagged("token", tokens | constants({i: tokens[i] for i in self.stopped}))
        arrays = tapped | tagged("output", found)
        return fused(lambda a: (untagged("output", a), ()), _UNSUPPORTED, arrays, rule, tapped)
