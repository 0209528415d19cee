"""Dequantizing a head on the CPU, where `mx.dequantize` is a chain of plain ops with two flaws.

It rounds `scales * codes` to half precision before it adds the biases, which nearly doubles the
error of a gradient. It also has Python numbers in it. `mx.compile` merges equal numbers across the
whole step and then takes quadratic time in their uses, which are several for each block of each
chunk. Here the constants are arrays, of which each block can get an alias of its own.
"""

import math
from typing import Any

import mlx.core as mx

from ..compat.arithmetic import constant
from ..compat.autodiff import NamedArrays

_FP4_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # of E2M1, whose fourth bit is the sign
_FP4 = (*_FP4_MAGNITUDES, *(-x for x in _FP4_MAGNITUDES))
_FP4_PAIRS = tuple(x for high in _FP4 for low in _FP4 for x in (low, high))  # of each byte
_E8M0 = tuple(2.0 ** (byte - 127) for byte in range(256))


def constants(quantization: dict[str, Any], dtype: mx.Dtype) -> NamedArrays:
    """Return what `dequantize` needs beside the layer's arrays."""
    if quantization["mode"] != "affine":
        return {"pairs": constant(_FP4_PAIRS, dtype), "powers": constant(_E8M0, dtype)}
    bits = quantization["bits"]
    word_dtype = mx.uint64 if _word_bits(bits) > 32 else mx.uint32
    return {
        "shifts": constant(tuple(range(0, _word_bits(bits), bits)), word_dtype),
        "mask": constant((2**bits - 1,), word_dtype),
    }


def dequantize(arrays: NamedArrays, quantization: dict[str, Any], dtype: mx.Dtype) -> mx.array:
    """Return the dense weight (V, H), rounded once. `arrays` includes the `constants`."""
    if quantization["mode"] == "affine":
        return _of_integers(arrays, quantization["bits"], dtype).flatten(1)
    return _of_floats(arrays, quantization["mode"], dtype).flatten(1)


def _of_integers(arrays: NamedArrays, bits: int, dtype: mx.Dtype) -> mx.array:
    wide = mx.result_type(dtype, mx.float32)
    scales = arrays["scales"].astype(wide)[..., None]  # (V, groups, 1)
    biases = arrays["biases"].astype(wide)[..., None]  # (V, groups, 1)
    words = _words(arrays["weight"], bits, arrays["shifts"].dtype)
    codes = (words[..., None] >> arrays["shifts"]) & arrays["mask"]
    codes = codes.reshape(*scales.shape[:2], -1)  # (V, groups, group size)
    return (codes.astype(wide) * scales + biases).astype(dtype)


def _of_floats(arrays: NamedArrays, mode: str, dtype: mx.Dtype) -> mx.array:
    """Decode a floating-point mode. Its products have few bits, so half precision holds them."""
    codes, scales = arrays["weight"].view(mx.uint8), arrays["scales"][..., None]
    if mode == "mxfp8":
        levels = mx.from_fp8(codes, dtype)
    else:
        levels = arrays["pairs"].reshape(256, 2)[codes]
    factors = mx.from_fp8(scales, dtype) if mode == "nvfp4" else arrays["powers"][scales]
    return levels.reshape(*scales.shape[:2], -1) * factors  # (V, groups, group size)


def _word_bits(bits: int) -> int:
    """Return the length of a run of whole bytes that holds whole codes."""
    return 32 if 32 % bits == 0 else math.lcm(bits, 8)


def _words(packed: mx.array, bits: int, word_dtype: mx.Dtype) -> mx.array:
    """Return each such run as an integer, with its first code in the lowest bits."""
    n_bytes = _word_bits(bits) // 8
    if n_bytes == word_dtype.size:
        return packed
    runs = packed.view(mx.uint8).reshape(-1, n_bytes)
    return mx.pad(runs, [(0, 0), (0, word_dtype.size - n_bytes)]).view(word_dtype)
