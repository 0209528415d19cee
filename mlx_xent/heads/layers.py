"""Recognises the layers of MLX, mlx-lm and mlx-vlm that can be a head, and takes them apart.

A layer is known by the code of the method that gives its logits. A subclass that keeps the method
is covered, unless it changes how the method finds its arrays. Any other computes something else.
"""

import enum
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import arguments
from ..compat.arrays import plain_array
from ..compat.autodiff import NamedArrays, float_names
from ..compat.functions import defining_module
from .head import Head


class Kind(enum.Enum):
    PLAIN = "a Linear or an Embedding, quantized or not"
    SHARDED = "a Linear whose classes are split over ranks"
    LORA = "an adapter around one of those"
    DORA = "an adapter that also learns a magnitude"


_METHODS = {
    "mlx.nn.layers.linear.Linear.__call__": Kind.PLAIN,
    "mlx.nn.layers.embedding.Embedding.as_linear": Kind.PLAIN,
    "mlx.nn.layers.quantized.QuantizedLinear.__call__": Kind.PLAIN,
    "mlx.nn.layers.quantized.QuantizedEmbedding.as_linear": Kind.PLAIN,
    "mlx.nn.layers.distributed.AllToShardedLinear.__call__": Kind.SHARDED,
    "mlx.nn.layers.distributed.QuantizedAllToShardedLinear.__call__": Kind.SHARDED,
    "mlx_lm.tuner.lora.LoRALinear.__call__": Kind.LORA,
    "mlx_lm.tuner.lora.LoRAEmbedding.as_linear": Kind.LORA,
    "mlx_lm.tuner.dora.DoRALinear.__call__": Kind.DORA,
    "mlx_lm.tuner.dora.DoRAEmbedding.as_linear": Kind.DORA,
    "mlx_vlm.trainer.peft.lora_layers.LoRALinear.__call__": Kind.LORA,
    "mlx_vlm.trainer.peft.lora_layers.LoRAEmbedding.as_linear": Kind.LORA,
    "mlx_vlm.trainer.peft.dora_layers.DoRALinear.__call__": Kind.DORA,
    "mlx_vlm.trainer.peft.dora_layers.DoRAEmbedding.as_linear": Kind.DORA,
}
_ADAPTERS = (Kind.LORA, Kind.DORA)
_SUPPORTED = "an array, a Linear or an Embedding, quantized or not, or mlx-lm's LoRA or DoRA of one"

# Those methods use these attributes and helper methods of their layer.
_BASE_ATTRIBUTES = ("weight", "scales", "biases", "bias", "group_size", "bits", "mode")
_ADAPTER_ATTRIBUTES = ("linear", "embedding", "dropout", "lora_a", "lora_b", "scale", "m")
_DORA_HELPERS = ("_dequantized_weight", "_is_quantized")
# These are the ways to get a module's entry, as they are if nobody has overridden them.
_ACCESSORS = {
    name: getattr(nn.Module, name)
    for name in ("__getitem__", "__getattr__", "__getattribute__", "__contains__", "get", "items")
}

# hooks/table.py enters each hook here with the function that it replaces, so that a hooked method
# is still recognised.
ORIGINALS: dict[Any, Any] = {}


def known_methods() -> Iterator[tuple[type, str]]:
    """Yield the class and name of each method that gives logits, in the imported packages."""
    for path in _METHODS:
        module_name, class_name, name = path.rsplit(".", 2)
        cls = getattr(sys.modules.get(module_name), class_name, object)
        if name in vars(cls):
            yield cls, name


def kind_of_method(method: Any) -> Kind | None:
    """Return None for a method whose code we do not know, such as another tool's wrapper."""
    return _METHODS.get(f"{_module_of(method)}.{getattr(method, '__qualname__', '')}")


def method_name(layer: Any) -> str:
    """Return the name of the method by which a layer acts as a head."""
    return "as_linear" if hasattr(type(layer), "as_linear") else "__call__"


