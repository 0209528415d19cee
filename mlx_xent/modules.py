"""Taking MLX's and mlx-lm's modules apart into a `Head`."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import arguments
from .heads import Head
from .pacing import ALL, Pacer

# A module is known by the code of the method that gives its logits. A subclass that keeps the
# method is covered; one that overrides it computes something else.
_KINDS = {
    "mlx.nn.layers.linear.Linear.__call__": "plain",
    "mlx.nn.layers.embedding.Embedding.as_linear": "plain",
    "mlx.nn.layers.quantized.QuantizedLinear.__call__": "plain",
    "mlx.nn.layers.quantized.QuantizedEmbedding.as_linear": "plain",
    "mlx.nn.layers.distributed.AllToShardedLinear.__call__": "sharded",
    "mlx.nn.layers.distributed.QuantizedAllToShardedLinear.__call__": "sharded",
    "mlx_lm.tuner.lora.LoRALinear.__call__": "lora",
    "mlx_lm.tuner.lora.LoRAEmbedding.as_linear": "lora",
    "mlx_lm.tuner.dora.DoRALinear.__call__": "dora",
    "mlx_lm.tuner.dora.DoRAEmbedding.as_linear": "dora",
    "mlx_vlm.trainer.peft.lora_layers.LoRALinear.__call__": "lora",
    "mlx_vlm.trainer.peft.lora_layers.LoRAEmbedding.as_linear": "lora",
    "mlx_vlm.trainer.peft.dora_layers.DoRALinear.__call__": "dora",
    "mlx_vlm.trainer.peft.dora_layers.DoRAEmbedding.as_linear": "dora",
}
_NEEDS = "an array, a Linear or an Embedding, quantized or not, or mlx-lm's LoRA or DoRA of one"


def method_name(module: Any) -> str:
    """The method by which a module acts as a head."""
    return "as_linear" if hasattr(type(module), "as_linear") else "__call__"


def is_supported(module: Any) -> bool:
    return _kind(_base(module)) in ("plain", "sharded")


def is_adapter(module: Any) -> bool:
    return _kind(module) in ("lora", "dora")


def own_group(head: Any) -> mx.distributed.Group | None:
    """The group over which a sharded layer is split."""
    return _base(head).group if _kind(_base(head)) == "sharded" else None


def take_apart(hidden: mx.array, head: Any, bias: mx.array | None) -> Head:
    """The `Head` that gives `head`'s logits. It holds handles of its own on the arrays.

    An adapter's is not yet in the form for the loop: it has "dropped" (..., H) and "first"
    (H, r) in place of their product "down", and DoRA's has "magnitude" in place of "gain".
    """
    arguments.float_array("hidden", hidden)
    base, quantization = _base(head), None
    if bias is not None and not isinstance(head, mx.array):
        why = "None" if head is None else "a module, which has its own"
        arguments.reject("bias", "is given", f"None when head is {why}")
    if head is None:
        return Head({"x": hidden.astype(hidden.dtype)})
    if isinstance(head, mx.array):
        if arguments.float_array("head", head).ndim != 2:
            arguments.reject("head", f"has shape {head.shape}", "(classes, hidden size)")
        arrays = {"weight": head}
        if bias is not None:
            why = "one for each of head's classes"
            arrays["bias"] = arguments.array("bias", bias, (len(head),), why)
        trained = set(arrays)
    elif is_supported(head):
        arrays = {k: base[k] for k in ("weight", "scales", "biases", "bias") if k in base}
        trained = set(base.trainable_parameters())
        if "scales" in arrays:
            quantization = {name: getattr(base, name) for name in ("group_size", "bits", "mode")}
    else:
        arguments.reject("head", _why_unsupported(head), _NEEDS)
    size = arrays["weight"].shape[1]
    size = size * 32 // quantization["bits"] if quantization else size
    if hidden.shape[-1] != size:
        arguments.reject("hidden", f"has shape {hidden.shape}", f"(..., {size}) to match head")

    # All go to the dtype of the product, but for a wider bias that is added after it.
    arrays["x"] = hidden
    floats = [k for k, a in arrays.items() if mx.issubdtype(a.dtype, mx.floating)]
    is_addmm = isinstance(head, nn.Module) and not quantization and _kind(head) != "dora"
    dtype = mx.result_type(*(arrays[k] for k in floats if k != "bias" or is_addmm))
    for name, a in arrays.items():
        is_promoted = name in floats or name == "bias"
        arrays[name] = a.astype(mx.result_type(a, dtype) if is_promoted else a.dtype)

    if base is not head:
        # An embedding holds its factors the other way round.
        is_tied = method_name(head) == "as_linear"
        first, up = (head.lora_b.T, head.lora_a.T) if is_tied else (head.lora_a, head.lora_b)
        arrays |= {"first": mx.array(first), "up": head.scale * up}
        if (dropped := head.dropout(hidden)) is not hidden:
            arrays["dropped"] = mx.array(dropped)
        own = head.trainable_parameters().keys()
        trained |= {"up"} if own & {"lora_a" if is_tied else "lora_b", "m"} else set()
        if _kind(head) == "dora":
            arrays["magnitude"] = mx.array(head.m)
            trained |= {"gain"} if "m" in own else set()
    return Head(arrays, quantization, trained)


def for_loop(head: Head, counts: mx.array | None, max_bytes: int) -> Head:
    """Multiply out what `take_apart` left of an adapter."""
    a = dict(head.arrays)
    if "first" not in a:
        return head
    dropped = a.pop("dropped", a["x"])
    if counts is not None:  # a NaN in another row must not reach the gradient of "first"
        dropped = mx.where(counts[:, None], dropped, 0)
    a["down"] = dropped @ a.pop("first")
    if "magnitude" in a:
        a["gain"] = a.pop("magnitude") / _norms(head, max_bytes)
        a["up"] = a["up"] * a["gain"]
    return Head(a, head.quantization, head.trained)


def _norms(head: Head, max_bytes: int) -> mx.array:
    """The norm of each row of the adapted weight, a block of classes at a time."""
    names = head.arrays.keys() & {"weight", "scales", "biases", "first", "up"}
    a = {name: mx.stop_gradient(head.arrays[name]) for name in names}
    block = max(max_bytes // (16 * len(a["first"])), 1)  # four float32 arrays
    starts, norms = range(0, head.classes, block), list[mx.array]()
    pacer = Pacer()
    for start in starts:
        a, classes = pacer.after(a, norms[-1:], ALL), slice(start, start + block)
        adapted = head.updated(a).dense_weight(classes) + a["up"][:, classes].T @ a["first"].T
        norms.append(mx.linalg.norm(adapted, axis=1))
    return mx.concatenate(norms)


def _kind(module: Any) -> str | None:
    if not isinstance(module, nn.Module):
        return None
    method = getattr(module, method_name(module), None)
    method = getattr(method, "watched", method)  # while `lm.logits` listens in
    # Unlike `__module__`, the globals are not copied by functools.wraps.
    home = getattr(method, "__globals__", {}).get("__name__")
    kind = _KINDS.get(f"{home}.{getattr(method, '__qualname__', '')}")
    # A layer may compute its weight. An adapter never reads its own, and mlx-vlm's have one.
    return None if hasattr(type(module), "weight") and kind not in ("lora", "dora") else kind


def _base(head: Any) -> Any:
    """The layer inside an adapter."""
    return head.get("linear", head.get("embedding")) if is_adapter(head) else head


def _why_unsupported(head: Any) -> str:
    layer = _base(head)
    what = f"{'is' if layer is head else 'wraps'} a {type(layer).__name__}"
    known = {name.rpartition(".")[0] for name in _KINDS}
    if not any(f"{cls.__module__}.{cls.__name__}" in known for cls in type(layer).__mro__):
        return what
    part = "weight" if hasattr(type(layer), "weight") else method_name(layer)
    return f"{what} whose {part} was overridden or replaced, so what it computes is unknown"
