"""vLLM builds its own MoE layer on the CPU, loads it through its own loader, and calls the plugin."""

import copy
import logging
from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_ep_group, init_distributed_environment, initialize_model_parallel
from vllm.distributed.eplb.eplb_communicator import TorchDistNcclEplbCommunicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory, RoutedScaleMode
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader.reload import finish_reload, record_metadata_for_reloading, start_reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.plugins import load_general_plugins

from hosted import EXPERTS, HIDDEN, TOKENS, TOP_K, WIDTH, Source, describe_tensors
from moefuse.serving import _hosted, _vllm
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
MODEL_CONFIG = SimpleNamespace(dtype=torch.bfloat16, quantization=None, word_embeddings_untied_by_checkpoint=False)
CONFIGS = QUANTIZATION_CONFIGS | {"mxfp4": FP8_BLOCKS | {"store_dtype": "mxfp4"}}
METHODS = {
    "bf16": None,
    "fp8_block": "fp8",
    "fp8_tensor": "fp8",
    "fp8_channel": "compressed-tensors",
    "mxfp4": "fp8",
    "gpt_oss": "gpt_oss_mxfp4",
    "nvfp4_modelopt": "modelopt_fp4",
    "nvfp4_compressed": "compressed-tensors",
}
each_layout = pytest.mark.parametrize("layout", METHODS)


@pytest.fixture(scope="module", autouse=True)
def _engine(world):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(world.size, world.rank, world.meeting, world.rank, "gloo")
        initialize_model_parallel(world.size)


class Model(torch.nn.Module):
    def __init__(self, layout, expert_parallel=False, **options):
        super().__init__()
        self.layout = layout
        self.config = VllmConfig()
        self.config.parallel_config.enable_expert_parallel = expert_parallel
        quantization = METHODS[layout] and get_quantization_config(METHODS[layout])
        # Of vLLM's routers, only the grouped one runs without its compiled kernels.
        settings = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 2, "params_dtype": torch.bfloat16}
        if layout == "gpt_oss":
            settings |= {"has_bias": True, "activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}
        # vLLM would choose a kernel of its own first, and has none for 4-bit weights on this CPU.
        with set_current_vllm_config(self.config), skip_checkpoint_backend_selection():
            self.experts = FusedMoEFactory(
                *(EXPERTS, TOP_K, HIDDEN, WIDTH),
                quant_config=quantization and quantization.from_config(copy.deepcopy(CONFIGS[layout])),
                prefix="experts",
                **settings | options,
            )
        self.built = describe_tensors(dict(self.layer.named_parameters()))
        record_metadata_for_reloading(self)

    @property
    def layer(self):
        return self.experts.routed_experts

    def load_weights(self, source):
        if self.layout != "gpt_oss":
            # The layerwise reload counts FP8's input scales twice, and so drops the last few numbers that it is sent.
            tensors = sorted(source.tensors(self.layout), key=lambda named: named[0].endswith("input_scale"))
            return {f"experts.{name}" for name in self.experts.load_weights(tensors)}
        for name, tensor in source.stacked_tensors().items():
            for expert in range(EXPERTS):
                param = getattr(self.layer, name)
                param.weight_loader(param, tensor[expert], name, f"gpt_oss_{name.split('_')[0]}", expert)
        return {f"experts.routed_experts.{name}" for name in source.stacked_tensors()}

    def load(self):
        source = Source.random(self.layout)
        with set_current_vllm_config(self.config):
            self.load_weights(source)
            process_weights_after_loading(self, MODEL_CONFIG, CPU)
        return source

    def check(self, source, scale=1, slots=None):
        x, logits = tokens_and_logits()
        with set_current_vllm_config(self.config), set_forward_context(None, self.config):
            found = self.experts(x.clone(), logits)
        ids, weights = routes(logits)
        source.check(found, x, ids if slots is None else slots[ids], weights * scale, HOST_BOUND)


@each_layout
@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tp", "ep"])
def test_layers_on_each_rank(layout, expert_parallel, recorder, world):
    model = Model(layout, expert_parallel)
    model.check(model.load())
    assert len(recorder.calls) == 1
    options = model.layer.quant_method.hosted.options
    if world.size == 1 and not expert_parallel:
        recorder.keep(f"vllm {layout}", layout, model.built, options)
    if world.rank == 1 and expert_parallel and layout == "fp8_block":
        recorder.keep(f"vllm {layout} ep", layout, model.built, options)


@pytest.mark.parametrize("mode", list(RoutedScaleMode))
def test_the_routed_scale_counts_once_on_each_rank(mode):
    model = Model("bf16", routed_scaling_factor=ROUTED_SCALE, routed_scale_mode=mode)
    model.check(model.load(), ROUTED_SCALE)


@each_layout
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_reloading_keeps_the_address(layout, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = Model(layout)
    model.check(model.load())
    address = model.layer.moefuse_packed.data_ptr()
    for _ in range(2):
        source = Source.random(layout)
        with set_current_vllm_config(model.config):
            start_reload(model)
            model.load_weights(source)
            finish_reload(model, MODEL_CONFIG, CPU)
        assert model.layer.moefuse_packed.data_ptr() == address
        model.check(source)


@each_layout
def test_eplb_moves_experts_on_each_rank(layout):
    model = Model(layout, expert_parallel=True)
    source = model.load()
    weights = list(model.experts.get_expert_weights())
    group = get_ep_group().cpu_group
    buffers = [torch.empty_like(tensor) for tensor in weights]
    communicator = TorchDistNcclEplbCommunicator(group)
    rearrange_expert_weights_inplace(torch.arange(EXPERTS)[None], MOVED[None], [weights], buffers, group, communicator)
    model.check(source, slots=MOVED)


@pytest.mark.parametrize("layout", ["bf16", "fp8_block"])
def test_rows_grouped_by_vllm(layout, recorder):
    model = Model(layout)
    source = model.load()
    method = model.layer.quant_method
    sizes = {"max_num_tokens": TOKENS, "num_dispatchers": 1}
    method.moe_kernel = modular_kernel.FusedMoEKernel(
        BatchedPrepareAndFinalize(num_local_experts=EXPERTS, rank=0, **sizes),  # DeepEP's layout, without its GPUs
        _vllm.GroupedExperts(method.hosted, moe_config=method.moe, quant_config=method.moe_quant_config, **sizes),
    )
    model.check(source)
    recorder.keep(f"vllm {layout} grouped", layout, model.built, method.hosted.options)


def test_the_log_says_once_what_runs_and_why_not(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    _hosted._once.cache_clear()
    for _ in range(2):
        Model("bf16")
        refused = Model("bf16", params_dtype=torch.float32)
    assert not hasattr(refused.layer.quant_method, "hosted")
    used, left = (record.message for record in caplog.records if record.name == "vllm.moefuse")
    assert "runs the bf16 experts on cpu" in used
    assert left == "moefuse leaves MoE layers to vLLM: its weights are torch.float32, without scales"


def test_two_ranks(request, tmp_path):
    run_on_two_ranks(request, tmp_path)