def output_width(layer: nn.Module) -> int:
    """Return the number of outputs of a layer, or of the one inside an adapter, or else 0.

    Every layer pays for this, so it checks nothing. It runs no accessor of a subclass either,
    which might draw random numbers.
    """
    weight = dict.get(layer, "weight")
    if weight is None:
        base = dict.get(layer, "linear", dict.get(layer, "embedding"))
        weight = dict.get(base, "weight") if isinstance(base, nn.Module) else None
    try:
        return len(weight)  # type: ignore[arg-type]
    except TypeError:  # It is missing, or has no axis.
        return 0


def is_supported(layer: Any) -> bool:
    """Whether `take_apart` can make a `Head` of it."""
    base = _base_layer(layer)
    return _is_kind(base, Kind.PLAIN, Kind.SHARDED) and method_name(base) == method_name(layer)


def has_all_classes(layer: Any) -> bool:
    """Whether a supported layer is unsharded, with a row and at most one bias for each class."""
    base = _base_layer(layer)
    bias = _arrays_in_use(base).get("bias")
    has_regular_bias = bias is None or bias.shape == (output_width(base),)
    return base.weight.ndim == 2 and has_regular_bias and _is_kind(base, Kind.PLAIN)


def is_adapter(layer: Any) -> bool:
    return _is_kind(layer, *_ADAPTERS)


def group_of(layer: Any) -> mx.distributed.Group | None:
    """Return the group over which a sharded layer is split, or None for anything else."""
    base = _base_layer(layer)
    return base.group if _is_kind(base, Kind.SHARDED) else None


def snapshot(layer: nn.Module) -> Any:
    """Return the layer as it is now, whatever is assigned to it or to its arrays later."""
    copy: Any = dict.__new__(type(layer))
    vars(copy).update(vars(layer))
    dict.update(copy, {name: plain_array(x) for name, x in layer.items()})
    if is_adapter(layer):
        for name in copy.keys() & {"linear", "embedding"}:
            copy[name] = snapshot(copy[name])
    return copy


def take_apart(hidden: mx.array, head: Any, bias: mx.array | None) -> Head:
    """Return the `Head` for a layer or a weight. Later edits of the arrays do not reach it.

    Its rows keep their leading axes, and DoRA's norms are still to be added.
    """
    if isinstance(head, mx.array):
        parts = _of_weight(head, bias)
    elif is_supported(head):
        parts = _of_base_layer(_base_layer(head))
    else:
        arguments.reject("head", _why_unsupported(head), _SUPPORTED)

    hidden_size = parts.arrays["weight"].shape[1]
    if parts.quantization:
        hidden_size = hidden_size * 32 // parts.quantization["bits"]
    if hidden.shape[-1] != hidden_size:
        arguments.reject(
            "hidden", f"has shape {hidden.shape}", f"(..., {hidden_size}) to match head"
        )

    is_dense_layer = isinstance(head, nn.Module) and not parts.quantization
    uses_addmm = is_dense_layer and not _is_kind(head, Kind.DORA)
    arrays = _promoted(parts.arrays | {"x": hidden}, is_bias_in_product=uses_addmm)
    trainable = set(parts.trainable)
    if is_adapter(head):
        adapter = _of_adapter(head, hidden)
        arrays |= adapter.arrays
        trainable.update(adapter.trainable)
    return Head(arrays, parts.quantization, trainable)


def _of_weight(weight: mx.array, bias: mx.array | None) -> Head:
    if arguments.float_array("head", weight).ndim != 2:
        arguments.reject("head", f"has shape {weight.shape}", "(classes, hidden size)")
    arrays = {"weight": weight}
    if bias is not None:
        why = "one for each of head's classes"
        arrays["bias"] = arguments.array("bias", bias, (len(weight),), why)
    return Head(arrays, trainable=set(arrays))


def _of_base_layer(base: nn.Module) -> Head:
    arrays = _arrays_in_use(base)
    quantization = None
    if "scales" in arrays:
        quantization = {name: getattr(base, name) for name in ("group_size", "bits", "mode")}
    return Head(arrays, quantization, set(base.trainable_parameters()))


