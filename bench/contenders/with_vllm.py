"""vLLM's Triton kernel, with the glue and the tuning tables that vLLM ships."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from contenders import Job, Prepared


def prepare(job: Job) -> Prepared:
    shape, (part,) = job.layer.shape, job.layer.parts
    options: dict[str, object] = {"global_num_experts": shape.experts}
    if job.layer.format == "fp8":
        scales = (part.gate_up.scales, part.down.scales)
        options["quant_config"] = fp8_w8a8_moe_quant_config(*scales, block_shape=list(part.down.block))
    if shape.local < shape.experts:
        every = torch.arange(shape.experts, dtype=torch.int32, device=job.layer.device)
        options["expert_map"] = every.masked_fill(every >= shape.local, -1)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out: Tensor = fused_experts(x, part.gate_up.data, part.down.data, weights, ids, **options)
        return out

    return Prepared(run)
