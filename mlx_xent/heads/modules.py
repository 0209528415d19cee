"""Taking MLX's and mlx-lm's modules apart into a `Head`."""

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.autodiff import floats
from ..compat.objects import handle
from .head import Head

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
# What those methods read from their module, beside the helper methods of DoRA.
_PLAIN_ATTRIBUTES = "weight", "scales", "biases", "bias", "group_size", "bits", "mode"
_ADAPTER_ATTRIBUTES = "linear", "embedding", "dropout", "lora_a", "lora_b", "scale", "m"
_HELPERS = "_dequantized_weight", "_is_quantized"
# The ways to read a module's entry, as they are if nobody has overridden them.
_ACCESSORS = {
    name: getattr(nn.Module, name)
    for name in ("__getitem__", "__getattr__", "__getattribute__", "__contains__", "get", "items")
}
_NEEDS = "an array, a Linear or an Embedding, quantized or not, or mlx-lm's LoRA or DoRA of one"

# For each hook that has stood in for a function of MLX's, that function.
ORIGINALS: dict[Any, Any] = {}


def methods() -> Iterator[tuple[type, str]]:
    """The class and name of each method that gives logits, in the packages that are imported."""
    for path in _KINDS:
        home, cls, name = path.rsplit(".", 2)
        if name in vars(owner := getattr(sys.modules.get(home), cls, object)):
            yield owner, name


def method_name(module: Any) -> str:
    """The method by which a module acts as a head."""
    return "as_linear" if hasattr(type(module), "as_linear") else "__call__"


def width(layer: nn.Module) -> int:
    """The outputs of a layer, or of the one inside an adapter.

    It checks nothing, and runs no accessor of a subclass, which might draw random numbers.
    """
    weight = dict.get(layer, "weight")
    if weight is None:
        base = dict.get(layer, "linear", dict.get(layer, "embedding"))
        weight = dict.get(base, "weight") if isinstance(base, nn.Module) else None
    return len(weight) if isinstance(weight, mx.array) and weight.ndim else 0


def is_supported(module: Any) -> bool:
    base = _base(module)
    return _kind(base) in ("plain", "sharded") and method_name(base) == method_name(module)


def _entries(base: nn.Module) -> dict[str, mx.array]:
    """The arrays that the call of a supported layer reads. A subclass may hold others."""
    method = getattr(type(base), method_name(base))
    names = ["weight", "scales", "biases"] if "Quantized" in method.__qualname__ else ["weight"]
    names += ["bias"] if method_name(base) == "__call__" else []
    return {name: base[name] for name in names if name in base}


def is_whole(module: Any) -> bool:
    """Whether it has all its classes, with a row of the weight and at most one bias for each."""
    base = _base(module)
    bias = _entries(base).get("bias")
    is_regular = base.weight.ndim == 2 and (bias is None or bias.shape == (width(base),))
    return is_regular and _kind(base) == "plain"


def is_adapter(module: Any) -> bool:
    return _kind(module) in ("lora", "dora")


def own_group(head: Any) -> mx.distributed.Group | None:
    """The group over which a sharded layer is split."""
    return _base(head).group if _kind(_base(head)) == "sharded" else None


def snapshot(layer: nn.Module) -> Any:
    """The layer as it is now, whatever is assigned to it or to its arrays later."""
    new: Any = dict.__new__(type(layer))
    vars(new).update(vars(layer))
    dict.update(new, {name: handle(x) for name, x in layer.items()})
    for name in new.keys() & {"linear", "embedding"} if is_adapter(layer) else ():
        new[name] = snapshot(new[name])
    return new