def _of_adapter(adapter: Any, hidden: mx.array) -> Head:
    """Return only the adapter's own arrays, and which of them are trainable."""
    if method_name(adapter) == "as_linear":  # An embedding holds its factors the other way round.
        our_names = {"lora_b": "down", "lora_a": "up", "m": "magnitude"}
        down, up = adapter.lora_b.T, adapter.lora_a.T
    else:
        our_names = {"lora_a": "down", "lora_b": "up", "m": "magnitude"}
        down, up = adapter.lora_a, adapter.lora_b
    arrays = {"down": plain_array(down), "up": adapter.scale * up}

    dropped = adapter.dropout(hidden)
    if dropped is not hidden:
        arrays["x_dropped"] = plain_array(dropped)
    if _is_kind(adapter, Kind.DORA):
        arrays["magnitude"] = plain_array(adapter.m)
    trainable = {our_names[name] for name in adapter.trainable_parameters() if name in our_names}
    return Head(arrays, trainable=trainable)


def _promoted(arrays: NamedArrays, is_bias_in_product: bool) -> NamedArrays:
    """Cast to the dtype of the product. A bias that is added after it may stay wider."""
    arrays = {name: plain_array(x) for name, x in arrays.items()}
    factors = [name for name in float_names(arrays) if name != "bias" or is_bias_in_product]
    dtype = mx.result_type(*(arrays[name] for name in factors))
    for name in arrays.keys() & {*factors, "bias"}:
        arrays[name] = arrays[name].astype(mx.result_type(arrays[name], dtype))
    return arrays


def _arrays_in_use(base: nn.Module) -> NamedArrays:
    """Return the entries that the method of a supported layer uses. A subclass may hold others."""
    names = ["weight"]
    if "Quantized" in _method(base).__qualname__:
        names += ["scales", "biases"]
    if method_name(base) == "__call__":
        names.append("bias")
    return {name: base[name] for name in names if name in base}


def _method(layer: Any) -> Any:
    return getattr(type(layer), method_name(layer), None)


def _is_kind(layer: Any, *kinds: Kind) -> bool:
    """Whether it is of one of these kinds, and nothing that its method uses is overridden."""
    kind = kind_of_method(_method(layer)) if isinstance(layer, nn.Module) else None
    return kind is not None and kind in kinds and _overridden_name(layer, kind) is None


def _overridden_name(layer: nn.Module, kind: Kind) -> str | None:
    """Return the name of anything by which its call may use other arrays than its entries."""
    cls = type(layer)
    of_instance = vars(layer)
    if method_name(layer) in of_instance:
        return method_name(layer)
    for name, accessor in _ACCESSORS.items():
        if name in of_instance or getattr(cls, name) is not accessor:
            return name
    for name in _ADAPTER_ATTRIBUTES if kind in _ADAPTERS else _BASE_ATTRIBUTES:
        if name not in of_instance and not hasattr(cls, name):
            continue
        of_class = getattr(cls, name, None)
        is_property = hasattr(type(of_class), "__get__")
        hides_the_entry = isinstance(of_instance.get(name, of_class), mx.array | nn.Module)
        if is_property or hides_the_entry:
            return name
    for name in _DORA_HELPERS if kind is Kind.DORA else ():
        helper = of_instance.get(name, getattr(cls, name, None))
        if helper is not None and _module_of(helper) != _module_of(_method(layer)):
            return name
    return None


def _module_of(method: Any) -> str:
    """Return the name of the module that has defined a method, looking past our own hook."""
    if not isinstance(method, FunctionType):
        return ""
    return defining_module(ORIGINALS.get(method, method))


def _base_layer(layer: Any) -> Any:
    """Return the layer inside an adapter, or anything else as it is."""
    if not is_adapter(layer):
        return layer
    return layer.get("embedding" if method_name(layer) == "as_linear" else "linear")


def _why_unsupported(layer: Any) -> str:
    base = _base_layer(layer)
    what = f"{'is' if base is layer else 'wraps'} a {type(base).__name__}"
    known_classes = {path.rpartition(".")[0] for path in _METHODS}
    ancestors = {f"{cls.__module__}.{cls.__name__}" for cls in type(base).__mro__}
    if not ancestors & known_classes:
        return what
    kind = kind_of_method(_method(base))
    overridden = _overridden_name(base, kind) if kind else None
    part = overridden or method_name(base)
    return f"{what} whose {part} was overridden or replaced, so what it computes is unknown"
