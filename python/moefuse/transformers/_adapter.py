"""experts_implementation="moefuse": runs the experts that transformers has loaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moefuse.experts import Banks, Experts
from moefuse.quantized import GateUpOrder, Quantized, Weights, split_gate_up, split_gate_up_bias
from moefuse.transformers._activation import activation_of

NAME = "moefuse"


class PackedExperts(nn.Module):
    """Stands in for a transformers experts module, with the packed weights and no others."""

    def __init__(self, experts: Experts | Banks) -> None:
        super().__init__()
        self.packed_experts = experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out: Tensor = self.packed_experts(hidden_states.contiguous(), top_k_index, top_k_weights)
        return out

    def _save_to_state_dict(self, *arguments: Any) -> None:
        # save_pretrained would write a checkpoint that loads with random experts.
        raise RuntimeError(
            "this model holds its experts only in moefuse's packed form, which is not a file format; "
            "keep the checkpoint that it came from"
        )


@dataclass
class _PackedCopy:
    """Kept on the module as a plain attribute, so that its state dict and its `to` do not see it."""

    experts: Experts
    stamp: list[tuple[int, int]]


def uses_experts_interface(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_concatenated")


def prepare(model: nn.Module, *, keep_weights: bool = True, **options: Any) -> None:
    """Packs a model's experts now, or again after a write through `.data`, and selects moefuse for them.

    With `keep_weights=False` each layer's own weights are freed once they are packed, which halves the experts'
    memory; the model can then no longer be saved. `options` are Experts', such as `precision` and `batch_invariant`.
    """
    names = [name for name, module in model.named_modules() if uses_experts_interface(module)]
    if not names:
        raise ValueError(f"model is a {type(model).__name__} with no module that uses transformers' experts interface")
    for name in names:
        module: Any = model.get_submodule(name)
        module._moefuse_options = options
        experts = _pack(module)
        module.config._experts_implementation = NAME
        if not keep_weights:
            model.set_submodule(name, PackedExperts(experts))


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    copy = getattr(module, "_moefuse_copy", None)
    if torch.compiler.is_compiling():
        if copy is None:
            raise RuntimeError("call moefuse.transformers.prepare(model) before compiling the model")
        experts = copy.experts
    else:
        experts = copy.experts if copy is not None and copy.stamp == _stamp(module) else _pack(module)
    out: Tensor = experts(hidden_states.contiguous(), top_k_index, top_k_weights)
    return out


def _stamp(module: nn.Module) -> list[tuple[int, int]]:
    """Changes when a weight is moved, replaced or written in place."""
    weights = [weight for weight in module._parameters.values() if weight is not None]
    return [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]


def _pack(module: Any) -> Experts:
    weights = _weights_of(module)
    options = {"activation": activation_of(module), **_reference_options(module)}
    options |= getattr(module, "_moefuse_options", {})
    experts = Experts(**weights, **options)
    old = getattr(module, "_moefuse_copy", None)
    if old is not None and old.experts._key == experts._key and old.experts.packed.device == experts.packed.device:
        with torch.inference_mode():  # in which the old bank may have been made
            old.experts.packed.copy_(experts.packed)  # captured graphs hold its address
        experts = old.experts
    module._moefuse_copy = _PackedCopy(experts, _stamp(module))
    return experts


def _is_fp8_module(module: nn.Module) -> bool:
    return hasattr(module, "down_proj_scale_inv")


def _reference_options(module: Any) -> dict[str, Any]:
    if not _is_fp8_module(module):
        return {}
    return {"precision": "fp8", "power_of_two_scales": module.down_proj_scale_inv.dtype == torch.float8_e8m0fnu}


def _weights_of(module: Any) -> dict[str, Any]:
    order: GateUpOrder = "gate_first" if module.is_concatenated else "interleaved"
    weights: dict[str, Any] = {"down": _matrix(module, "down_proj")}
    if not module.has_gate:
        weights["gate"], weights["up"] = None, _matrix(module, "up_proj")
    elif _is_fp8_module(module):
        # transformers joins gate's and up's scales, each with its own partial last block.
        halves = zip(module.gate_up_proj.chunk(2, dim=1), module.gate_up_proj_scale_inv.chunk(2, dim=1), strict=True)
        weights["gate"], weights["up"] = (_scaled(module, data, scales) for data, scales in halves)
    else:
        weights["gate"], weights["up"] = split_gate_up(_matrix(module, "gate_up_proj"), order)
    if module.has_bias:
        weights["down_bias"] = module.down_proj_bias
        if module.has_gate:
            weights["gate_bias"], weights["up_bias"] = split_gate_up_bias(module.gate_up_proj_bias, order)
        else:
            weights["up_bias"] = module.up_proj_bias
    return weights


def _matrix(module: Any, name: str) -> Weights:
    data: Tensor = getattr(module, name)
    if _is_fp8_module(module):
        return _scaled(module, data, getattr(module, f"{name}_scale_inv"))
    if data.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"{name} is {data.dtype}; load the model with dtype=torch.bfloat16 or torch.float16")
    return data.mT if module.is_transposed else data


def _scaled(module: Any, data: Tensor, scales: Tensor) -> Quantized:
    if data.dtype == torch.int8:  # DeepSeek-V4's 4-bit experts
        return Quantized("mxfp4", data, scales)
    if module.block_size is None:  # one scale for a whole matrix
        return Quantized("fp8", data, scales.expand(-1, data.shape[1], 1), block=(1, 0))
    return Quantized("fp8", data, scales, block=tuple(module.block_size))


ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _forward)
