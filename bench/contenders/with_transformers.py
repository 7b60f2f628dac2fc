"""transformers' default experts implementation, grouped_mm."""

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from contenders import Job, Prepared


def prepare(job: Job) -> Prepared:
    shape, (part,) = job.layer.shape, job.layer.parts
    config = Qwen3MoeConfig(hidden_size=shape.hidden, moe_intermediate_size=shape.intermediate, num_experts=shape.local)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.load_state_dict({"gate_up_proj": part.gate_up.data, "down_proj": part.down.data}, assign=True)
    experts.requires_grad_(False)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out: Tensor = experts(x, ids, weights)
        return out

    return Prepared(run)
