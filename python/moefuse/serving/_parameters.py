"""Reads the parameters that vLLM and SGLang load a checkpoint's experts into.

Both name them alike: w13_* holds gate and up, and w2_* holds down.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import Module

from moefuse.experts import ExpertVectors
from moefuse.quantized import Quantized, split_gate_up, split_gate_up_bias

_PER_CHANNEL = (1, 0)
_BLOCK = (128, 128)


class UnsupportedError(Exception):
    """Why a layer stays with its host."""


@dataclass(frozen=True)
class _Projection:
    data: Tensor
    scales: Tensor | None
    global_scale: Tensor | None
    bias: Tensor | None


def bulky_shapes(layer: Module) -> dict[str, torch.Size]:
    """By name, the weights and their groups' scales: all but a few numbers of each expert."""
    parts = (_projection(layer, "w13"), _projection(layer, "w2"))
    bulky = {id(tensor) for part in parts for tensor in (part.data, part.scales)}
    return {name: p.shape for name, p in layer.named_parameters(recurse=False) if id(p) in bulky and p.dim() == 3}


def read_weights(
    layer: Module, *, gated: bool, interleaved: bool
) -> tuple[Quantized | None, Quantized, Quantized, ExpertVectors]:
    """Gate, up, down and their biases."""
    fused, down = _projection(layer, "w13"), _projection(layer, "w2")
    vectors = ExpertVectors(up_bias=fused.bias, down_bias=down.bias)
    if not gated:
        return None, _quantized(fused), _quantized(down), vectors
    if fused.bias is not None:
        vectors["gate_bias"], vectors["up_bias"] = split_gate_up_bias(
            fused.bias, "interleaved" if interleaved else "gate_first"
        )
    if interleaved:
        gate, up = split_gate_up(_quantized(fused), "interleaved")
    else:
        gate, up = _quantized(_half(fused, 0)), _quantized(_half(fused, 1))
    return gate, up, _quantized(down), vectors


def _projection(layer: Module, prefix: str) -> _Projection:
    def first(*suffixes: str) -> Tensor | None:
        found = (getattr(layer, f"{prefix}_{suffix}", None) for suffix in suffixes)
        return next((tensor for tensor in found if tensor is not None), None)

    if (data := first("weight", "weight_packed")) is None:
        raise UnsupportedError(f"it has no {prefix}_weight")
    divisor = first("weight_global_scale")  # compressed-tensors stores the reciprocal
    global_scale = first("weight_scale_2") if divisor is None else 1 / divisor.detach()
    return _Projection(data, first("weight_scale", "weight_scale_inv"), global_scale, first("bias", "weight_bias"))


def _half(fused: _Projection, index: int) -> _Projection:
    """Gate and up each bring their own scales, even where their last blocks are short."""
    tensors = (fused.data, fused.scales, fused.global_scale)
    data, scales, global_scale = (None if t is None else t.detach().chunk(2, dim=1)[index] for t in tensors)
    assert data is not None
    return replace(fused, data=data, scales=scales, global_scale=global_scale)


def _quantized(projection: _Projection) -> Quantized:
    data, scales = projection.data.detach(), projection.scales
    if scales is None and data.dtype in (torch.bfloat16, torch.float16):
        return Quantized("bf16" if data.dtype == torch.bfloat16 else "f16", data)
    if scales is not None and data.dtype == torch.float8_e4m3fn:
        return _fp8(data, scales.detach())
    if scales is not None and data.dtype in (torch.uint8, torch.int8):
        return _fp4(data, scales.detach(), projection.global_scale)
    raise UnsupportedError(f"its weights are {data.dtype}, {'without' if scales is None else 'with'} scales")


def _fp8(data: Tensor, scales: Tensor) -> Quantized:
    experts, rows, cols = data.shape
    if scales.dim() < 3:  # one for each matrix
        scales = scales.reshape(experts, 1, 1).expand(experts, rows, 1)
    if scales.shape[1:] == (rows, 1):
        return Quantized("fp8", data, scales, block=_PER_CHANNEL)
    if scales.shape[1:] != (-(-rows // _BLOCK[0]), -(-cols // _BLOCK[1])):
        raise UnsupportedError("its FP8 scales are neither per 128x128 block, per channel nor per tensor")
    return Quantized("fp8", data, scales, block=_BLOCK)


def _fp4(data: Tensor, scales: Tensor, global_scale: Tensor | None) -> Quantized:
    if global_scale is not None:
        return Quantized("nvfp4", data, scales, global_scale.detach().reshape(len(data)))
    if scales.dtype == torch.float32:  # SGLang widens DeepSeek-V4's powers of two
        scales = scales.to(torch.float8_e8m0fnu)
    return Quantized("mxfp4", data, scales)
