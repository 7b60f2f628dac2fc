"""triton_kernels 3.5, from Triton's repository, with the SwiGLU fused into its first product."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
from triton_kernels.routing import GatherIndx, RoutingData, compute_expt_data
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout

from contenders import Job, Prepared, glue


@triton.jit
def _interleaved_swiglu(tile):
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


def _convert(data: Tensor, scales: Tensor) -> tuple[Any, Any]:
    data_layout, data_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scales_layout, scales_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    scales = torch.nn.functional.pad(scales, (0, -scales.shape[2] % 4))  # it reads four at a time
    return (
        convert_layout(wrap_torch_tensor(data.mT, dtype=FP4), data_layout, **data_options),
        PrecisionConfig(weight_scale=convert_layout(wrap_torch_tensor(scales.mT), scales_layout, **scales_options)),
    )


def _interleave(gate_up: Tensor) -> Tensor:
    return torch.stack(gate_up.view(torch.uint8).chunk(2, dim=1), dim=2).flatten(1, 2)


def prepare(job: Job) -> Prepared:
    shape, (part,) = job.layer.shape, job.layer.parts
    assert part.gate_up.scales is not None
    assert part.down.scales is not None
    update_opt_flags_constraints({"split_k": 1})
    gate_up, gate_up_precision = _convert(_interleave(part.gate_up.data), _interleave(part.gate_up.scales))
    down, down_precision = _convert(part.down.data, part.down.scales.view(torch.uint8))
    swiglu = FusedActivation(FnSpecs("interleaved_swiglu", _interleaved_swiglu, ()), (), 2)
    steps = glue.Glue(shape.local, job.layer.device)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        plan, routes = steps.plan(ids), ids.numel()
        counts = plan.offsets.diff()
        routing = RoutingData(None, counts, shape.local, shape.top_k, compute_expt_data(counts, shape.local, routes))
        routing.expected_tokens_per_expt = max(1, routes // shape.experts)
        gather = GatherIndx(plan.order[:routes], plan.rows.flatten())
        hidden = matmul_ogs(x, gate_up, None, routing, gather, None, gate_up_precision, fused_activation=swiglu)
        return steps.combine(matmul_ogs(hidden, down, None, routing, None, None, down_precision), plan, weights)

    return Prepared(run)
