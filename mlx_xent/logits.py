"""`Logits`: a head's output, held as what makes it."""

import math
import numbers
from typing import Any, Literal, NoReturn, get_args

import mlx.core as mx
import mlx.nn as nn

from . import arguments, modules, ranks
from .autodiff import Named
from .closures import handle
from .heads import Head
from .pacing import platform

Precompute = Literal["none", "hidden", "all"]

_OPTIONS = ("scale", "softcap", "group", "max_logit_bytes", "precompute")
_LEADING = ("x", "dropped")  # the arrays that have the leading axes
_USE_ARRAY = "Pass it to a function of mlx_xent, or call .array() to store the logits."


class Logits:
    """`softcap * tanh(scale * (head(hidden) + bias) / softcap)`, without computing it.

    The functions of `mlx_xent` take it in place of that array, and work through it a chunk
    of rows at a time. It is immutable, and keeps the arrays that the head had when it was made.

    Args:
        hidden: Shaped `(..., hidden size)`, or the stored logits if `head` is None.
        head: An array shaped `(classes, hidden size)`, or a module that stands for
            `head(hidden)` or `head.as_linear(hidden)`: a `Linear`, `AllToShardedLinear` or
            `Embedding`, quantized or not, or mlx-lm's or mlx-vlm's LoRA or DoRA of one.
        bias: One per class, if `head` is an array.
        scale: Positive.
        softcap: Positive, or None for no cap.
        group: The ranks over which the classes are split. Each passes its shard of the
            head and the same `hidden`, whose gradient is summed over them. By default, an
            `AllToShardedLinear`'s own group.
        max_logit_bytes: The size of one chunk of logits, which holds at least one row.
            By default that of 512 rows, or 2048 on CUDA, and at least 128 MiB.
        precompute: Which gradients the forward pass takes while a chunk is at hand: "none",
            "hidden" or "all". It changes cost, never a result. By default "none" for an array
            or after `.eval()`, else "hidden" and those of the head's trainable parameters.

    Example:
        >>> logits = Logits(hidden, model.lm_head)
        >>> loss = cross_entropy(logits[:, :-1] / temperature, tokens[:, 1:])
    """

    scale: float
    softcap: float | None
    group: mx.distributed.Group | None
    max_logit_bytes: int | None
    precompute: Precompute | None
    dtype: mx.Dtype
    _given: dict[str, Any]
    _parts: Head
    _is_training: bool

    def __init__(
        self,
        hidden: mx.array,
        head: mx.array | nn.Module | None,
        bias: mx.array | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        group: mx.distributed.Group | None = None,
        max_logit_bytes: int | None = None,
        precompute: Precompute | None = None,
    ) -> None:
        parts = modules.take_apart(hidden, head, bias)
        group = modules.own_group(head) if group is None else group
        vars(self).update(
            _checked(scale, softcap, group, max_logit_bytes, precompute),
            dtype=parts.dtype,
            _given={"hidden": handle(hidden), "head": handle(head)},
            _parts=parts,
            _is_training=isinstance(head, nn.Module) and head.training,
        )

    @property
    def hidden(self) -> mx.array:
        return handle(self._given["hidden"])

    @property
    def head(self) -> mx.array | nn.Module | None:
        return handle(self._given["head"])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._given["hidden"].shape[:-1], self._parts.classes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def replace(self, **options: Any) -> "Logits":
        """The same, with other keyword options."""
        for name in options.keys() - _OPTIONS:
            arguments.reject(name, "is not an option", "one of " + ", ".join(_OPTIONS))
        return self._with(**_checked(*(options.get(k, getattr(self, k)) for k in _OPTIONS)))

    def array(self) -> mx.array:
        """The logits, stored after all."""
        if self._given["head"] is None:
            return self._finished(self.hidden)
        return self._finished(self._head(self._rows()).forward()[0].reshape(self.shape))

    def __getitem__(self, index: Any) -> "Logits":
        items = index if isinstance(index, tuple) else (index,)
        axes = sum(item is not None and item is not ... for item in items)
        keeps_classes = items and isinstance(items[-1], slice) and items[-1] == slice(None)
        if (axes >= self.ndim or any(item is ... for item in items[:-1])) and not keeps_classes:
            raise ValueError(f"Logits can be indexed only on its leading axes. {_USE_ARRAY}")
        arrays = {k: x[index] for k, x in self._parts.arrays.items() if k in _LEADING}
        given = self._given | {"hidden": self._given["hidden"][index]}
        return self._with(_parts=self._parts.updated(arrays), _given=given)

    def __mul__(self, factor: float) -> "Logits":
        softcap = self.softcap and self.softcap * _factor(factor)
        return self.replace(scale=self.scale * _factor(factor), softcap=softcap)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Logits":
        return self * (1 / _factor(divisor))

    def __repr__(self) -> str:
        return f"Logits(shape={self.shape}, dtype={self.dtype})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Logits has no attribute {name!r}. {_USE_ARRAY}")

    def __setattr__(self, name: str, _: Any) -> NoReturn:
        raise AttributeError(f"Logits is immutable: use .replace({name}=...), or .array().")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"Logits is not an array. {_USE_ARRAY}")

    __add__ = __radd__ = __sub__ = __rsub__ = __rtruediv__ = __matmul__ = __rmatmul__ = _refuse
    __pow__ = __rpow__ = __mod__ = __floordiv__ = __rfloordiv__ = __neg__ = __pos__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = _refuse
    __abs__ = __int__ = __len__ = __iter__ = __setitem__ = __array__ = __mlx_array__ = _refuse
    __hash__ = object.__hash__

    # What follows is for the loop.

    def _with(self, **fields: Any) -> "Logits":
        other = object.__new__(Logits)
        vars(other).update(vars(self) | fields)
        return other

    def _finished(self, z: mx.array) -> mx.array:
        """The head's output, scaled and capped."""
        z = z.astype(self.dtype) if self.scale == 1 else z.astype(self.dtype) * self.scale
        return z if self.softcap is None else self.softcap * mx.tanh(z / self.softcap)

    def _rows(self) -> Named:
        """The arrays that have a row per token, as matrices."""
        arrays = {k: x for k, x in self._parts.arrays.items() if k in _LEADING}
        if self._given["head"] is not None:
            arrays = {k: ranks.replicated(x, self.group) for k, x in arrays.items()}
        return {k: x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for k, x in arrays.items()}

    def _head(self, rows: Named, counts: mx.array | None = None) -> Head:
        return modules.for_loop(self._parts.updated(rows), counts, self._chunk_bytes())

    def _chunk_bytes(self, heads: int = 1) -> int:
        """By default, enough rows for the matmuls to outweigh reading the head once per chunk."""
        rows = max(2048 // heads, 512) if platform() == "cuda" else 512
        default = max(128 << 20, rows * self._parts.classes * self._parts.dtype.size)
        return self.max_logit_bytes or default


def as_logits(name: str, x: Any) -> Logits:
    return x if isinstance(x, Logits) else Logits(arguments.float_array(name, x), None)


def _checked(
    scale: Any, softcap: Any, group: Any, max_logit_bytes: Any, precompute: Any
) -> dict[str, Any]:
    if max_logit_bytes is not None:
        max_logit_bytes = arguments.integer("max_logit_bytes", max_logit_bytes, 1)
    if precompute is not None:
        arguments.choice("precompute", precompute, get_args(Precompute))
    scale, softcap = arguments.positive("scale", scale), arguments.softcap(softcap)
    options = scale, softcap, arguments.group(group), max_logit_bytes, precompute
    return dict(zip(_OPTIONS, options, strict=True))


def _factor(x: Any) -> float:
    if isinstance(x, bool) or not isinstance(x, numbers.Real) or not 0 < float(x) < math.inf:
        got = f"a {type(x).__name__}" if isinstance(x, (mx.array, Logits)) else repr(x)
        raise ValueError(f"Logits can be scaled only by a positive number, not {got}. {_USE_ARRAY}")
    return float(x)
