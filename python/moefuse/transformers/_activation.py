"""Finds out which activation an experts module computes. It is arbitrary Python, and no flag describes it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from moefuse.activations import Activation, GeGLU, ReLU2, SwiGLU, SwiGLUStep

Gate = Callable[[Tensor, Tensor], Tensor]

_FAR = 1e6  # beyond any clamp


def activation_of(module: Any) -> Activation:
    magnitudes = torch.tensor([0.3, 1, 2.5, 6, 9, 20, 100, 1e4], dtype=torch.float64, device="cpu")
    g, u = torch.cartesian_prod(*[torch.cat([magnitudes, -magnitudes])] * 2).unbind(1)
    gate = _gate_of(module)
    found = gate(g, u)
    for activation, expected in _gated_forms(gate, g, u) if module.has_gate else [(ReLU2(), u.relu().square())]:
        if torch.allclose(found, expected, rtol=1e-5, atol=1e-5):
            return activation
    raise ValueError(
        f"{type(module).__name__}'s activation is none that moefuse has (SwiGLU with its clamps, GeGLU, ReLU2); "
        "use another experts_implementation"
    )


def _gate_of(module: Any) -> Gate:
    def gate(g: Tensor, u: Tensor) -> Tensor:
        if not module.has_gate:
            return torch.as_tensor(module.act_fn(u.clone()), dtype=torch.float64)
        # Several columns, so that concatenated and interleaved halves differ.
        fused = torch.stack([g, u], dim=0 if module.is_concatenated else 1).reshape(1, -1)
        return torch.as_tensor(module._apply_gate(fused)[0], dtype=torch.float64)

    return gate


def _gated_forms(gate: Gate, g: Tensor, u: Tensor) -> Iterator[tuple[Activation, Tensor]]:
    yield GeGLU(), gelu(g) * u
    yield GeGLU(approximate="tanh"), gelu(g, approximate="tanh") * u

    # At g = 1 both SwiGLUs are sigmoid(alpha) (clip(u) + beta), which three values of u solve.
    at_zero, at_one, at_far = gate(g.new_ones(3), g.new_tensor([0, 1, _FAR])).tolist()
    slope = at_one - at_zero
    if not 0 < slope < 1:
        return
    alpha, beta, limit = (
        round(value, 5) for value in (math.log(slope / (1 - slope)), at_zero / slope, (at_far - at_zero) / slope)
    )
    limit = limit if limit < _FAR / 2 else math.inf
    linear = u.clamp(-limit, limit) + beta
    capped = g.clamp(max=limit)
    yield SwiGLU(limit=limit, alpha=alpha, beta=beta), capped * torch.sigmoid(alpha * capped) * linear
    yield SwiGLUStep(limit=limit, alpha=alpha, beta=beta), (g * torch.sigmoid(alpha * g)).clamp(max=limit) * linear
