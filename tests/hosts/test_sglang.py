"""SGLang builds its own MoE layer on the CPU, loads it through its own loader, and calls the plugin."""

import copy
import logging
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.eplb.expert_location_updater import create_temp_buffers, update_expert_weights_single_layer
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend, initialize_moe_config
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v2
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_flags, publish
from sglang.srt.server_args import ServerArgs
from transformers import DeepseekV3Config

from hosted import EXPERTS, HIDDEN, TOP_K, WIDTH, Source, describe_tensors
from moefuse.serving import _hosted, _sglang
from support_hosts import (
    FP8_BLOCKS,
    HOST_BOUND,
    MOVED,
    QUANTIZATION_CONFIGS,
    ROUTED_SCALE,
    routes,
    run_on_two_ranks,
    tokens_and_logits,
)

CPU = torch.device("cpu")
CONFIGS = QUANTIZATION_CONFIGS | {"mxfp4": FP8_BLOCKS}
METHODS = {
    "bf16": None,
    "fp8_block": "fp8",
    "fp8_tensor": "fp8",
    "fp8_channel": "compressed-tensors",
    "mxfp4": "fp8",
    "gpt_oss": "mxfp4",
    "nvfp4_modelopt": "modelopt_fp4",
}
GPT_OSS = {"with_bias": True, "gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
each_layout = pytest.mark.parametrize("layout", METHODS)


@pytest.fixture(scope="module", autouse=True)
def _engine(world):
    load_plugins()
    arguments = ServerArgs(model_path="dummy", device="cpu", tp_size=world.size, ep_size=world.size)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=world.rank))
    initialize_moe_config()
    init_distributed_environment(world.size, world.rank, world.meeting, world.rank, "gloo")
    # SGLang's CPU mode imports sgl_kernel, whose wheel needs a GPU driver. Without that mode it names no device,
    # and gives its groups NCCL.
    build_group = parallel_state.init_model_parallel_group
    gloo_only = {"use_pynccl": False, "use_custom_allreduce": False, "use_message_queue_broadcaster": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(standard, "get_device", lambda: "cpu")
        patch.setattr(parallel_state, "init_model_parallel_group", lambda *a, **k: build_group(*a, **k | gloo_only))
        initialize_model_parallel(backend="gloo")
        yield


def quantization(layout):
    if METHODS[layout] is None:
        return None
    kind = Mxfp4Config if layout == "gpt_oss" else get_quantization_config(METHODS[layout])  # listed only on a GPU
    config = kind.from_config(copy.deepcopy(CONFIGS[layout]))
    config.is_fp4_experts = layout == "mxfp4"  # as SGLang marks DeepSeek-V4's
    return config


class Model(torch.nn.Module):
    def __init__(self, layout, **options):
        super().__init__()
        self.layout = layout
        # On a Hopper GPU, SGLang picks Marlin for NVFP4 by itself.
        runner = MoeRunnerBackend.MARLIN if layout == "nvfp4_modelopt" else MoeRunnerBackend.TRITON
        settings = {"params_dtype": torch.bfloat16, "reduce_results": True} | (GPT_OSS if layout == "gpt_oss" else {})
        with get_flags().moe.override(runner_backend=runner):
            self.experts = FusedMoE(
                *(EXPERTS, HIDDEN, WIDTH, 0, TOP_K),
                quant_config=quantization(layout),
                prefix="experts",
                **settings | options,
            )
        self.built = describe_tensors(dict(self.experts.named_parameters()))

    def load_weights(self, tensors):
        """As SGLang's models do."""
        parameters = dict(self.named_parameters())
        mapping = FusedMoE.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", EXPERTS)
        for name, tensor in tensors:
            if self.layout == "gpt_oss":
                param = parameters[f"experts.{name}"]
                own = tensor.chunk(self.experts.moe_ep_size)[self.experts.moe_ep_rank]
                param.weight_loader(param, own, weight_name=name, shard_id=None, expert_id=None)
            for target, source, expert, shard in mapping:
                if f"experts.{name}".startswith(source):
                    renamed = f"experts.{name}".replace(source, target)
                    param = parameters[renamed]
                    param.weight_loader(param, tensor, renamed, shard_id=shard, expert_id=expert)

    def tensors(self, source):
        if self.layout == "gpt_oss":
            return [(name.replace("bias", "weight_bias"), t) for name, t in source.stacked_tensors().items()]
        suffix = "_inv" if self.layout == "mxfp4" else ""
        return [(name + suffix * name.endswith("scale"), t) for name, t in source.tensors(self.layout)]

    def update(self, tensors):
        DefaultModelLoader.restore_weights_before_loading(self, CPU)
        DefaultModelLoader.load_weights_and_postprocess(self, tensors, CPU)

    def load(self):
        source = Source.random(self.layout)
        self.update(self.tensors(source))
        return source

    def check(self, source, slots=None):
        x, logits = tokens_and_logits()
        ids, weights = routes(logits)
        found = self.experts(x.clone(), StandardTopKOutput(weights, ids.int(), logits))
        source.check(found, x, ids if slots is None else slots[ids], weights, HOST_BOUND)


@each_layout
def test_layers_on_each_rank(layout, recorder, world):
    model = Model(layout)
    model.check(model.load())
    assert len(recorder.calls) == 1
    if world.size == 1:
        recorder.keep(f"sglang {layout}", layout, model.built, model.experts.quant_method.hosted.options)
    x, logits = (tensor[:0] for tensor in tokens_and_logits())
    ids, weights = routes(logits)
    assert model.experts(x, StandardTopKOutput(weights, ids.int(), logits)).shape == x.shape


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_deepseek_applies_the_routed_scale_once(as_on_a_gpu, monkeypatch, recorder):
    monkeypatch.setattr(_sglang, "is_cuda", lambda: as_on_a_gpu)
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": EXPERTS, "n_shared_experts": 0}
    routing = {"num_experts_per_tok": TOP_K, "n_group": 2, "topk_group": 2, "routed_scaling_factor": ROUTED_SCALE}
    config = DeepseekV3Config(**sizes, **routing, topk_method="group_limited_greedy", scoring_func="softmax")
    with set_default_torch_dtype(torch.bfloat16):
        block = deepseek_v2.DeepseekV2MoE(config, layer_id=0)
    model = Model("bf16")
    model.experts = block.experts
    source = model.load()

    x, logits = tokens_and_logits()
    monkeypatch.setattr(block.gate, "forward", lambda *_: logits)
    monkeypatch.setattr(deepseek_v2, "_is_cuda", as_on_a_gpu)
    ids, weights = routes(logits)
    found = block.forward_normal(x.clone(), skip_shared_experts=True)
    source.check(found, x, ids, ROUTED_SCALE * weights, HOST_BOUND)
    if as_on_a_gpu:
        recorder.keep("sglang bf16 scaled", "bf16", model.built, block.experts.quant_method.hosted.options)


@each_layout
def test_reloading_keeps_the_address_on_each_rank(layout):
    model = Model(layout)
    model.check(model.load())
    address = model.experts.moefuse_packed.data_ptr()
    for _ in range(2):
        model.check(model.load())
        assert model.experts.moefuse_packed.data_ptr() == address


def test_an_update_brings_all_of_a_layers_experts_or_none():
    model = Model("fp8_block")
    source = model.load()
    model.update([])
    model.check(source)

    *most, last = model.tensors(source)
    with pytest.raises(RuntimeError, match="47 of the 48 expert tensors"):
        model.update(most)
    with pytest.raises(RuntimeError, match="unfinished"):
        model.check(source)
    model.update([last])
    model.check(source)


@each_layout
def test_eplb_moves_experts_on_each_rank(layout, world):
    model = Model(layout)
    source = model.load()
    block = SimpleNamespace(experts=model.experts, num_fused_shared_experts=0)
    weights = deepseek_v2.DeepseekV2MoE.get_moe_weights(block)
    moves = (list(range(EXPERTS)), MOVED.tolist(), EXPERTS // world.size)
    update_expert_weights_single_layer(
        weights, create_temp_buffers(weights), *moves, world.size, world.rank, world.size
    )
    model.check(source, slots=MOVED)


def test_the_log_says_once_what_runs_and_why_not(caplog):
    caplog.set_level(logging.INFO, "moefuse")
    _hosted._once.cache_clear()
    for _ in range(2):
        Model("bf16")
        refused = Model("bf16", activation="gelu", is_gated=False)
    assert not hasattr(refused.experts.quant_method, "hosted")
    used, left = (record.message for record in caplog.records if record.name == "moefuse")
    assert "runs the bf16 experts on cpu" in used
    assert left == "moefuse leaves MoE layers to SGLang: moefuse has no ungated gelu activation"


def test_two_ranks(request, tmp_path):
    run_on_two_ranks(request, tmp_path)
