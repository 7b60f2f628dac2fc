"""Humming, with its own choice of tiles, in its two layouts: rows gathered by index, or sorted beforehand."""

import json
from typing import Any

import torch
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.schema import HummingWeightSchema
from humming.tune import get_heuristics_config
from torch import Tensor

import moefuse
from contenders import Job, Prepared, glue

_SCHEMAS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    # Humming has no NF3. Its uniform 3-bit format has the same size.
    "nf3": {"dtype": "uint3", "group_size": 32, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.0f + __expf(-a)) * b"}


class _Product:
    """One of the layer's two matrix products."""

    def __init__(self, job: Job, weights: moefuse.Quantized, layout: str) -> None:
        experts, rows, columns = weights.shape
        self.shape = job.layer.shape
        inputs: dict[str, Any] = {}
        if job.precision == "fp8":
            inputs = {"dtype": "float8e4m3", "group_size": 128 if weights.format == "fp8" else 0}
        with torch.device(weights.device):
            self.layer = HummingLayer(
                rows, columns, dict(_SCHEMAS[weights.format]), inputs, 256, 128, experts, torch_dtype=torch.bfloat16
            )
        self.schema = self.layer.weight_schema
        self.tensors = _requantized(weights, self.schema) if weights.format == "nf3" else _renamed(weights)
        self.layer.load_state_dict(
            {name: self.tensors[name].reshape(slot.shape) for name, slot in self.layer.named_parameters()}, strict=False
        )
        self.layer.transform()

        # Humming compiles every entry of a table at the first call, so it gets only those that will run.
        self.tiles = {
            count: get_heuristics_config(self.layer.humming_config, count, gemm_type=layout)
            for count in map(self.local_rows, job.tokens)
        }
        table = [[count - 1, count, tile] for count, tile in sorted(self.tiles.items())]
        self.configs = {"compute_config": json.dumps({"gemm_type": layout}), "tuning_config": json.dumps(table)}

    def local_rows(self, tokens: int) -> int:
        return -(-tokens * self.shape.top_k * self.shape.local // self.shape.experts)

    def block(self, tokens: int) -> int:
        return int(self.tiles[self.local_rows(tokens)]["block_shape"][0])

    def __call__(self, tokens: int, x: Tensor, processing: dict[str, Any], **layout: Any) -> Tensor:
        x, group_scales, token_scales = may_process_input(self.layer.humming_config, x, **processing)
        scales = token_scales if group_scales is None else group_scales
        out: Tensor = self.layer(x, input_scale=scales, valid_shape_m=self.local_rows(tokens), **self.configs, **layout)
        return out

    def matrix(self, expert: int) -> Tensor:
        values: Tensor = self.schema.dequant_tensors({name: t[expert : expert + 1] for name, t in self.tensors.items()})
        return values[0].float()


def _renamed(weights: moefuse.Quantized) -> dict[str, Tensor]:
    tensors = {"weight": weights.data.view(torch.int32), "weight_scale": weights.scales}
    tensors["weight_scale_2"] = weights.global_scale
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _requantized(weights: moefuse.Quantized, schema: Any) -> dict[str, Tensor]:
    parts = [
        HummingWeightSchema.quant_tensor(moefuse.dequantize(weights[expert]), schema, torch.bfloat16)
        for expert in range(len(weights))
    ]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class _Layer:
    def __init__(self, job: Job, layout: str) -> None:
        (part,) = job.layer.parts
        self.gate_up, self.down = _Product(job, part.gate_up, layout), _Product(job, part.down, layout)
        self.steps = glue.Glue(job.layer.shape.local, job.layer.device)
        self.shape = job.layer.shape

    def matrices(self, expert: int) -> tuple[Tensor, Tensor]:
        return self.gate_up.matrix(expert), self.down.matrix(expert)

    def run_indexed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        def index(plan: glue.Plan) -> dict[str, Tensor]:
            return {"sorted_ids": plan.order, "expert_ids": plan.block_experts, "num_tokens_padded": plan.offsets[-1:]}

        tokens = len(x)
        plan = self.steps.plan(ids, self.gate_up.block(tokens))
        hidden = self.gate_up(tokens, x, {}, top_k=self.shape.top_k, **index(plan))
        if self.down.block(tokens) != self.gate_up.block(tokens):
            plan = self.steps.plan(ids, self.down.block(tokens), plan.ranks)
        # Scattering rows onto themselves skips those of other ranks' experts.
        local = {"layout": "scatter", "scatter_idx": plan.rows.view(-1, 1)} if self.shape.expert_parallel > 1 else {}
        return self.steps.combine(self.down(tokens, hidden, _SWIGLU | local, **index(plan)), plan, weights)

    def run_grouped(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        plan = self.steps.plan(ids)
        hidden = self.gate_up(len(x), x, {"layout": "scatter", "scatter_idx": plan.rows}, expert_layout=plan.offsets)
        live = {"num_valid_tokens": plan.offsets[-1:]}
        return self.steps.combine(self.down(len(x), hidden, _SWIGLU | live, expert_layout=plan.offsets), plan, weights)


def prepare_indexed(job: Job) -> Prepared:
    layer = _Layer(job, "indexed")
    return Prepared(layer.run_indexed, layer.matrices if job.layer.format == "nf3" else None)


def prepare_grouped(job: Job) -> Prepared:
    layer = _Layer(job, "grouped_contiguous")
    return Prepared(layer.run_grouped, layer.matrices if job.layer.format == "nf3" else None)
