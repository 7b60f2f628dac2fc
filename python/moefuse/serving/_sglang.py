"""moefuse as the quantization method of SGLang's FusedMoE. SGLang keeps the loading, routing and reduction."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_lora
from sglang.srt.utils import is_cuda
from torch import Tensor

from moefuse.activations import Activation, GeGLU, ReLU2, SiTU, SwiGLU, SwiGLUStep
from moefuse.serving._hosted import HostedExperts, LayerOptions, adopt
from moefuse.serving._parameters import UnsupportedError

_logger = logging.getLogger("moefuse")

_FUSED_MOE = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE"
# Other classes give the same parameters other meanings.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoE",
    "Mxfp4MoEMethod",
    "ModelOptNvFp4FusedMoEMethod",
)
# These load gate before up, untransposed, and are given local ids with their weights.
_RUNNERS = ("triton", "marlin")


@cache
def register() -> None:
    HookRegistry.register(f"{_FUSED_MOE}.__init__", _after_building, HookType.AFTER)
    for loader in ("weight_loader", "weight_loader_fused"):
        HookRegistry.register(f"{_FUSED_MOE}.{loader}", _around_loading, HookType.AROUND)


def _after_building(_: None, layer: Any, *arguments: Any, **keywords: Any) -> None:
    if hosted := adopt(layer, _describe, "SGLang", _logger):
        layer.weight_load_method = layer.quant_method
        del layer.quant_method  # it may be a module, which torch lets only another replace
        layer.quant_method = _Method(hosted)
        layer.runner = None
        for prefix in ("w13", "w2"):  # a second copy of NVFP4's scales, for Blackwell
            setattr(layer, f"{prefix}_blockscale_swizzled", None)


def _around_loading(
    load: Callable[..., None], layer: Any, param: Tensor, loaded_weight: Tensor, *arguments: Any, **keywords: Any
) -> None:
    if isinstance(layer.quant_method, _Method):
        layer.quant_method.before_loading(param, *arguments, **keywords)
    load(layer, param, loaded_weight, *arguments, **keywords)


def _describe(layer: Any) -> LayerOptions:
    config = layer.moe_runner_config
    if (method := type(getattr(layer, "scheme", None) or layer.quant_method).__name__) not in _METHODS:
        raise UnsupportedError(f"the plugin does not read {method}")
    if not get_moe_a2a_backend().is_none():
        raise UnsupportedError(f"--moe-a2a-backend is {get_moe_a2a_backend().value}, not none")
    if layer.runner_backend is not None and layer.runner_backend.value not in _RUNNERS:
        raise UnsupportedError(f"--moe-runner-backend is {layer.runner_backend.value}, not {' or '.join(_RUNNERS)}")
    if config.no_combine or get_lora().enable_lora:
        raise UnsupportedError("LoRA and no_combine need each route's own row")
    return LayerOptions(
        _activation(config),
        config.params_dtype,
        interleaved=config.activation == "silu" and config.gemm1_alpha is not None and config.gate_up_interleaved,
        weights_on_input=config.apply_router_weight_on_input,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
    )


def _activation(config: Any) -> Activation:
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    match config.activation, config.is_gated:
        case "silu", True if alpha is not None:
            beta = 1.0 if config.gemm1_beta is None else config.gemm1_beta
            return SwiGLU(limit=limit or math.inf, alpha=alpha, beta=beta)
        case "silu", True if limit is not None:
            return SwiGLUStep(limit=limit)
        case "silu", True:
            return SwiGLU(limit=config.swiglu_limit or math.inf)
        case "gelu", True:
            return GeGLU()
        case "gelu_tanh", True:
            return GeGLU(approximate="tanh")
        case "situ", True:
            return SiTU(alpha=alpha or 4.0, beta=limit or 0.0)
        case "relu2", False:
            return ReLU2()
    raise UnsupportedError(f"moefuse has no {'gated' if config.is_gated else 'ungated'} {config.activation} activation")


class _Method(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, hosted: HostedExperts) -> None:
        self.hosted = hosted
        self._loaded: set[object] = set()
        self._needed: set[object] = set()
        layer: Any = hosted.layer
        # On a GPU, SGLang's models leave the routed scale to the experts unless top-k has it. On a CPU they apply it.
        ours = is_cuda() and not layer.should_fuse_routed_scaling_factor_in_topk
        self._scale = (ours and layer.moe_runner_config.routed_scaling_factor) or 1.0

    def before_loading(self, param: Tensor, weight_name: str, shard_id: str, expert_id: int | None = None) -> None:
        """An update that brings nothing for this layer leaves it packed."""
        if not self.hosted.is_open:
            self.hosted.open()
        if param.dim() == 3:
            self._loaded.add((id(param), shard_id, expert_id))

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.hosted.is_open:
            return
        if len(self._loaded) < len(self._needed):
            raise RuntimeError(
                f"the update brought {len(self._loaded)} of the {len(self._needed)} expert tensors of "
                f"{layer.layer_name}; moefuse keeps no unpacked copy, so send the others too"
            )
        self.hosted.pack()
        self._needed, self._loaded = self._loaded, set()

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routes = dispatch_output.topk_output
        out = self.hosted.bank(dispatch_output.hidden_states, routes.topk_ids, routes.topk_weights, scale=self._scale)
        return StandardCombineInput(hidden_states=out)
