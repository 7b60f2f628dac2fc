"""Small random experts, a plain float64 reference, and the command."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import silu

import moefuse
from moefuse_command import COMMAND

REPOSITORY = Path(__file__).parents[2]
HIDDEN, WIDTH, EXPERTS, TOP_K, TOKENS = 256, 128, 6, 3, 40


def swiglu(g, u):
    return silu(g) * u


@dataclass
class Weights:
    gate: moefuse.Quantized | None
    up: moefuse.Quantized
    down: moefuse.Quantized

    @classmethod
    def random(cls, device, format="bf16", *, experts=EXPERTS, hidden=HIDDEN, width=WIDTH, gain=1, **options):
        def matrix(rows, cols, gain):
            values = torch.randn(experts, rows, cols) * gain * cols**-0.5
            return moefuse.quantize(values.to(device), format, **options)

        return cls(matrix(width, hidden, gain), matrix(width, hidden, gain), matrix(hidden, width, 1))

    def __iter__(self):
        return iter((self.gate, self.up, self.down))

    def rows(self, x, activation=swiglu, gate_bias=0, up_bias=0, down_bias=0):
        """Every expert's result for every token, as [T, E, H]."""
        gate, up, down = (None if part is None else moefuse.dequantize(part).double() for part in self)
        g = None if gate is None else torch.einsum("th,eih->tei", x.double(), gate) + gate_bias
        u = torch.einsum("th,eih->tei", x.double(), up) + up_bias
        return torch.einsum("tei,ehi->teh", activation(g, u), down) + down_bias

    def reference(self, x, ids, weights, **options):
        chosen = ids[:, :, None] == torch.arange(len(self.up), device=ids.device)
        return torch.einsum("tke,tk,teh->th", chosen.double(), weights.double(), self.rows(x, **options))


def routed_tokens(device, tokens=TOKENS, *, experts=EXPERTS, hidden=HIDDEN, dtype=torch.bfloat16):
    top, ids = torch.randn(tokens, experts).topk(TOP_K)
    return torch.randn(tokens, hidden).to(device, dtype), ids.to(device), top.softmax(1).to(device)


def random_moe(device, format="nvfp4"):
    banks = [
        moefuse.Experts(*Weights.random(device, format)),
        moefuse.Bank(moefuse.Experts(*Weights.random(device, experts=1)), shared=True),
    ]
    router = moefuse.Router(TOP_K, "sigmoid", bias=8 + 0.05 * torch.randn(EXPERTS).to(device))
    return moefuse.MoE((torch.randn(EXPERTS, HIDDEN) * HIDDEN**-0.5).to(device, torch.bfloat16), router, banks)


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_within_contract(found, expected, whole=0.0035):
    """The relative L2 error of the whole output, and twice that for any one row."""
    assert found.shape == expected.shape
    assert relative_error(found, expected) <= whole
    differences = (found.double() - expected.double()).norm(dim=-1)
    assert (differences <= 2 * whole * expected.double().norm(dim=-1)).all()


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def run_moefuse(*arguments):
    return run(COMMAND, *arguments)
