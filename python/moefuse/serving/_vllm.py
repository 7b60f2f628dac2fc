"""moefuse as the experts of vLLM's modular MoE kernel. vLLM keeps the loading, routing, scaling and all-to-all."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.model_loader.reload.direct import direct_reload_refusal

from moefuse.activations import Activation, GeGLU, ReLU2, SiTU, SwiGLU, SwiGLUStep
from moefuse.serving._hosted import PACKED, HostedExperts, LayerOptions, adopt
from moefuse.serving._parameters import UnsupportedError

_logger = init_logger("vllm.moefuse")  # vLLM shows only the loggers under its own name

# Other classes give the same parameters other meanings.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts")
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "ModelOptFp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "GptOssMxfp4MoEMethod",
    "Mxfp4MoEMethod",
    "ModelOptNvFp4FusedMoE",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
)
_ALL_TO_ALL = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")


@cache
def register() -> None:
    # vLLM's own registry replaces a class by name, which misses the subclass that gpt-oss builds.
    build = RoutedExperts.__init__

    @wraps(build)
    def build_and_adopt(layer: Any, *arguments: Any, **keywords: Any) -> None:
        build(layer, *arguments, **keywords)
        if hosted := adopt(layer, _describe, "vLLM", _logger):
            layer.quant_method.__class__ = _with_moefuse(layer.quant_method.__class__)
            layer.quant_method.hosted = hosted

    RoutedExperts.__init__ = build_and_adopt


def _describe(layer: Any) -> LayerOptions:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    for part, known in ((layer, _LAYERS), (layer.quant_method, _METHODS)):
        if type(part).__name__ not in known:
            raise UnsupportedError(f"the plugin does not read {type(part).__name__}")
    if (
        parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    ) and parallel.all2all_backend not in _ALL_TO_ALL:
        raise UnsupportedError(f"--all2all-backend is {parallel.all2all_backend}, not one of {', '.join(_ALL_TO_ALL)}")
    if moe.is_lora_enabled or layer.shared_expert_online_loader is not None:
        raise UnsupportedError("LoRA and online quantization need unpacked weights")
    if reason := direct_reload_refusal(get_current_vllm_config()):
        raise UnsupportedError(f"{reason} may move the weights")
    return LayerOptions(
        _activation(moe),
        moe.in_dtype,
        interleaved=moe.activation.value == "swigluoai",
        # Rows that arrive grouped have been weighted by their sender.
        weights_on_input=layer.apply_router_weight_on_input and not moe.activation_format.is_batched,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )


def _activation(moe: Any) -> Activation:
    limit = moe.swiglu_limit
    match moe.activation.value:
        case "silu" | "swigluoai_uninterleave":
            return SwiGLU(limit=limit or math.inf, alpha=moe.swiglu_alpha or 1.0, beta=moe.swiglu_beta or 0.0)
        case "swigluoai":
            return SwiGLU(limit=limit or 7.0, alpha=1.702, beta=1.0)
        case "swiglustep":
            return SwiGLUStep(limit=limit or 7.0)
        case "gelu":
            return GeGLU()
        case "gelu_tanh":
            return GeGLU(approximate="tanh")
        case "situ":
            return SiTU(alpha=moe.activation_situ_beta, beta=max(moe.activation_situ_linear_beta or 0.0, 0.0))
        case "relu2_no_mul":
            return ReLU2()
    raise UnsupportedError(f"moefuse has no {moe.activation.value} activation")


@cache
def _with_moefuse(method: type) -> type:
    """Under the same name, by which vLLM's loader tells checkpoint layouts apart."""
    return type(method.__name__, (_Method, method), {})


class _Method(FusedMoEMethodBase):  # type: ignore[misc]
    """Replaces all of a quantization method that comes after the loading."""

    hosted: HostedExperts
    moe_kernel: Any

    is_monolithic = False
    skip_forward_padding = False
    has_unpadded_output = False
    accepts_quantized_input = False
    supports_pre_processed_weights = False

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FusedMoEQuantConfig.make()  # tokens arrive in 16 bits, and moefuse quantizes them

    def process_weights_after_loading(self, layer: Any) -> None:
        self.hosted.pack()
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config,
                layer.moe_config,
                GroupedExperts if layer.moe_config.activation_format.is_batched else RoutedTokenExperts,
                layer._expert_routing_tables(),
                experts_kwargs={"hosted": self.hosted},
            )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        packed = getattr(layer, PACKED)
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=packed,
            w2=packed,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


class _Experts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, hosted: HostedExperts, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.hosted = hosted

    # vLLM asks these only of the kernels that it chooses among. This one is chosen by _describe.
    _supports_current_device: Callable[..., bool] = staticmethod(lambda *_: True)
    _supports_no_act_and_mul = _supports_quant_scheme = _supports_current_device
    _supports_activation = _supports_parallel_config = _supports_current_device

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        return len(w1), a1.shape[-2], self.hosted.config.intermediate, a1.shape[-1], topk_ids.shape[1]


class RoutedTokenExperts(_Experts):
    """Tokens with their routes: tensor parallelism, all-gather, and DeepEP's high-throughput mode."""

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def router_weight_application(self) -> Any:
        return modular_kernel.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, width: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (rows, hidden)  # scratch comes from torch's allocator

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        **_: Any,
    ) -> None:
        self.hosted.bank(hidden_states, topk_ids, topk_weights, expert_map=expert_map, out=output)


class GroupedExperts(_Experts):
    """Rows already grouped by expert: DeepEP's low-latency mode."""

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows: int, width: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.hosted.config.experts, rows, hidden)

    def apply(self, output: Tensor, hidden_states: Tensor, expert_tokens_meta: Any, **_: Any) -> None:
        self.hosted.bank.forward_grouped(hidden_states, expert_tokens_meta.expert_num_tokens, out=output)
