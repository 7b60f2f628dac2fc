"""Weights in the layouts that checkpoints store them in, and conversion to and from floats."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from moefuse import _native
from moefuse._module import require_tensor

GateUpOrder = Literal["gate_first", "up_first", "interleaved"]

_RANKS = {"data": 3, "scales": 3, "global_scale": 1}


@dataclass(frozen=True, eq=False)
class Quantized:
    """E matrices of [N, K] weights, quantized along K, in tensors of any strides. A single matrix counts as E = 1.

    format     data                                  scales
    bf16, f16  [E, N, K] of that type                None
    fp8        E4M3 [E, N, K]                        one float or E8M0 per `block`
    mxfp4      uint8 [E, N, K/2]                     E8M0 [E, N, K/32]
    nvfp4      uint8 [E, N, K/2]                     E4M3 [E, N, K/16], times `global_scale`, float32 [E]
    nf3        uint8 [E, N, 3K/8], or codes          E4M3, or floats that E4M3 holds, [E, N, K/32]
    """

    format: str
    data: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    _: KW_ONLY
    block: tuple[int, int] = (128, 128)
    """FP8: the rows and columns that share a scale. (1, 0) is one scale per channel."""
    swizzled: bool = False
    """The scales are in Blackwell's 128x4 layout."""
    unpacked_codes: bool = False
    """NF3: `data` is [E, N, K], one code a byte."""
    origin: tuple[int, int, int] = (0, 0, 1)
    """A slice's first row, first column and row step in the matrix that `scales` describes."""

    def __post_init__(self) -> None:
        single = require_tensor(self.data, "data").dim() == 2
        for name, tensor in self._tensors().items():
            if require_tensor(tensor, name).dim() == _RANKS[name] - 1 and single:
                object.__setattr__(self, name, tensor[None])
        if self.data.dim() != 3:
            raise ValueError(f"data has shape {list(self.data.shape)}; it must have 3 dimensions, or 2 for one expert")
        _native.slice_weights(self, 0, 0, 0)  # refuses an unknown format, and shapes that do not fit

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in _RANKS if (tensor := getattr(self, name)) is not None}

    @property
    def shape(self) -> tuple[int, int, int]:
        """[E, N, K], counted in weights."""
        return _native.weights_shape(self)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str) -> Quantized:
        moved = {name: tensor.to(device=device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def narrow(self, dim: int, start: int, length: int) -> Quantized:
        """A view of some experts, rows or columns, as Tensor.narrow. FP8 blocks may be cut; other groups may not."""
        if dim not in range(-3, 3):
            raise ValueError(f"dim is {dim!r}; it must be 0, 1 or 2")
        return replace(self, **_native.slice_weights(self, dim % 3, start, length))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, experts: int | slice) -> Quantized:
        """A view of consecutive experts. One alone has shape [1, N, K]."""
        chosen = range(len(self))[experts]
        if isinstance(chosen, int):
            return self.narrow(0, chosen, 1)
        if chosen.step != 1:
            raise ValueError(f"the slice has step {chosen.step}; it must be 1")
        return self.narrow(0, chosen.start, len(chosen))

    def __repr__(self) -> str:
        return f"Quantized({self.format!r}, shape={self.shape}, device='{self.device}')"


Weights = Quantized | Tensor
"""Quantized weights, or a plain bfloat16 or float16 tensor."""


def quantize(weights: Tensor, format: str, *, block: tuple[int, int] = (128, 128)) -> Quantized:
    """Quantizes float32, bfloat16 or float16 weights [E, N, K] on their device. Every device gives the same bits."""
    batched = weights[None] if require_tensor(weights, "weights").dim() == 2 else weights
    return Quantized(format, *_native.quantize(batched, format, block), block=block)


def dequantize(weights: Weights) -> Tensor:
    """The exact values as float32 [E, N, K], on the weights' device."""
    return _native.dequantize(weights)


def split_gate_up(fused: Weights, order: GateUpOrder) -> tuple[Quantized, Quantized]:
    """The gate and up halves of fused [E, 2I, H] weights, as views."""
    if not isinstance(fused, Quantized):
        fused = Quantized("f16" if require_tensor(fused, "fused").dtype == torch.float16 else "bf16", fused)
    gate, up = _native.split_weights(fused, order)
    return replace(fused, **gate), replace(fused, **up)


def split_gate_up_bias(fused: Tensor, order: GateUpOrder) -> tuple[Tensor, Tensor]:
    """The gate and up halves of a fused [E, 2I] bias, as views. A single vector counts as E = 1."""
    return _native.split_bias(torch.atleast_2d(require_tensor(fused, "fused")), order)
