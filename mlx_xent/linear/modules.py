"""Taking MLX's and mlx-lm's modules apart into a `Head`."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from .heads import Head, Named
from .pacing import FEW, MANY, after

# A module is known by where the method that gives its logits is defined. A subclass that
# keeps the method is covered; one that overrides it computes something else.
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
}


def method_name(module: Any) -> str:
    """The method by which a module acts as a head."""
    return "as_linear" if hasattr(module, "as_linear") else "__call__"


def is_supported(module: Any) -> bool:
    if _kind(module) in ("lora", "dora"):
        return _kind(_base(module)) in ("plain", "sharded")
    return _kind(module) is not None


def own_group(head: Any) -> mx.distributed.Group | None:
    """The group over which a sharded layer is split."""
    return _base(head).group if _kind(_base(head)) == "sharded" else None


def check(hidden: mx.array, head: Any, bias: mx.array | None) -> int:
    """Check that these fit together, and return the number of classes."""
    if isinstance(head, mx.array):
        if arguments.float_array("head", head).ndim != 2:
            arguments.reject("head", f"has shape {head.shape}", "(classes, hidden size)")
        classes, size = head.shape
    elif is_supported(head):
        if bias is not None:
            arguments.reject("bias", "is given", "None when head is a module, which has its own")
        classes, size = _base(head).weight.shape
        if "scales" in _base(head):
            size = size * 32 // _base(head).bits
    else:
        needs = (
            "an array, a Linear or an Embedding, quantized or not, or mlx-lm's LoRA or DoRA of one"
        )
        arguments.reject("head", f"is a {type(head).__name__}", needs)
    if arguments.float_array("hidden", hidden).shape[-1] != size:
        arguments.reject("hidden", f"has shape {hidden.shape}", f"(..., {size}) to match head")
    if bias is not None:
        arguments.array("bias", bias, (classes,), "one for each of head's classes")
    return classes


def take_apart(x: mx.array, head: Any, bias: mx.array | None, max_bytes: int) -> Head:
    """The `Head` that gives `head`'s logits for the rows of `x`."""
    base = _base(head)
    if isinstance(head, mx.array):
        found = {"weight": head, "bias": bias}
    else:
        found = {name: base.get(name) for name in ("weight", "scales", "biases", "bias")}
    arrays = {name: array for name, array in found.items() if array is not None}
    frozen = arrays.keys() - base.trainable_parameters() if isinstance(base, nn.Module) else ()
    quantization = None
    if "scales" in arrays:
        quantization = {name: getattr(base, name) for name in ("group_size", "bits", "mode")}

    if base is not head:
        # An embedding holds its factors the other way round.
        is_tied = method_name(head) == "as_linear"
        down, up = (head.lora_b.T, head.lora_a.T) if is_tied else (head.lora_a, head.lora_b)
        up = head.scale * up
        if _kind(head) == "dora":
            arrays["gain"] = head.m / _norms(Head(arrays, quantization), down, up, max_bytes)
            up = up * arrays["gain"]
        arrays |= {"down": head.dropout(x) @ down, "up": up}
    return Head(_promote(arrays | {"x": x}), quantization, frozen)


def _kind(module: Any) -> str | None:
    if not isinstance(module, nn.Module):
        return None
    method = getattr(module, method_name(module), None)
    return _KINDS.get(f"{getattr(method, '__module__', '')}.{getattr(method, '__qualname__', '')}")


def _base(head: Any) -> Any:
    """The layer inside a wrapper."""
    if _kind(head) in ("lora", "dora"):
        return head.linear if "linear" in head else head.embedding
    return head


def _promote(arrays: Named) -> Named:
    """Bring the floating-point arrays to the dtype of `x @ weight.T`, but for a wider bias."""
    floats = {name: a for name, a in arrays.items() if mx.issubdtype(a.dtype, mx.floating)}
    dtype = mx.result_type(*(floats[name] for name in ("x", "weight", "scales") if name in floats))
    return arrays | {name: a.astype(dtype) for name, a in floats.items() if name != "bias"}


def _norms(base: Head, down: mx.array, up: mx.array, max_bytes: int) -> mx.array:
    """The norm of each row of the adapted weight, a block of classes at a time."""
    base = base.updated({name: mx.stop_gradient(a) for name, a in base.arrays.items()})
    down, up = mx.stop_gradient(down), mx.stop_gradient(up)
    block = max(max_bytes // (16 * down.shape[0]), 1)  # four float32 arrays
    norms: list[mx.array] = []
    for start in range(0, base.classes, block):
        if norms:
            arrays = [*base.arrays.values(), up]
            *arrays, up = after(arrays, norms[-1:], MANY + FEW, base.arrays["weight"])
            base = base.updated(dict(zip(base.arrays, arrays, strict=True)))
        classes = slice(start, start + block)
        adapted = base.dense_weight(classes) + up[:, classes].T @ down.T
        norms.append(mx.linalg.norm(adapted, axis=1))
    return mx.concatenate(norms)
