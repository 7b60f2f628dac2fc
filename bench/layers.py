"""Random layers, and the FP32 reference that every contender is checked against."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

import moefuse
from workloads import Call, Shape

Matrices = Callable[[int], tuple[Tensor, Tensor]]
"""An expert's gate and up [2I, H] and its down [H, I], in FP32."""


@dataclass(frozen=True)
class Part:
    """Consecutive experts of one format."""

    first: int
    gate_up: moefuse.Quantized
    down: moefuse.Quantized


class Layer:
    """Quantized Gaussian weights. Constant ones would draw less power and run faster."""

    def __init__(self, shape: Shape, format: str, device: str, *, bias: bool = False) -> None:
        self.shape, self.format, self.device = shape, format, device
        self.dtype = torch.float16 if format == "f16" else torch.bfloat16
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size: int, deviation: float) -> Tensor:
            return torch.empty(size, dtype=self.dtype, device=device).normal_(std=deviation, generator=generator)

        def part(format: str, first: int, end: int) -> Part:
            sizes = [(2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)]
            return Part(
                first, *(moefuse.quantize(normal(end - first, n, k, deviation=k**-0.5), format) for n, k in sizes)
            )

        if format == "hybrid":
            self.parts = [part("nvfp4", 0, shape.local // 4), part("nf3", shape.local // 4, shape.local)]
        else:
            self.parts = [part(format, 0, shape.local)]
        self.gate_up_bias = normal(shape.local, 2 * shape.intermediate, deviation=0.3) if bias else None
        self.down_bias = normal(shape.local, shape.hidden, deviation=0.1) if bias else None

    def matrices(self, expert: int) -> tuple[Tensor, Tensor]:
        part = next(part for part in reversed(self.parts) if part.first <= expert)
        index = expert - part.first
        return moefuse.dequantize(part.gate_up[index])[0], moefuse.dequantize(part.down[index])[0]

    def reference(self, calls: list[Call], matrices: Matrices | None = None) -> list[Tensor]:
        """Each call's output, from one pass over the experts."""
        x, ids, weights = (torch.cat(tensors) for tensors in zip(*calls, strict=True))
        out = torch.zeros_like(x, dtype=torch.float32)
        counts = ids.flatten().bincount(minlength=self.shape.experts).tolist()
        for expert, routes in enumerate(ids.flatten().argsort().split(counts)[: self.shape.local]):
            gate_up, down = (matrices or self.matrices)(expert)
            tokens = routes // self.shape.top_k
            gate, up = linear(x[tokens].float(), gate_up, _row(self.gate_up_bias, expert)).chunk(2, dim=1)
            rows = linear(silu(gate) * up, down, _row(self.down_bias, expert))
            out.index_add_(0, tokens, rows * weights.flatten()[routes, None])
        return list(out.split([len(call.x) for call in calls]))


def _row(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert].float()


def relative_errors(outputs: list[Tensor], references: list[Tensor]) -> tuple[float, float]:
    """In L2, over all rows and in the worst one. A row that should be zero must be exactly that."""
    differences = torch.cat([(out - reference).norm(dim=1) for out, reference in zip(outputs, references, strict=True)])
    norms = torch.cat([reference.norm(dim=1) for reference in references]).clamp(min=1e-15)
    return (differences.norm() / norms.norm()).item(), (differences / norms).max().item()