def take_apart(hidden: mx.array, head: Any, bias: mx.array | None) -> Head:
    """The `Head` that gives `head`'s logits. It holds handles of its own on the arrays.

    Its rows keep their leading axes, and DoRA's norms are still to be added.
    """
    base, quantization = _base(head), None
    if isinstance(head, mx.array):
        if arguments.float_array("head", head).ndim != 2:
            arguments.reject("head", f"has shape {head.shape}", "(classes, hidden size)")
        arrays = {"weight": head}
        if bias is not None:
            why = "one for each of head's classes"
            arrays["bias"] = arguments.array("bias", bias, (len(head),), why)
        trained = set(arrays)
    elif is_supported(head):
        arrays = _entries(base)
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
    arrays = {name: handle(a) for name, a in (arrays | {"x": hidden}).items()}
    is_addmm = isinstance(head, nn.Module) and not quantization and _kind(head) != "dora"
    dtype = mx.result_type(*(arrays[k] for k in floats(arrays) if k != "bias" or is_addmm))
    for name in {*floats(arrays), *arrays.keys() & {"bias"}}:
        arrays[name] = arrays[name].astype(mx.result_type(arrays[name], dtype))

    if base is not head:
        # An embedding holds its factors the other way round.
        is_tied = method_name(head) == "as_linear"
        first, up = (head.lora_b.T, head.lora_a.T) if is_tied else (head.lora_a, head.lora_b)
        arrays |= {"first": handle(first), "up": head.scale * up}
        if (dropped := head.dropout(hidden)) is not hidden:
            arrays["dropped"] = handle(dropped)
        if _kind(head) == "dora":
            arrays["magnitude"] = handle(head.m)
        names = {"lora_b" if is_tied else "lora_a": "first", "m": "magnitude"}
        names["lora_a" if is_tied else "lora_b"] = "up"
        trained |= {names[name] for name in head.trainable_parameters().keys() & names.keys()}
    return Head(arrays, quantization, trained)


def kind_of_method(method: Any) -> str | None:
    return _KINDS.get(f"{_home(method)}.{getattr(method, '__qualname__', '')}")


def _kind(module: Any) -> str | None:
    if not isinstance(module, nn.Module):
        return None
    kind = kind_of_method(getattr(type(module), method_name(module), None))
    return None if kind is None or _overridden(module, kind) else kind


def _overridden(module: nn.Module, kind: str) -> str | None:
    """The name of anything by which the layer's call may use other arrays than its entries."""
    cls, own = type(module), vars(module)
    if method_name(module) in own:
        return method_name(module)
    for name, accessor in _ACCESSORS.items():
        if name in own or getattr(cls, name) is not accessor:
            return name
    for name in _ADAPTER_ATTRIBUTES if kind in ("lora", "dora") else _PLAIN_ATTRIBUTES:
        of_class = getattr(cls, name, None)
        is_computed = hasattr(type(of_class), "__get__")
        if is_computed or isinstance(own.get(name, of_class), mx.array | nn.Module):
            return name
    for name in _HELPERS if kind == "dora" else ():
        helper = own.get(name, getattr(cls, name, None))
        if helper is not None and _home(helper) != _home(getattr(cls, method_name(module))):
            return name
    return None


def _home(method: Any) -> str | None:
    """The module that has defined a function. functools.wraps copies `__module__`, but not this."""
    method = ORIGINALS.get(method, method) if isinstance(method, FunctionType) else None
    return getattr(method, "__globals__", {}).get("__name__")


def _base(head: Any) -> Any:
    """The layer inside an adapter."""
    if not is_adapter(head):
        return head
    return head.get("embedding" if method_name(head) == "as_linear" else "linear")


def _why_unsupported(head: Any) -> str:
    layer = _base(head)
    what = f"{'is' if layer is head else 'wraps'} a {type(layer).__name__}"
    known = {name.rpartition(".")[0] for name in _KINDS}
    if not any(f"{cls.__module__}.{cls.__name__}" in known for cls in type(layer).__mro__):
        return what
    kind = kind_of_method(getattr(type(layer), method_name(layer), None))
    part = (kind and _overridden(layer, kind)) or method_name(layer)
    return f"{what} whose {part} was overridden or replaced, so what it computes is unknown"
