"""Loads whole models whose experts go from the checkpoint straight into their packed form.

transformers builds the model and loads all but the routed experts. moefuse enters as its quantizer, which is the one
hook between building the empty model and filling it.
"""

from __future__ import annotations

import re
from os import PathLike
from typing import Any, cast

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moefuse._checkpoint import Checkpoint, LoadOptions
from moefuse._module import resolve_device
from moefuse._native import CheckpointError
from moefuse.transformers._adapter import NAME, PackedExperts, uses_experts_interface

_EXPERTS_MODULE = re.compile(r"(?:.*\.)?layers\.(?P<layer>\d+)(?:\.\w+)?\.experts")
_EXPERTS_TENSOR = re.compile(r"\.experts\.|\.block_sparse_moe\.(input|output)_linear\.")


def from_pretrained(
    checkpoint: str | PathLike[str],
    *,
    device: torch.device | str | None = None,
    device_map: dict[str, Any] | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    revision: str | None = None,
    **arguments: Any,
) -> PreTrainedModel:
    """A transformers model from a folder or a hub id, with routed experts in the checkpoint's own format.

    Other quantized linears are dequantized to bfloat16.

    Args:
        device: By default the current GPU, or the CPU if there is none.
        device_map: From module names to devices, to spread layers over several GPUs.
        arguments: For transformers' from_pretrained, such as `attn_implementation`.

    The others are MoE.from_checkpoint's.
    """
    if device_map is None:
        device_map = {"": resolve_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))}
    elif device is not None or not isinstance(device_map, dict) or "disk" in device_map.values():
        raise ValueError(f"device_map is {device_map!r}; it must be a dict of devices, given in place of `device`")
    source = Checkpoint(checkpoint, revision)
    config = _config_without_quantization(source)
    model, report = _model_class(config).from_pretrained(
        None,
        config=config,
        state_dict=_tensors_beside_experts(source),
        quantization_config=_MoefuseConfig(),
        device_map=device_map,
        output_loading_info=True,
        **{"dtype": torch.float16 if config.dtype == torch.float16 else torch.bfloat16, **arguments},
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{checkpoint} lacks {len(missing)} of the model's tensors, such as {missing[0]}")

    for module in model.modules():
        # transformers widens these to float32, and the 16-bit linears after them then refuse their output.
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.to(model.config.dtype)
    for name, layer in _experts_modules(model).items():
        block = model.get_submodule(name.removesuffix(".experts"))
        banks = source.load_routed(layer, LoadOptions(next(block.parameters()).device, precision, batch_invariant))
        block.experts = PackedExperts(banks).eval()
    model.name_or_path = model.config.name_or_path = str(checkpoint)
    if model.can_generate() and source.fetch("generation_config.json", optional=True):
        model.generation_config = GenerationConfig.from_pretrained(source.folder)
    return cast(PreTrainedModel, model)


def _config_without_quantization(source: Checkpoint) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _model_class(config: PreTrainedConfig) -> Any:
    named = [getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)]
    return named[0] if named else transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _tensors_beside_experts(source: Checkpoint) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in source.shards():
        with safe_open(shard, framework="pt") as file:
            names = file.keys()
            tensors |= {name: file.get_tensor(name) for name in names if not _EXPERTS_TENSOR.search(name)}
    for module, parts, weight in source.dequantized_linears():
        for name in parts:
            del tensors[name]
        tensors[f"{module}.weight"] = weight
    return tensors


def _experts_modules(model: nn.Module) -> dict[str, int]:
    """Each one's name and layer."""
    matches = (_EXPERTS_MODULE.fullmatch(name) for name, _ in model.named_modules())
    return {match.string: int(match["layer"]) for match in matches if match}


class _Llama4Block(nn.Module):
    """Llama-4's own block sends every token through every expert, so its experts cannot be replaced alone."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router, self.shared_expert = block.router, block.shared_expert
        self.experts: nn.Module = nn.Identity()

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k)
        return self.experts(x, ids, weights) + self.shared_expert(x), logits


@register_quantization_config(NAME)
class _MoefuseConfig(QuantizationConfigMixin):
    def __init__(self, **_: object) -> None:
        self.quant_method = NAME  # type: ignore[assignment]


@register_quantizer(NAME)
class _MoefuseQuantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: nn.Module, **_: object) -> None:
        for name in _experts_modules(model):
            block_name = name.removesuffix(".experts")
            block = model.get_submodule(block_name)
            if type(block).__name__ == "Llama4TextMoe":
                model.set_submodule(block_name, _Llama4Block(block))
            elif uses_experts_interface(model.get_submodule(name)):
                block.experts = nn.Identity()
            else:
                raise ValueError(f"{name} does not use transformers' experts interface, so moefuse cannot replace it")

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
